"""What a graph would freeze is guarded, or keeps the step's Python running."""

import functools

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning_modules import Regressor, assert_alike, compare, fit, followed_for, is_sealed, loader
from own_loops import network, state_of

from cgtop.core.lightning import GraphCallback
from cgtop.core.protocol.commands import Command


@pytest.mark.parametrize(
    "weight",
    [
        lambda module, batch_idx: 1 / (1 + batch_idx),
        lambda module, batch_idx: 0.9**module.global_step,
        lambda module, batch_idx: torch.full((), module.trainer.global_step, device=module.device),
        lambda module, batch_idx: module.lr_schedulers().get_last_lr()[0],
    ],
)
def test_a_changing_number_in_the_maths_is_followed(device, weight):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * weight(self, batch_idx)

    assert "weight(self" in followed_for(compare(Module, device))


@pytest.mark.parametrize(
    "weight",
    [
        lambda module: 1.0 if module.global_step < 20 else 0.5,
        lambda module: 1 / (1 + module.current_epoch),
        lambda module: 2.0 if module.trainer.is_last_batch else 1.0,
        lambda module: module.optimizers().param_groups[0]["lr"],
    ],
)
def test_a_number_that_holds_for_a_while_is_never_stale(device, weight):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * weight(self)

    assert compare(Module, device, loader(15)).totals.graph_steps >= 15


def test_a_new_epoch_costs_a_step_that_reads_it_one_capture(device):
    class Reading(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (1 + self.current_epoch)

    class Given(Regressor):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            super().optimizer_step(epoch, batch_idx, optimizer, closure)
            self.network[0].weight.data.mul_(1 - epoch / 100)

    for module in (Reading, Given):
        state = compare(module, device)
        assert (is_sealed(state), len(state.capture_steps)) == (True, 2)


def test_an_index_that_is_only_passed_on_is_sealed(device):
    class Module(Regressor):
        @torch.enable_grad()
        def training_step(self, batch, index):
            return self.shared_step(batch, batch_idx=index)

        def shared_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)

    assert is_sealed(compare(Module, device, gradient_clip_val=0.1))


def test_an_index_that_was_the_same_on_the_watched_batches_is_not_frozen(device):
    class Module(Regressor):
        def on_train_epoch_start(self):
            self.trainer.fit_loop.max_batches = 1 if self.current_epoch < 6 else 5

        def training_step(self, batch, batch_idx):
            return self.shared_step(batch, batch_idx)

        def shared_step(self, batch, index):
            return self.loss(batch) * (1 + index)

    assert "1 + index" in followed_for(compare(Module, device, max_epochs=9))


def test_a_hook_that_is_replaced_between_epochs_is_obeyed(device):
    class Module(Regressor):
        def on_train_epoch_end(self):
            self.on_after_backward = lambda: self.network[0].weight.grad.neg_()

    state = compare(Module, device)
    assert (is_sealed(state), len(state.capture_steps)) == (True, 2)


def test_a_clipping_value_that_changes_between_epochs_is_obeyed(device):
    class Module(Regressor):
        def on_train_epoch_end(self):
            self.trainer.gradient_clip_val = 1e-9

    assert is_sealed(compare(Module, device, gradient_clip_val=0.5))


def test_prints_and_a_stop_from_inside_the_step_happen(device, capsys):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            self.print("stepping")
            self.trainer.should_stop = self.global_step == 16
            return self.loss(batch)

    assert "self.print" in followed_for(compare(Module, device))
    assert capsys.readouterr().out.count("stepping") == 2 * 17


def test_occasional_host_work_keeps_running_and_the_rest_is_replayed(device, capsys):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx % 5 == 3:
                print(f"batch {batch_idx} has loss {loss.item()}")
            return loss

    assert compare(Module, device, loader(20)).totals.graph_steps >= 20
    assert capsys.readouterr().out.count("has loss") == 2 * 8


