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


def test_stop_in_a_fit_is_lightnings_ctrl_c(script):
    heard = under_cgtop(script(FIT.format("")), at={12: ["stop"]}, device="cpu")
    assert isinstance(heard.error, SystemExit | KeyboardInterrupt)
    assert heard.state.totals.step == 12
