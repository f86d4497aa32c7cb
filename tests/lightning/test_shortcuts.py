"""The parts of Lightning's loop that are skipped come back as soon as they have something to do."""

import types

import lightning.pytorch as pl
import pytest
import torch
from lightning_modules import Regressor, compare, followed_for, is_sealed, loader


def test_hooks_that_are_assigned_in_mid_fit_are_obeyed(device):
    class Module(Regressor):
        def on_train_epoch_end(self):
            witness = self.trainer.callbacks[-1]
            self.on_after_batch_transfer = lambda batch, index: (batch[0] * 2, batch[1])
            self.on_train_batch_start = lambda batch, index: self.log("module", batch[0].sum())
            witness.on_train_batch_start = lambda trainer, module, *_: module.log("callback", 1.0)
            self.lr_scheduler_step = lambda scheduler, metric: None
            self.training_step = lambda batch: self.loss(batch)

    state = compare(Module, device)
    assert (is_sealed(state), len(state.capture_steps)) == (True, 2)


def test_a_data_modules_hook_and_validation_that_come_in_mid_fit_are_obeyed(device):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            if self.trainer.current_epoch:
                self.on_before_batch_transfer = lambda batch, index: (batch[0], -batch[1])
                self.val_dataloader = lambda: loader(2)
            return loader()

    options = {"limit_val_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    assert is_sealed(compare(Regressor, device, more=lambda: {"data": Data()}, **options))


def test_a_logger_a_profiler_and_accumulation_that_come_in_mid_fit_are_obeyed(device):
    class Logger(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            steps.append(step)

    class Module(Regressor):
        def on_train_epoch_end(self):
            if not self.current_epoch:
                self.trainer.logger, self.trainer.accumulate_grad_batches = Logger(), 2
                self.trainer.profiler = pl.profilers.SimpleProfiler()

        def on_train_end(self):
            steps.append(
                len(self.trainer.profiler.recorded_durations["[LightningModule]Module.on_train_batch_end"])
            )

    steps = []
    assert compare(Module, device, logger=False).totals.graph_steps > 5
    assert steps[: len(steps) // 2] == steps[len(steps) // 2 :] == [9, 10, 11, 12, 13, 14, 14, 10]


def test_the_bars_values_are_there_in_a_validation_and_after_an_epoch_that_is_cut_short(device):
    class Module(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 8 else None

        def on_validation_start(self):
            self.shown = self.trainer.progress_bar_metrics.get("train_loss_step", 0.0)

        def on_train_epoch_end(self):
            self.log_dict({"then": self.shown, "now": self.trainer.progress_bar_metrics["train_loss_step"]})

    assert is_sealed(compare(Module, device, validation=loader(1), val_check_interval=5, logger=False))


def test_an_index_that_is_passed_on_through_a_rebound_self_is_followed(device):
    class Module(Regressor):
        def on_fit_start(self):
            self.other = types.SimpleNamespace(inner=lambda batch, at: self.loss(batch) * (1 + (at == 8)))

        def training_step(self, batch, batch_idx):
            self = self.other
            return self.inner(batch, batch_idx)

        def inner(self, batch, batch_idx):
            return self.loss(batch)

    assert "batch_idx" in followed_for(compare(Module, device))


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("automatic", [True, False])
def test_a_module_without_an_optimizer_is_sealed(device, automatic):
    class Module(Regressor):
        def configure_optimizers(self):
            self.automatic_optimization = automatic

        def training_step(self, batch):
            with torch.no_grad():
                self.log("loss", self.loss(batch))

    assert is_sealed(compare(Module, device))


def test_a_validation_batchs_value_reaches_the_bar(device):
    class Module(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), on_step=True, on_epoch=True, prog_bar=True)

    assert is_sealed(compare(Module, device, validation=loader(2)))
