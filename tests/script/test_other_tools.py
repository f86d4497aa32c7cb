"""A script that profiles, exports, copies, patches or imports something while its graphs are in use."""

import sys

import pytest
import torch

from cgtop.core.follow.stretch_runner import StretchRunner
from cgtop.core.protocol import events as ev

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning"),
]

LOOP = """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh() * 2
        return x[:, :4]
model = fast = Scaled().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
{before}
for i in range(44):
    x, y = batch()
    {each}
    loss = F.mse_loss(fast(x), y); loss.backward(); opt.step(); opt.zero_grad()
    seen.append(loss.item())
{after}
"""
USES = {
    "script": "seen.append(torch.jit.script(model)(x).detach())",
    "trace": "seen.append(torch.jit.trace(model, x)(x).detach())",
    "trace_pending": "seen.append(torch.jit.trace(model, model.layers[0](x).tanh())(x).detach())",
    "compile": "seen.append(torch.compile(model, backend='eager', fullgraph=True)(x).detach())",
}


def loop(each="", before="", after=""):
    if "torch.jit" in each + before + after and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    return LOOP.format(before=before, each=each, after=after)


@pytest.mark.parametrize("use", USES)
def test_the_trained_model_is_handed_to_a_compiler(same_as_plain, use):
    same_as_plain(loop(after=USES[use]))


@pytest.mark.parametrize("start", [20, 25])
def test_a_model_is_compiled_in_a_followed_step_or_a_watched_one(same_as_plain, start):
    each = f"if i == {start}: fast = torch.compile(model, backend='eager', fullgraph=True)"
    same_as_plain(loop(each), replayed=0.3)


@pytest.mark.parametrize("use", ["trace", "compile"])
def test_a_compiler_runs_in_a_step_that_is_looked_at(same_as_plain, use, monkeypatch):
    monkeypatch.setattr("cgtop.core.layers.look.has_compiled", lambda: False)
    other = USES[use].replace("model", "other").replace("(x)", "(sound)").replace(", x)", ", sound)")
    before = "other, sound = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device), batch()[0]"
    heard = same_as_plain(loop(f"x /= i != 14\n    if 14 < i < 30: {other}", before), replayed=0.1)
    assert heard.of(ev.Overflow)[0].since == 15
    assert heard.messages("warning") == []


@pytest.mark.parametrize("made", ["script(model)", "trace(model, batch()[0])"])
def test_the_layers_of_a_torchscript_model_are_watched(same_as_plain, made):
    heard = same_as_plain(loop(before=f"fast = torch.jit.{made}"), replayed=None)
    assert heard.messages("warning") == []
    assert heard.of(ev.LayerSample)


def test_a_profiler_that_records_shapes(same_as_plain):
    """The hook comes after the launch, on a tensor that the graph has also used."""
    same_as_plain("""
        from torch.profiler import ProfilerActivity, profile
        profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
        for i in range(40):
            if i in (1, 20): profiler.start()
            x, y = batch()
            hidden = model[2](model[1](model[0](x)))
            loss = F.mse_loss(model[4](hidden), y); seen.append(loss.item())
            if i == 24: hidden.register_hook(lambda grad: seen.append(grad.clone()))
            loss.backward(); opt.step(); opt.zero_grad()
            if i in (6, 26): profiler.stop()
    """)


def test_the_python_of_a_composite_op_runs_on_every_step(same_as_plain):
    text = """
class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)
def rounded(x): return Round.apply(x * (8 + len(seen))) / 8
if not hasattr(torch.ops.scripts, "rounded"): torch.library.define("scripts::rounded", "(Tensor x) -> Tensor")
library = torch.library.Library("scripts", "FRAGMENT")
library.impl("rounded", rounded, "CompositeImplicitAutograd")
"""
    heard = same_as_plain(text + loop("x = torch.ops.scripts.rounded(x.sin())", after="library._destroy()"))
    assert any("not one of torch's own ops" in each.message for each in heard.state.findings)


def test_a_first_import_while_calls_are_pending(same_as_plain, tmp_path, monkeypatch):
    """The launch that it would bring about imports too."""
    (tmp_path / "late_import.py").write_text("")
    (tmp_path / "import_by_launch.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    split = StretchRunner.split

    def importing(*args):
        sys.modules.pop(__import__("import_by_launch").__name__)
        split(*args)

    monkeypatch.setattr(StretchRunner, "split", importing)
    each = "x = x.sin(); import late_import, sys; del sys.modules['late_import']"
    same_as_plain(loop(each))


PATCHES = {
    "a function in Python": ("F", "mse_loss", "0.5 * plain(*args, **kwargs)"),
    "a method in C": ("torch.Tensor", "tanh", "plain(*args).sin()"),
    "the method behind an operator": ("torch.Tensor", "mul", "plain(*args) + 1"),
    "backward": ("torch.Tensor", "backward", "plain(args[0] * 0.5)"),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_scripts_wrapper_of_a_torch_function_runs_once(same_as_plain, patch):
    owner, name, call = PATCHES[patch]
    before = f"""
import functools, unittest.mock
plain = {owner}.{name}
wrapper = functools.wraps(plain)(lambda *args, **kwargs: (seen.append(0), {call})[1])
(patch := unittest.mock.patch.object({owner}, "{name}", wrapper)).start()
"""
    same_as_plain(loop(before=before, after="patch.stop()"))


def test_a_module_with_a_getstate_of_its_own_is_copied(same_as_plain):
    before = "import copy; Scaled.__getstate__ = lambda self: vars(self)"
    same_as_plain(loop("if i % 10 == 9: seen.append(copy.deepcopy(model)(x).detach())", before))


def test_the_rate_that_a_hook_of_the_optimizer_sets_stays(same_as_plain):
    before = """
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
opt.register_step_post_hook(lambda *_: schedule.step())
"""
    same_as_plain(loop("seen.append(100 * opt.param_groups[0]['lr'])", before))
