"""What a graph would freeze is replayed rightly, or runs eagerly with a finding."""

import functools
import linecache

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning_modules import Regressor, compare, loader
from own_loops import network


def error_line(state):
    assert state.mode.fallback
    first = state.findings[0]
    assert first.severity == "error"
    return linecache.getline(first.file, first.line)


@pytest.mark.parametrize(
    "weight",
    [
        lambda module, batch_idx: 1 / (1 + batch_idx),
        lambda module, batch_idx: 0.9**module.global_step,
        lambda module, batch_idx: torch.full((), module.trainer.global_step, device=module.device),
        lambda module, batch_idx: module.lr_schedulers().get_last_lr()[0],
    ],
)
def test_a_changing_number_in_the_maths_runs_eagerly(device, weight):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * weight(self, batch_idx)

    state = compare(Module, device)
    assert state.totals.graph_steps <= 1
    assert "weight(self" in error_line(state) or "torch.full" in error_line(state)


@pytest.mark.parametrize(
    ("weight", "replayed"),
    [
        (lambda module, batch_idx: 1.0 if module.global_step < 20 else 0.5, 30),
        (lambda module, batch_idx: min(1.0, (module.global_step + 1) / 12), 24),
        (lambda module, batch_idx: 1 / (1 + module.current_epoch), 27),
        (lambda module, batch_idx: 2.0 if batch_idx == 0 or module.trainer.is_last_batch else 1.0, 30),
        (lambda module, batch_idx: 2.0 if batch_idx % 2 else 1.0, 18),
    ],
)
def test_a_number_that_holds_for_a_while_is_replayed(device, weight, replayed):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * weight(self, batch_idx)

    state = compare(Module, device, loader(20))
    assert state.totals.graph_steps >= replayed
    assert not state.mode.fallback


def test_occasional_host_work_keeps_running_and_the_rest_is_replayed(device, capsys):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx % 5 == 3:
                print(f"batch {batch_idx} has loss {loss.item()}")
            return loss

    assert compare(Module, device, loader(20)).totals.graph_steps >= 26
    assert capsys.readouterr().out.count("has loss") == 2 * 8


def test_changing_numbers_that_are_only_logged_are_replayed(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("lr", self.optimizers().param_groups[0]["lr"])
            self.log_dict({"seen": (self.global_step + 1) * 4, "index": batch_idx}, on_epoch=True)
            return self.shared_step(batch, batch_idx)

        def shared_step(self, batch, batch_idx):
            return self.loss(batch)

    assert compare(Module, device).totals.graph_steps == 17


def test_log_looked_up_before_the_step_and_hooks_of_a_callback_are_replayed(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.record = functools.partial(self.log, on_epoch=True)

        def on_before_backward(self, loss):
            self.record("doubled", loss * 2)

    class Halver(pl.Callback):
        def on_after_backward(self, trainer, pl_module):
            self.log("norm", pl_module.network[0].weight.grad.mul_(0.5).norm())

    assert compare(Module, device, more=lambda: {"callbacks": [Halver()]}).totals.graph_steps == 17


def test_outputs_kept_for_the_epochs_end_keep_the_step_eager(device):
    class Module(Regressor):
        def on_train_epoch_start(self):
            self.outputs = []

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.outputs.append(loss.detach())
            return loss

        def on_train_epoch_end(self):
            self.log("total", torch.stack(self.outputs).sum())

    assert "outputs.append" in error_line(compare(Module, device))


def test_a_callback_that_counts_inside_the_step_keeps_it_eager(device):
    class Counter(pl.Callback):
        calls = 0

        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            self.calls += 1

        def on_train_epoch_end(self, trainer, pl_module):
            self.log("calls", float(self.calls))

    assert "calls += 1" in error_line(compare(Regressor, device, more=lambda: {"callbacks": [Counter()]}))


def test_a_step_that_reads_the_validation_loss_stays_eager(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * self.trainer.callback_metrics.get("val_loss", 1.0)

    assert "callback_metrics" in error_line(compare(Module, device, validation=loader(2)))


def test_torchmetrics_updated_on_their_own_line_are_replayed(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.classification.BinaryAccuracy()
            errors = [torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()]
            self.errors = torchmetrics.MetricCollection(errors)

        def training_step(self, batch, batch_idx):
            output = self.network(batch[0])
            self.accuracy(output, batch[1] > 0)
            self.errors.update(output, batch[1])
            self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
            self.log_dict(self.errors, on_step=False, on_epoch=True)
            return (output - batch[1]).square().mean()

    state = compare(Module, device)
    assert (state.totals.graph_steps, len(state.capture_steps)) == (17, 1)


def test_a_torchmetrics_value_inside_the_step_keeps_it_eager(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean.update(loss := self.loss(batch))
            self.log("running", self.mean.compute())
            return loss

    assert "compute()" in error_line(compare(Module, device))


def test_a_torchmetrics_value_on_rare_batches_leaves_the_others_replayed(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean.update(loss := self.loss(batch))
            if batch_idx % 10 == 0:
                self.log("running", self.mean.compute())
            return loss

    assert compare(Module, device, loader(20)).totals.graph_steps >= 30


def test_manual_optimization_with_two_optimizers_and_a_scheduler(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.second, self.automatic_optimization = network("cpu", seed=1), False

        def training_step(self, batch, batch_idx):
            for index, optimizer in enumerate(self.optimizers()):
                self.toggle_optimizer(optimizer)
                loss = (self.network(batch[0]) + self.second(batch[0]) - batch[1]).square().mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                self.untoggle_optimizer(optimizer)
                self.log(f"loss{index}", loss)
            self.lr_schedulers().step()

        def configure_optimizers(self):
            first = torch.optim.SGD(self.network.parameters(), 0.1)
            second = torch.optim.Adam(self.second.parameters(), 0.01)
            return [first, second], [torch.optim.lr_scheduler.StepLR(first, 7)]

    state = compare(Module, device)
    assert (state.totals.step, state.totals.graph_steps) == (20, 17)


def test_a_warmup_in_optimizer_step_is_replayed_once_it_is_over(device):
    class Module(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
            optimizer.step(closure=optimizer_closure)
            if self.trainer.global_step < 8:
                optimizer.param_groups[0]["lr"] = 0.01 * (self.trainer.global_step + 2)

    assert compare(Module, device, loader(15)).totals.graph_steps >= 15
