"""The charts fill themselves. Each script notes for itself what they should hold."""

import sys
import types

import pytest
from in_process_script import under_cgtop

from cgtop.core.protocol import events as ev


def by_step(values, first=1):
    return pytest.approx(dict(enumerate(map(float, values), first)), rel=1e-5)


def test_loss_lr_and_gradient_norm(same_as_plain):
    heard = same_as_plain("""
        schedule, lrs, norms = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=30), [], []
        for i in range(30):
            x, y = batch()
            seen.append(F.mse_loss(model(x), y))
            seen[-1].backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            lrs.append(schedule.get_last_lr()[0])
            opt.step(); schedule.step(); model.zero_grad()
            seen[-1] = seen[-1].detach()
    """)
    for name, own in (("loss", "seen"), ("lr", "lrs"), ("grad_norm", "norms")):
        assert heard.column(name) == by_step(heard.scope[own])
    assert heard.state.setup.parameters >= 8 * 16 + 16 * 4


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "RMSprop"])
def test_a_scalers_loss_is_unscaled_and_its_skips_are_counted(same_as_plain, optimizer):
    heard = same_as_plain(f"""
        opt = torch.optim.{optimizer}(model.parameters(), lr=1e-3)
        scaler, scales = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=5), []
        for i in range(40):
            x, y = batch()
            spike = torch.tensor(1e38 if i in (0, 20, 21) else 0.0).to(device)
            loss = F.mse_loss(model(x), y) + (spike * (model[0].bias - model[0].bias.detach())).sum() * 4
            scaler.scale(loss).backward()
            scales.append(scaler.get_scale())
            scaler.step(opt); scaler.update(); opt.zero_grad()
            seen.append(loss.item())
        seen.append(scales)
    """)
    assert heard.column("loss") == by_step(heard.scope["seen"][:-1])
    assert heard.column("loss_scale") == by_step(heard.scope["scales"])
    assert [step for step, skipped in heard.column("skipped").items() if skipped] == [1, 21, 22]


def test_accumulated_losses_are_one_step(same_as_plain):
    heard = same_as_plain("""
        for i in range(20):
            parts = [F.mse_loss(model(x), y) / 3 for x, y in [batch()]]
            parts[0].backward()
            for x, y in (batch(), batch()):
                parts.append(F.mse_loss(model(x), y) / 3)
                parts[-1].backward()
            opt.step(); opt.zero_grad()
            seen.append(sum(parts).item())
    """)
    assert heard.column("loss") == by_step(heard.scope["seen"])


def test_with_no_optimizer_each_backward_is_a_step(script, device):
    text = """
        del opt
        rnn = nn.LSTM(8, 4, 2).to(device)
        for i in range(40):
            x, y = batch()
            rnn.zero_grad()
            loss = F.mse_loss(rnn(x)[0], y)
            loss.backward()
            for p in rnn.parameters(): p.data.add_(p.grad, alpha=-0.1)
            seen.append(loss.item())
            with torch.no_grad(): rnn(x)[0].sum().item()
    """
    path = script(text)
    path.write_text(path.read_text().replace("torch.optim.AdamW(model.parameters(), lr=1e-2)", "None"))
    heard = under_cgtop(path, device=device)
    assert heard.error is None
    assert heard.column("loss") == by_step(heard.scope["seen"])
    assert heard.state.totals.graph_steps >= 30


def test_steps_count_the_optimizer_that_updated_first(same_as_plain):
    heard = same_as_plain("""
        critic = net().to(device)
        other = torch.optim.SGD(critic.parameters(), lr=0.1)
        for i in range(30):
            for each, its in ((critic, other), (model, opt)):
                x, y = batch()
                its.zero_grad(); loss = F.mse_loss(each(x), y); loss.backward(); its.step()
                seen.append(loss.item())
    """)
    assert heard.column("loss") == by_step(heard.scope["seen"][::2])
    assert heard.column("loss_2") == by_step(heard.scope["seen"][1::2])
    assert heard.column("lr") == by_step([0.1] * 30)


LOGGED = """
for i in range(20):
    x, y = batch()
    opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); opt.step()
    seen.append(loss.item() * 2)
    log("train/twice", loss * 2, i)
    if i % 10 == 9: log("val/loss", i / 10, i)
"""


def check_logged(heard):
    assert heard.column("train/twice") == by_step(heard.scope["seen"])
    assert [(each.step, each.metrics) for each in heard.of(ev.Validated)] == [
        (10, {"loss": 0.9}),
        (20, {"loss": 1.9}),
    ]


def test_tensorboard_gets_what_is_charted(same_as_plain, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    start = f"""
import tempfile
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter(tempfile.mkdtemp(dir={str(tmp_path)!r}))
log = writer.add_scalar
"""
    heard = same_as_plain(f"{start}{LOGGED}writer.close()")
    check_logged(heard)
    written = events.EventAccumulator(heard.scope["writer"].log_dir).Reload().Scalars("train/twice")
    assert [each.value for each in written] == pytest.approx(heard.scope["seen"])


def test_wandb_gets_what_is_charted_after_init_has_bound_log_anew(same_as_plain, monkeypatch):
    wandb = types.ModuleType("wandb")

    class Run:
        def log(self, data, step=None):
            wandb.got.append(step)

    def init():
        wandb.got, run = [], Run()
        wandb.log = run.log
        return run

    wandb.init, wandb.log = init, None
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    start = "import wandb\nwandb.init()\ndef log(name, value, i): wandb.log({name: value}, step=i)"
    check_logged(same_as_plain(start + LOGGED))
    assert wandb.got == sorted([*range(20), 9, 19])


@pytest.mark.parametrize(
    "loops",
    [
        "for i in tqdm(range(24)):",
        "for epoch in tqdm(range(3)):\n for i in range(8):",
        "for epoch in tqdm(range(3)):\n for i in tqdm(range(8)):",
        "for i in tqdm(range(48)):\n if i % 2:",
    ],
)
def test_the_total_comes_from_tqdm(script, loops):
    step = "x, y = batch(); opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()"
    heard = under_cgtop(script(f"from tqdm import tqdm\n{loops}\n  {step}"), device="cpu", wants_graph=False)
    assert (heard.state.setup.total_steps, heard.state.totals.step) == (24, 24)
    assert sum(isinstance(each, ev.Setup) for each in heard.state.log) == 1


@pytest.mark.parametrize("loop", ["for epoch in range(3):", "while len(seen) < 3:"])
def test_a_bar_for_each_epoch_alone_gives_no_total(script, loop):
    text = f"""
from tqdm import tqdm
def train():
    for i in tqdm(range(8)):
        x, y = batch(); opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()
{loop}
    seen.append(train())
"""
    heard = under_cgtop(script(text), device="cpu", wants_graph=False)
    assert (heard.state.totals.step, {each.total_steps for each in heard.of(ev.Setup)}) == (24, {None})
