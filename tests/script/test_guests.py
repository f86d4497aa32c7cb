"""A script that already uses `graphed`, `watch` or the callback is one run, and Lightning needs none."""

import pytest
from in_process_script import under_cgtop

from cgtop.core.protocol import events as ev

STEP = """
from cgtop.core import graphed, watch
def step(x, y):
    opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); opt.step()
    return loss
"""


def runs_in(home):
    return list(home.glob("runs/*"))


def test_graphed(same_as_plain):
    heard = same_as_plain(
        STEP + "step = graphed(step)\nfor i in range(30): seen.append(step(*batch()).item())"
    )
    assert list(heard.column("loss").values()) == pytest.approx(heard.scope["seen"])
    assert heard.scope["step"].stats.sealed > 20


@pytest.mark.parametrize("wrap", ["graphed", ""])
def test_watch(script, device, cgtop_home, wrap):
    text = f"""
step = {wrap}(step)
with watch("mine", steps=30, config={{"width": 16}}) as run:
    for i in range(30):
        seen.append(step(*batch()).item())
        run.log(loss=seen[-1], twice=2 * seen[-1])
    run.log_validation(loss=0.5)
"""
    heard = under_cgtop(script(STEP + text), device=device)
    assert (heard.error, runs_in(cgtop_home)) == (None, [])
    assert list(heard.column("twice").values()) == pytest.approx([2 * each for each in heard.scope["seen"]])
    assert (heard.state.totals.step, heard.state.setup.total_steps) == (30, 30)
    assert heard.state.totals.graph_steps > 20
    assert heard.state.config == {"width": 16}
    assert heard.of(ev.Validated)[0].metrics == {"loss": 0.5}


FIT = """
import lightning as L
from torch.utils.data import DataLoader, TensorDataset
from cgtop.core.lightning import GraphCallback

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, i):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("twice", loss * 2)
        return loss
    def validation_step(self, batch, i):
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]))
    def on_train_batch_end(self, outputs, *_):
        seen.append(outputs["loss"].item())
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)

data = DataLoader(TensorDataset(torch.randn(160, 8), torch.randn(160, 4)), batch_size=8, shuffle=True)
trainer = L.Trainer(
    max_epochs=2, accelerator=device, devices=1, logger=False, enable_checkpointing=False,
    limit_val_batches=2,
    enable_progress_bar=False, enable_model_summary=False, gradient_clip_val=0.5, callbacks=[{}],
)
trainer.fit(Net(), data, data)
"""


def check_fit(heard):
    losses = heard.scope["seen"]
    assert list(heard.column("loss").values()) == pytest.approx(losses)
    assert list(heard.column("twice").values()) == pytest.approx([2 * each for each in losses])
    assert len(heard.column("grad_norm")) == heard.state.setup.total_steps == 40
    last = heard.of(ev.Validated)[-1]
    own = heard.scope["trainer"].callback_metrics["val_loss"].item()
    assert (last.step, last.metrics) == (40, {"loss": pytest.approx(own)})


def test_a_lightning_fit_is_replayed_with_no_callback(same_as_plain):
    heard = same_as_plain(FIT.format(""))
    check_fit(heard)
    assert heard.scope["trainer"].callbacks == []


def test_a_lightning_fit_that_is_only_watched(script, device):
    heard = under_cgtop(script(FIT.format("")), wants_graph=False, device=device)
    check_fit(heard)
    assert heard.modes == "e" * 40


def test_the_callback_joins_the_scripts_run(script, device, cgtop_home):
    heard = under_cgtop(script(FIT.format("GraphCallback()")), device=device)
    check_fit(heard)
    assert (heard.state.totals.graph_steps > 30, runs_in(cgtop_home)) == (True, [])


@pytest.mark.parametrize("inside", ["a fit", "graphed"])
def test_a_logger_that_is_called_inside_a_graphed_step_is_charted(same_as_plain, tmp_path, inside):
    pytest.importorskip("tensorboard")
    start = f"from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter({str(tmp_path)!r})\n"
    log = 'writer.add_scalar("thrice", loss * 3); return loss'
    if inside == "a fit":
        text = FIT.format("").replace("return loss", log)
        text = text.replace('self.log("val_loss"', 'writer.add_scalar("val/own", 7); self.log("val_loss"')
    else:
        text = STEP.replace("return loss", log)
        text += "step = graphed(step)\nfor i in range(30): seen.append(step(*batch()).item())\n"
    heard = same_as_plain(f"{start}{text}writer.close()")
    assert heard.column("thrice") == pytest.approx({k: 3 * v for k, v in enumerate(heard.scope["seen"], 1)})
    if inside == "a fit":
        check_fit(heard)
        assert next(each.metrics for each in heard.of(ev.Validated) if each.step == 40) == {"own": 7}


def test_stop_in_a_fit_is_lightnings_ctrl_c(script):
    heard = under_cgtop(script(FIT.format("")), at={12: ["stop"]}, device="cpu")
    assert isinstance(heard.error, SystemExit | KeyboardInterrupt)
    assert heard.state.totals.step == 12


MANUAL = """
import lightning as L
from torch.utils.data import DataLoader, TensorDataset

class Net(L.LightningModule):
    automatic_optimization = False
    def __init__(self):
        super().__init__()
        self.net, self.other = model, net()
    def training_step(self, batch, i):
        first, second = self.optimizers({wrapped})
        def backward(part=self.net):
            loss = F.mse_loss(part(batch[0]), batch[1])
            self.manual_backward(loss)
            return loss
        def update(optimizer):
            optimizer.step(); optimizer.zero_grad()
        {step}
        self.log("loss", batch[1].sum())
    def configure_optimizers(self):
        return opt, torch.optim.SGD(self.other.parameters(), lr=0.5)

data = DataLoader(TensorDataset(torch.randn(288, 8), torch.randn(288, 4)), batch_size=8)
L.Trainer(
    max_epochs=1, accelerator=device, devices=1, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
).fit(Net(), data)
"""
BY_HAND = {
    "in turn": ("backward(); update(first); backward(self.other); update(second)", 36, True),
    "accumulating": ("backward(); i % 3 == 2 and update(first)", 12, False),
    "twice": ("backward(); update(first); backward(); update(first)", 72, True),
    "the second leads": (
        "backward(self.other); backward(); update(second); i % 2 or update(first)",
        36,
        False,
    ),
    "the lead is seldom": (
        "backward(); i % 4 or update(first); backward(self.other); update(second)",
        9,
        False,
    ),
    "a closure": ("first.zero_grad(); first.step(closure=backward)", 36, True),
    "unwrapped": ("backward(); update(first); backward(); update(first)", 72, True),
}


@pytest.mark.parametrize("kind", BY_HAND)
def test_manual_optimization_counts_the_updates_of_the_first_optimizer(same_as_plain, script, device, kind):
    step, steps, sealed = BY_HAND[kind]
    text = MANUAL.format(step=step, wrapped=kind != "unwrapped")
    heard = same_as_plain(text, replayed=0.5)
    watched = under_cgtop(script(text), wants_graph=False, device=device)  # as any loop, with no callback
    for each in (heard, watched):
        assert (each.state.totals.step, each.state.setup.total_steps) == (steps, None)
    for name in ("loss", "lr"):
        assert heard.column(name) == pytest.approx(watched.column(name), rel=2e-3)
    assert not sealed or heard.state.totals.followed_steps < steps / 3
