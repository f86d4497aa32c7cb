"""A script that calls torch.compile."""

from pathlib import Path

import pytest
import torch
from in_process_script import plainly, under_cgtop

from cgtop import core
from cgtop.core.protocol import events as ev

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

LOOP = """
fast = torch.compile({compiled}, backend="{backend}")
for i in range(36):
    x, y = batch({size})
    opt.zero_grad()
{body}
    opt.step()
"""
BODIES = {
    "plain": "loss = F.mse_loss(fast(x), y); loss.backward(); seen.append(loss.item())",
    "results_kept": "out = fast(x); F.mse_loss(out, y).backward(); seen.append(out.detach())",
    "result_kept_late": "(out := fast(x)).std().backward(); seen += [out.detach()] * (i == 20); del out",
    "gradient_kept_late": "F.mse_loss(fast(x), y).backward(); seen += [model[0].weight.grad] * (i == 20)",
    "called_twice": "F.mse_loss(fast(x) * fast(x + 1), y).backward()",
    "accumulated": "[F.mse_loss(fast(x * k), y).backward() for k in (1, 2, 3)]",
    "weight_moved": "fast(x).std().backward()\n    if i == 18: model[0].bias.data = model[0].bias * 2",
    "validated": "F.mse_loss(fast(x), y).backward()\n    with torch.no_grad(): seen.append(fast(x))",
}


def loop(body, backend, compiled="model", size=""):
    return LOOP.format(body=f"    {body}", backend=backend, compiled=compiled, size=size)


@pytest.mark.parametrize("body", BODIES)
def test_a_compiled_model_is_replayed(same_as_plain, body):
    same_as_plain(loop(BODIES[body], "aot_eager"))


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductors_kernels_are_replayed(same_as_plain, body):
    same_as_plain(loop(BODIES[body], "inductor"))


def test_the_eager_backends_calls_are_followed(same_as_plain):
    same_as_plain(loop(BODIES["results_kept"], "eager"))


def test_buffers_that_compiled_code_writes_and_shapes_that_alternate(same_as_plain):
    text = "model.insert(3, nn.BatchNorm1d(16).to(device))\n"
    same_as_plain(text + loop(BODIES["plain"], "aot_eager", size="12 + i % 2"), replayed=0.5)


def test_a_view_of_an_input_is_a_view_of_the_real_one(same_as_plain):
    body = "out, part = fast(x[2:]); F.mse_loss(out, y[2:]).backward(); part.zero_(); seen.append(x)"
    same_as_plain(loop(body, "aot_eager", "lambda x: (model(x), x[1:].t())"))


def test_a_custom_op_keeps_running_and_the_finding_says_so(same_as_plain):
    text = """
@torch.library.custom_op("scripts::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    seen.append(len(seen))
    return x + len(seen)
counted.register_fake(torch.empty_like)
"""
    body = "F.mse_loss(fast(x), y).backward()"
    heard = same_as_plain(text + loop(body, "aot_eager", "lambda x: model(counted(x))"), replayed=None)
    assert len(heard.scope["seen"]) == 36
    assert any(
        "torch.ops.scripts" in each.message and each.effect == "eager" for each in heard.state.findings
    )


@pytest.mark.parametrize("update", ["opt.step", "lambda: (loss.backward(), opt.step())"])
def test_a_compiled_update_is_only_watched(same_as_plain, update):
    text = f"""
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        update = torch.compile({update}, backend="eager")
        for i in range(6):
            x, y = batch()
            opt.zero_grad(); loss = F.mse_loss(model(x), y); seen.append(loss.item())
            {"" if "backward" in update else "loss.backward()"}
            update()
    """
    heard = same_as_plain(text, replayed=None)
    assert list(heard.column("loss").values()) == pytest.approx(heard.scope["seen"])
    assert "inside a compiled function" in heard.state.mode.fallback


@pytest.mark.parametrize("eager_steps", [0, 5])
def test_a_step_that_is_compiled_whole_is_counted_and_can_be_stopped(script, device, eager_steps):
    path = script(f"""
        def step(x, y):
            opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1); opt.step()
            return loss.detach()
        opt, fast = torch.optim.SGD(model.parameters(), lr=0.1), torch.compile(step, backend="eager")
        try:
            for i in range(30):
                seen.append((step if i < {eager_steps} else fast)(*batch()).item())
        except KeyboardInterrupt:
            pass
    """)
    want = plainly(path, device=device)["seen"]
    torch.compiler.reset()
    heard = under_cgtop(path, at={20: ["stop"]}, device=device)
    assert (heard.error, heard.messages()) == (None, [])
    assert len(heard.scope["seen"]) == 20
    assert heard.scope["seen"] == pytest.approx(want[:20], rel=0 if device == "cpu" else 1e-4, abs=0)
    assert list(heard.column("loss").values())[:20] == pytest.approx(want[:20], rel=1e-4)
    assert compiled_of_cgtop() == set()


def compiled_of_cgtop():
    codes = [each() for each in torch._dynamo.convert_frame.input_codes.seen]
    assert codes
    folder = Path(core.__file__).parent
    return {each.co_name for each in codes if each and Path(each.co_filename).is_relative_to(folder)}


LATE_UPDATE = """
opt = torch.optim.SGD(model.parameters(), lr=0.1)
def update(loss): loss.backward(); opt.step(); opt.zero_grad()
fast = torch.compile(update, backend="aot_eager")
for i in range(50):
    x, y = batch()
    if i == {ruined_at}: model[4].weight.data.mul_(float("inf"))
    (update if i < 14 else fast)(loss := F.mse_loss(model(x), y))
    seen.append(loss.item())
"""


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_compiled_backward_through_a_graph_compiles_nothing_of_cgtops(same_as_plain, compiled_autograd):
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        same_as_plain(LATE_UPDATE.format(ruined_at=None), replayed=0.05)
    assert compiled_of_cgtop() == set()


def test_an_overflow_in_a_step_that_ends_in_a_compiled_call_is_told_and_the_script_goes_on(same_as_plain):
    heard = same_as_plain(LATE_UPDATE.format(ruined_at=20), replayed=0.05)
    (event,) = heard.of(ev.Overflow)
    assert (event.since, event.cause) == (21, "weights")
    assert "without torch.compile" in event.fix
    assert compiled_of_cgtop() == set()


def test_compiled_autograd_round_a_backward_through_two_graphs(same_as_plain):
    same_as_plain(
        """
        for i in range(30):
            x, y = batch()
            hidden = model[1](model[0](x)); seen.append(hidden.std().item())
            loss = F.mse_loss(model[4](hidden), y)
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
            opt.step(); opt.zero_grad()
    """,
        replayed=0.2,
    )


def test_a_part_that_cannot_be_laid_out_runs_as_it_is(same_as_plain):
    body = "out, bits = fast(x); F.mse_loss(out, y).backward(); seen.append(bits.clone())"
    compiled = "lambda x: ((out := model(x)), out.detach().view(torch.int32))"
    text = "model.insert(3, nn.BatchNorm1d(16).to(device))\n" + loop(body, "aot_eager", compiled)
    heard = same_as_plain(text.replace("bits.clone()", "bits.view(torch.float32).clone()"), replayed=None)
    assert any("could not be captured" in each.message for each in heard.state.findings)
