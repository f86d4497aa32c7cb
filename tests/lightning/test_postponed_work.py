"""Logs and metric updates that are done after the step give what they would have given inside it."""

import contextlib
import copy
import io
import pickle

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning_modules import Regressor, compare, followed_for, is_sealed, loader
from own_loops import assert_same


def test_a_step_may_copy_and_pickle_its_module_its_metrics_and_the_callbacks(device):
    class Copier(pl.Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            if trainer.global_step == 6:
                pickle.loads(pickle.dumps(pl_module.mean)).update(1.0)
                torch.save(pl_module, saved := io.BytesIO())
                assert b"cgtop.core" not in saved.getvalue()
                twin = copy.deepcopy(pl_module)
                assert twin.log.__self__ is twin.toggle_optimizer.__self__ is twin
                copy.deepcopy(trainer.callbacks)

    assert followed_for(compare(WithMean, device, more=lambda: {"callbacks": [Copier()]}))


class WithMean(Regressor):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric(nan_strategy="error")

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.measure(loss.detach(), batch)
        self.log("mean", self.mean, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def measure(self, loss, batch):
        self.mean(loss)


class Trying(WithMean):
    def measure(self, loss, batch):
        self.mean(loss)
        try:
            with torch.no_grad():
                self.mean.update(batch[0][0, 0].log())
        except RuntimeError:
            self.mean.update(0.0)


class Mapping(WithMean):
    def measure(self, loss, batch):
        values = []
        values.extend(map(self.mean, [loss]))
        self.log("value", values[0])


class Comparing(WithMean):
    def measure(self, loss, batch):
        self.mean(loss if type(self.mean) is torchmetrics.MeanMetric else -loss)


class Drawing(WithMean):
    def __init__(self):
        super().__init__()
        self.best = torchmetrics.audio.PermutationInvariantTraining(
            lambda output, target: (output - target + torch.randn_like(output)).mean(-1)
        )

    def loss(self, batch):
        self.best.update(batch[0].view(4, 2, 3), batch[0].view(4, 2, 3))
        return super().loss(batch)


class Refused(WithMean):
    def measure(self, loss, batch):
        self.mean(loss)
        with contextlib.suppress(Exception):
            self.log("train_loss", loss, on_epoch=False)


@pytest.mark.parametrize(
    ("module", "line"),
    [
        (Trying, "mean.update"),
        (Mapping, "extend"),
        (Comparing, "MeanMetric"),
        (Drawing, "best.update"),
        (Refused, "on_epoch=False"),
    ],
)
def test_work_that_the_step_could_tell_from_its_postponement_is_done_at_once(device, module, line):
    state = compare(module, device, loader(10 if module is Drawing else 7))
    assert line in followed_for(state)
    assert not is_sealed(state)


def test_an_accepted_log_in_a_try_and_a_metric_in_a_with_block_are_sealed(device):
    class Module(WithMean):
        def __init__(self):
            super().__init__()
            self.running = torchmetrics.aggregation.RunningMean(3)

        def measure(self, loss, batch):
            with torch.no_grad():
                self.mean(loss)
                self.running(loss)
            try:
                self.log("twice", loss * 2, True, True, True, True, "mean", False, False, None, True, 5)
            except torch.OutOfMemoryError:
                self.trainer.should_stop = True

    assert is_sealed(compare(Module, device, loader(short=True)))


def test_a_metric_is_updated_under_the_steps_autocast(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.ssim = torchmetrics.image.StructuralSimilarityIndexMeasure(False, 1.5, 3, data_range=1.0)

        def training_step(self, batch, batch_idx):
            image = batch[0].view(1, 1, 4, 6)
            self.ssim(image, image.tanh())
            self.log("ssim", self.ssim)
            return self.loss(batch)

    assert is_sealed(compare(Module, device, loose=True, precision="bf16-mixed"))


def test_numbers_and_sums_are_logged_in_the_steps_default_dtype(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log_dict({"tenth": 0.1, "half": loss.half(), "single": loss.float()}, on_epoch=True)
            return loss

    assert compare(Module, device, loose=True, precision="64-true").totals.graph_steps > 5


def test_an_epochs_mean_weighs_the_batch_as_it_was_when_logged(device):
    class Module(Regressor):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch[0], "y": batch[1]}

        def training_step(self, batch, batch_idx):
            self.log("first", batch["x"].sum())
            loss = super().training_step(batch.values(), batch_idx)
            batch.clear()
            return loss

    assert compare(Module, device, loader(short=True)).totals.graph_steps > 5


def test_a_step_that_raises_keeps_what_it_had_logged_and_measured(device):
    class Module(WithMean):
        def on_after_backward(self):
            if self.global_step == 14:
                raise StopIteration  # Lightning ends the epoch

        def on_train_epoch_end(self):
            weights.append(self.mean.weight.item())

    weights = []
    assert compare(Module, device).totals.graph_steps > 5
    assert_same(weights, [10.0, 5.0] * 2, device)


def test_a_log_method_that_the_step_keeps_works_after_it(device):
    class Module(Regressor):
        def on_after_backward(self):
            self.record = self.log

        def on_train_epoch_end(self):
            self.record("kept", 2.0)

    assert compare(Module, device).totals.graph_steps > 5
