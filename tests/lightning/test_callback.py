"""The callback's run: its commands, its end, and what it leaves behind."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
from lightning_modules import Regressor, assert_alike, compare, fit, loader
from own_loops import rows_of, state_of
from run_helpers import invoke, wait_for

from cgtop.core.lightning import GraphCallback
from cgtop.core.protocol.commands import Command
from cgtop.core.stepping.failure import TrainingError


class Steer(pl.Callback):
    def __init__(self, callback, commands):
        self.callback, self.commands = callback, commands

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if action := self.commands.get(trainer.global_step + 1):
            self.callback._fit.run.commands.append(Command(action))


def test_commands_change_no_number(device, tmp_path):
    callback = GraphCallback("run")
    steer = Steer(
        callback,
        {5: "eager", 8: "graph", 10: "recapture", 12: "verify", 13: "checkpoint", 14: "profile", 25: "stop"},
    )
    actual = fit(Regressor(), device, loader(30), [steer, callback])
    assert_alike(actual, fit(Regressor(), device, loader(30), max_steps=25), device)
    state = state_of("run")
    eager = [row["step"] for row in rows_of("run") if row["mode"] == "eager"]
    assert eager[:7] == [1, 2, 3, 6, 7, 8, 24]  # the last for the profile
    assert eager[7:] in ([], [25], [25, 26])  # which traces again if the tracer gave nothing
    assert (state.capture_steps, state.status.status) == ([3, 8, 10], "stopped")
    assert state.verified.same
    assert state.profiles["graph"].top
    assert torch.load(state.checkpoint.path)["global_step"] == 13
    Regressor.load_from_checkpoint(state.checkpoint.path)


def test_ctl_reaches_the_fit():
    class Stopper(pl.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if trainer.global_step == 5:
                wait_for(lambda: state_of("run").status.status == "running")
                asked.append(pool.submit(invoke, "ctl", "run", "stop"))

    asked = []
    with ThreadPoolExecutor(1) as pool:
        fit(Regressor(), "cpu", None, [Stopper(), GraphCallback("run")], max_epochs=-1)
    assert asked[0].result().exit_code == 0
    assert state_of("run").status.status == "stopped"


def overridden_methods(trainer):
    loop, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
    owners = (module, loop, loop.automatic_optimization, loop.manual_optimization, loop._results)
    owners += (trainer.strategy, trainer.profiler, trainer._logger_connector, *trainer.optimizers)
    owners += (trainer._data_connector._datahook_selector, loop.val_loop._data_source)
    return [{name for name in vars(each) if callable(getattr(type(each), name, None))} for each in owners]


@pytest.mark.parametrize("failing_step", [None, 1, 7])
def test_nothing_stays_patched_after_an_end_or_an_exception(device, failing_step):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            if self.global_step == failing_step:
                raise ZeroDivisionError("on purpose")
            return super().training_step(batch, batch_idx)

    module, autocast = Module(), dict(vars(torch.autocast))
    with nullcontext() if failing_step is None else pytest.raises(ZeroDivisionError):
        fit(module, device, callbacks=[GraphCallback("run")])
    state = state_of("run")
    assert overridden_methods(module.trainer) == overridden_methods(fit(Regressor(), device).trainer)
    assert dict(vars(torch.autocast)) == autocast
    assert (state.totals.step, state.status.status) == (
        failing_step or 20,
        "failed" if failing_step else "finished",
    )
    assert ("test_callback.py" in state.status.cause) == bool(failing_step)


def test_one_callback_serves_several_fits_and_can_be_pickled():
    callback = GraphCallback("run")
    for name in ("run", "run-2"):
        compare(Regressor, "cpu", callback=callback, max_epochs=1)
        assert callback.run_name == name
    assert pickle.loads(pickle.dumps(GraphCallback("other"))).run_name is None


def test_stock_callbacks_and_the_progress_bar_work_beside_it(device, tmp_path):
    class Module(Regressor):
        def on_train_epoch_end(self):
            copy.deepcopy(self)

    def more():
        stock = pl.callbacks
        return {
            "callbacks": [
                stock.LearningRateMonitor(),
                stock.GradientAccumulationScheduler({2: 2}),
                stock.EMAWeightAveraging(decay=0.5),
                stock.ModelCheckpoint(tmp_path / str(len(list(tmp_path.iterdir()))), monitor="val_loss"),
                stock.TQDMProgressBar(),
            ]
        }

    options = {"enable_checkpointing": True, "enable_progress_bar": True, "max_epochs": 4}
    assert compare(Module, device, more=more, validation=loader(2), **options).totals.graph_steps >= 20


def test_a_step_that_skips_some_batches_by_returning_none(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return None if len(batch[0]) == 3 else self.loss(batch)

    with pytest.warns(match="returned `None`"):
        assert compare(Module, device, loader(5, short=True), max_epochs=4).totals.graph_steps >= 12


def test_a_compiled_module_is_replayed(device):
    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    assert compare(lambda: torch.compile(Module(), backend="eager"), device).totals.graph_steps >= 14


def test_batch_transfer_hooks_still_run(device):
    class Module(Regressor):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [each * (1 + self.global_step / 10) for each in batch]

    assert compare(Module, device).totals.graph_steps == 17


def test_what_cannot_work_is_refused_before_training(cgtop_home):
    class Module(Regressor):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    with (
        pytest.raises(TrainingError, match="takes `dataloader_iter`"),
        warnings.catch_warnings(action="ignore"),
    ):
        fit(Module(), "cpu", callbacks=[GraphCallback()])
    with pytest.raises(TrainingError, match="one GraphCallback"):
        fit(Regressor(), "cpu", callbacks=[GraphCallback(), GraphCallback()])
    with pytest.raises(ValueError, match="`warmup` is a whole number"):
        GraphCallback(warmup=-1)
    assert not cgtop_home.exists()