def test_changing_numbers_that_are_only_logged_are_followed(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("lr", self.optimizers().param_groups[0]["lr"])
            self.log_dict({"seen": (self.global_step + 1) * 4, "index": batch_idx}, on_epoch=True)
            return self.shared_step(batch, batch_idx)

        def shared_step(self, batch, batch_idx):
            return self.loss(batch)

    assert "batch_idx" in followed_for(compare(Module, device))


def test_log_looked_up_before_the_step_is_followed(device):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.record = functools.partial(self.log, on_epoch=True)

        def on_before_backward(self, loss):
            self.record("doubled", loss * 2)

    assert "self.record" in followed_for(compare(Module, device))


def test_a_log_method_of_the_modules_own_runs_where_it_is_called(device):
    class Module(Regressor):
        logs = 0

        def log(self, name, value, **options):
            self.logs += 1
            super().log(name, value * self.logs, **options)

    state = compare(Module, device)
    assert "super().log" in followed_for(state)
    assert "train_loss" in state.totals.latest


def test_a_value_that_cannot_be_logged_raises_at_its_line(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            with pytest.raises(ValueError, match="single element"):
                self.log("all", batch[0])
            return super().training_step(batch, batch_idx)

    compare(Module, device, max_epochs=1)


def test_pure_hooks_of_a_callback_are_sealed_and_its_settings_guarded(device):
    class Shrinker(pl.Callback):
        factor = 0.5

        def on_after_backward(self, trainer, pl_module):
            self.log("norm", pl_module.network[0].weight.grad.mul_(self.factor).norm())

        def on_train_epoch_end(self, trainer, pl_module):
            self.factor = 0.1

    state = compare(Regressor, device, more=lambda: {"callbacks": [Shrinker()]})
    assert (is_sealed(state), len(state.capture_steps)) == (True, 2)


def test_outputs_kept_for_the_epochs_end_keep_the_python_running(device):
    class Module(Regressor):
        def on_train_epoch_start(self):
            self.outputs = []

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.outputs.append(loss.detach())
            return loss

        def on_train_epoch_end(self):
            self.log("total", torch.stack(self.outputs).sum())

    assert "outputs.append" in followed_for(compare(Module, device))


def test_a_callback_that_counts_inside_the_step_is_followed(device):
    class Counter(pl.Callback):
        calls = 0

        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            self.calls += 1

        def on_train_epoch_end(self, trainer, pl_module):
            self.log("calls", float(self.calls))

    assert "calls += 1" in followed_for(compare(Regressor, device, more=lambda: {"callbacks": [Counter()]}))


def test_a_step_that_reads_the_validation_loss_sees_each_new_one(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * self.trainer.callback_metrics.get("val_loss", 1.0)

    assert compare(Module, device, validation=loader(2)).totals.graph_steps >= 10


def test_what_a_step_logs_is_seen_at_once_and_counted_once_though_verified(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss / self.trainer.callback_metrics["train_loss"]

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 15 and callback._fit:
                callback._fit.run.commands.append(Command("verify"))

    callback = GraphCallback("run")
    assert_alike(fit(Module(), device, callbacks=[callback]), fit(Module(), device), device)
    assert "callback_metrics" in followed_for(state_of("run"))
    assert state_of("run").verified.same


def test_torchmetrics_updated_on_their_own_line_are_sealed(device):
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
    assert (is_sealed(state), state.totals.graph_steps) == (True, 17)


@pytest.mark.parametrize(
    "look",
    [
        lambda errors, output, y: errors.compute()["MeanAbsoluteError"],
        lambda errors, output, y: errors(output.detach() * 2, y)["MeanAbsoluteError"],
        lambda errors, output, y: errors._modules["MeanAbsoluteError"].sum_abs_error,
    ],
)
def test_a_torchmetrics_value_inside_the_step_is_followed(device, look):
    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.errors = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError()])

        def training_step(self, batch, batch_idx):
            self.errors.update(self.network(batch[0]).detach(), batch[1])
            self.log_dict(self.errors, on_step=False, on_epoch=True)
            self.log("running", look(self.errors, batch[1] + 1, batch[1]))
            return self.loss(batch)

    assert "lambda errors" in followed_for(compare(Module, device))


def test_a_metric_of_the_users_own_is_updated_before_the_weights_are(device):
    class Weight(torchmetrics.SumMetric):
        def update(self, layer):
            super().update(layer.weight.detach().sum())

    class Module(Regressor):
        def __init__(self):
            super().__init__()
            self.weight = Weight()

        def training_step(self, batch, batch_idx):
            self.weight.update(self.network[0])
            self.log("weight", self.weight, on_step=False, on_epoch=True)
            return self.loss(batch)

    assert not is_sealed(compare(Module, device))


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

    assert compare(Module, device, loader(20)).totals.graph_steps >= 20


@pytest.mark.filterwarnings("error:.*has been overridden")
@pytest.mark.parametrize("inside", [False, True])
def test_manual_optimization_is_sealed_unless_it_steps_its_scheduler(device, inside):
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
            if inside:
                self.lr_schedulers().step()

        def on_train_batch_end(self, *args):
            if not inside:
                self.lr_schedulers().step()

        def configure_optimizers(self):
            first = torch.optim.SGD(self.network.parameters(), 0.1)
            second = torch.optim.Adam(self.second.parameters(), 0.01)
            return [first, second], [torch.optim.lr_scheduler.StepLR(first, 7)]

    state = compare(Module, device)
    assert state.totals.step == 20
    assert "lr_schedulers()" in followed_for(state) if inside else is_sealed(state)


def test_a_warmup_in_optimizer_step_is_followed(device):
    class Module(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
            optimizer.step(closure=optimizer_closure)
            if self.trainer.global_step < 8:
                optimizer.param_groups[0]["lr"] = 0.01 * (self.trainer.global_step + 2)

    assert compare(Module, device, loader(15)).totals.graph_steps >= 15
