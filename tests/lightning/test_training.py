"""Each feature, against the same Trainer without the callback."""

from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning_modules import Regressor, Steps, assert_alike, compare, fit, is_sealed, loader
from no_sync import no_sync
from own_loops import batches, both_ways, network, rows_of, state_of

from cgtop.core.lightning import GraphCallback


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_tuple_batches_a_scheduler_logs_and_a_short_last_batch(device, package):
    module = type("Module", (Steps, package.LightningModule), {})
    state = compare(module, device, loader(short=True), package=package, max_epochs=3)
    assert (state.totals.step, state.totals.graph_steps, state.status.status) == (30, 26, "finished")
    rows = rows_of("run")
    assert [row["lr"] for row in rows] == pytest.approx([0.02 * 0.98**step for step in range(30)])
    assert [row["loss"] for row in rows] == [row["train_loss"] for row in rows]


def test_a_step_without_batch_idx_that_takes_and_returns_mappings(device):
    class Module(Regressor):
        def training_step(self, data):
            loss = self.loss((data["x"], data["more"]["y"]))
            self.log_dict({"highest": loss, "rows": float(len(data["x"]))}, on_epoch=True, reduce_fx="max")
            self.log("weighted", loss, on_step=False, on_epoch=True, batch_size=len(data["x"]) ** 2)
            return {"loss": loss, "first": data["x"][0] * 2}

    data = loader(short=True, change=lambda index, batch: {"x": batch[0], "more": {"y": batch[1]}})
    assert compare(Module, device, data).totals.graph_steps == 16


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulation_and_clipping_with_validation_in_between(device, algorithm):
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    state = compare(
        Regressor, device, loader(16), validation=loader(2), val_check_interval=8, max_epochs=3, **options
    )
    assert state.totals.step == 18
    assert is_sealed(state)
    assert state.totals.graph_steps >= 10  # each of the four kinds of batch is watched first
    assert [each.step for each in state.validations] == [2, 6, 8, 12, 14, 18]


def test_a_steps_loss_is_the_mean_of_its_batches():
    seen = fit(Regressor(), "cpu", loader(5), [GraphCallback("run")], accumulate_grad_batches=3, max_epochs=1)
    losses = [outputs["loss"].item() * 3 for _, outputs, _ in seen.batches]
    assert [row["loss"] for row in rows_of("run")] == pytest.approx(
        [sum(losses[:3]) / 3, sum(losses[3:]) / 2]
    )


def test_bf16_and_a_plateau_scheduler_on_the_validation_loss(device):
    class Module(Regressor):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    state = compare(Module, device, validation=loader(2), precision="bf16-mixed", max_epochs=3, loose=True)
    assert is_sealed(state)
    assert state.totals.graph_steps >= 25
    assert state.totals.latest["lr"] == pytest.approx(0.005)
    assert list(state.validations[-1].metrics) == ["loss"]


def test_bf16_with_clipping(device):
    state = compare(Regressor, device, precision="bf16-mixed", gradient_clip_val=0.1, loose=True)
    assert is_sealed(state)


def test_fabric_clips_under_a_scaler(device):
    def script(wrap):
        scaler = torch.amp.GradScaler(device, init_scale=256)
        fabric = Fabric(accelerator=device, devices=1, plugins=MixedPrecision("16-mixed", device, scaler))
        model = network("cpu")
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            fabric.backward(loss := (model(x) - y).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            return loss.detach()

        return [step(*batch) for batch in batches(device, 12)]

    stats = both_ways(script, device, loose=True)
    assert stats.sealed + stats.followed >= 6


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
def test_fp16_skips_and_clips_unscaled_gradients(device, kind):
    class Module(Regressor):
        def configure_optimizers(self):
            return kind(self.parameters(), 0.01)

        def on_before_optimizer_step(self, optimizer):
            self.log("gradient", self.network[0].weight.grad.abs().sum().nan_to_num(0, 0))

    def more():
        scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=4)
        return {"plugins": [pl.plugins.MixedPrecision("16-mixed", device, scaler)]}

    data = loader(change=lambda index, batch: (batch[0], batch[1] * 1e6 if index in (0, 6) else batch[1]))
    state = compare(Module, device, data, more, gradient_clip_val=0.5, loose=True)
    rows = rows_of("run")
    assert [row["step"] for row in rows if row["skipped"]] == [1, 7, 11, 17]
    assert [row["loss_scale"] for row in rows[:8]] == [256, 128, 128, 128, 128, 256, 256, 128]
    assert is_sealed(state)
    assert state.totals.graph_steps >= 15


def test_checkpoints_hold_no_trace_and_resume_either_way(device, tmp_path):
    saved = {}
    for name, callbacks in (("plain", []), ("graphed", [GraphCallback("first")])):
        fit(Regressor(), device, callbacks=callbacks).trainer.save_checkpoint(tmp_path / name)
        saved[name] = torch.load(tmp_path / name)
    assert saved["graphed"].keys() == saved["plain"].keys()
    for key in ("callbacks", "loops", "lr_schedulers"):
        assert saved["graphed"][key] == saved["plain"][key]
    groups = [each["optimizer_states"][0]["param_groups"] for each in saved.values()]
    assert groups[0] == groups[1]

    expected = fit(Regressor(), device, ckpt_path=tmp_path / "graphed", max_epochs=4)
    actual = fit(
        Regressor(), device, None, [GraphCallback("run")], ckpt_path=tmp_path / "plain", max_epochs=4
    )
    assert_alike(actual, expected, device)
    assert [row["step"] for row in rows_of("run")] == list(range(21, 41))
    assert state_of("run").totals.graph_steps == 17


@pytest.mark.parametrize(("options", "replayed"), [({"warmup": 12}, 8), ({"mode": "eager"}, 0)])
def test_capture_after_a_chosen_step_or_never(device, options, replayed):
    assert compare(Regressor, device, callback=GraphCallback(**options)).totals.graph_steps == replayed


def test_the_hook_for_uncapturable_work_runs_after_every_batch(device):
    class Module(Regressor):
        def non_cuda_graph_capturable(self):
            norms.append(self.network[0].weight.norm().item())

    norms = []
    fit(Module(), device, callbacks=[GraphCallback("run")])
    assert len(set(norms)) == 20
    assert state_of("run").totals.graph_steps == 17


def test_unfreezing_a_layer_between_epochs_captures_again(device):
    class Module(Regressor):
        def on_train_epoch_start(self):
            self.network[0].requires_grad_(self.current_epoch > 0)

    assert len(compare(Module, device).capture_steps) == 2


@pytest.mark.gpu
def test_replayed_batches_and_their_logs_never_wait_for_the_gpu():
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("lr", self.optimizers().param_groups[0]["lr"], prog_bar=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 10:
                strict.enter_context(no_sync())
            elif batch_idx == 190:
                strict.close()

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=1,
        precision="16-mixed",
        max_epochs=1,
        callbacks=[GraphCallback("run")],
        **quiet,
    )
    with ExitStack() as strict:
        trainer.fit(Module(), loader(200))
    assert state_of("run").totals.graph_steps >= 40  # later, following is timed and may step aside
