"""The callback: it opens a run, puts the graphed step in place for one fit, and takes it away again."""

from contextlib import ExitStack
from typing import Any, Literal

import lightning.pytorch

from ..config.parameters import parameters_of
from ..config.schema import Branches, Checkpoint, Graph
from ..control.enclosing import Enclosing, EnclosingScript
from ..control.guest import checked_settings
from ..control.hosting import Hosting
from ..control.run_control import RunControl
from ..protocol import events as ev
from ..protocol.state import Totals
from ..stepping.failure import TrainingError
from . import checkpoints
from ._evaluation import Evaluation
from ._lightning import Internals
from ._loop import BarValues
from .batch_step import BatchStep, counts_updates
from .hyperparameters import config_of
from .shortcuts import take_shortcuts
from .validation import Validations

_PRECISIONS = {"32-true": "fp32", "16-mixed": "fp16", "bf16-mixed": "bf16"}


class Fit:
    """All that the callback holds between the start of training and its end."""

    def __init__(self, trainer: Any, run: RunControl, settings: Graph) -> None:
        self.run, self._trainer = run, trainer
        self.undo = ExitStack()
        self.internals = internals = Internals(trainer)
        self.batch_step = BatchStep(trainer, internals, settings, run)
        self.saved_at = -1
        self.steps_before = 0  # of a script's run, outside this fit
        self.watched = ""  # a validation metric that must keep its name
        self.validations = Validations(trainer, run, self.batch_step, self.save, self.undo)
        self.bar_values = BarValues(trainer, self.undo)
        self.hosting: Hosting | None = None  # of a run that the callback opened

    def start(self) -> None:
        trainer, run = self._trainer, self.run
        self.batch_step.install(self.undo)
        take_shortcuts(trainer, self.undo)
        run.checkpoint = self.save
        precision = _PRECISIONS.get(trainer.precision, trainer.precision)
        device, module = trainer.strategy.root_device, trainer.lightning_module
        total = total_steps(trainer)
        run.show_setup(device, precision, [module], total and self.steps_before + total, trainer.world_size)
        run.start()

    def save(self, epochs_done: int | None = None) -> None:
        """`epochs_done` is given between two epochs."""
        if self.batch_step.guest is not None:
            self.saved_at = self.run.rows.steps
            content = self.internals.checkpoint() | {"epochs_done": epochs_done}
            checkpoints.save(content, self.batch_step.guest, self.run.sink, Checkpoint.keep)

    def report_validation(self) -> dict[str, float]:
        metrics = validation_metrics(self._trainer, self.validations.evaluation, self.watched)
        if metrics:
            self.run.publish(ev.Validated(self.run.rows.steps, metrics))
        return metrics


def validation_metrics(trainer: Any, evaluation: Evaluation, watched: str) -> dict[str, float]:
    """The loss is also, or only, called `loss`, to be drawn over the training loss."""
    metrics = {name: float(value) for name, value in evaluation.metrics().items() if value.numel() == 1}
    names = sorted((name for name in metrics if "loss" in name), key=len)
    if names and "loss" not in metrics:
        keeps_name = names[0] == watched or len(trainer.num_val_batches) > 1
        metrics = {"loss": metrics[names[0]] if keeps_name else metrics.pop(names[0]), **metrics}
    return metrics


def total_steps(trainer: Any) -> int | None:
    if counts_updates(trainer.lightning_module):  # only the module knows how many a batch holds
        ends_by_updates = trainer.max_steps > 0 and trainer.max_epochs in (None, -1)
        return trainer.max_steps if ends_by_updates and len(trainer.optimizers) == 1 else None
    if trainer.num_training_batches == float("inf") or trainer.max_epochs in (None, -1):
        total = trainer.max_steps if trainer.max_steps > 0 else None
    else:
        total = int(trainer.estimated_stepping_batches)
    if total == trainer.max_steps and not trainer.lightning_module.automatic_optimization:
        return -(-trainer.max_steps // max(1, len(trainer.optimizers)))  # each one's update counts towards it
    return total


def steps_done(trainer: Any) -> int:
    """Under manual optimization `global_step` counts each optimizer's update."""
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    if counts_updates(trainer.lightning_module):
        return int(trainer.global_step) if len(trainer.optimizers) == 1 else 0
    return int(trainer.fit_loop.total_batch_idx) + 1


class Uncopied:
    """For a callback that the user did not ask for. A copy of it does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return lightning.pytorch.Callback, ()


class GraphCallback(lightning.pytorch.Callback):
    """Replays each training batch as one graph, and publishes the fit as a run to attach to.

    `warmup` batches run eagerly first. With `mode="eager"` nothing is captured until a viewer asks.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        warmup: int = Graph.warmup,
        mode: Literal["graph", "eager"] = "graph",
        max_graphs: int = Graph.max_graphs,
        force: bool = False,
        timeout: float | None = Graph.timeout,
        branches: Branches = Graph.branches,
    ) -> None:
        if mode not in ("graph", "eager"):
            raise ValueError(f"`mode` is graph or eager, not {mode!r}")
        self._name, self._wants_graph = name, mode == "graph"
        self._settings = checked_settings(warmup, max_graphs, force, timeout, branches)
        self._fit: Fit | None = None
        self.run_name: str | None = None  # of the latest fit, on the first rank

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in the running fit."""
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if "dataloader_iter" in parameters_of(pl_module.training_step):
            raise TrainingError(
                f"{type(pl_module).__name__}.training_step takes `dataloader_iter`, and a graph cannot fetch "
                "its own data. Take `batch` instead."
            )
        if (device := trainer.strategy.root_device).type not in ("cuda", "cpu"):
            raise TrainingError(f"GraphCallback works on CUDA and on the CPU, not on {device.type}.")
        if sum(isinstance(each, GraphCallback) for each in trainer.callbacks) > 1:
            raise TrainingError("A Trainer takes one GraphCallback, and this one has several.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit = self._open(trainer)
        self._fit.start()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit = self._fit
        if fit is not None and fit.batch_step.between_steps and fit.batch_step.guest is not None:
            if Enclosing.script is not None and fit.run.position:
                Enclosing.script.stepped()
            fit.run.attend(fit.batch_step.guest.peers)
            if fit.run.stopping:
                self._stop(trainer, fit)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.run.rows.finish()
            self._fit.run.publish(ev.Phase("validating"))

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._fit is not None:
            self._fit.validations.attend()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.validations.attend(ended=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.report_validation()
            self._fit.run.publish(ev.Phase("training"))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _stop(self, trainer: Any, fit: Fit) -> None:
        trainer.should_stop = True

    def _join(self, trainer: Any, script: EnclosingScript) -> Fit:
        run = script.control
        fit = Fit(trainer, run, self._settings)
        fit.undo.enter_context(script.fitting(manual=not trainer.lightning_module.automatic_optimization))
        fit.undo.callback(setattr, run, "checkpoint", run.checkpoint)
        fit.undo.callback(fit.batch_step.dismiss)
        fit.run.notice_unusable_gpu(trainer.strategy.root_device)
        if (done := steps_done(trainer)) and not run.position:
            run.resume_from(Totals(done))
        fit.steps_before = run.position - done
        run.wants_graph &= self._wants_graph
        self.run_name = run.sink.folder.name if run.sink and run.sink.folder else None
        return fit

    def _open(self, trainer: Any) -> Fit:
        Internals(trainer)  # a Lightning that will not do leaves no run behind
        if Enclosing.script is not None:
            return self._join(trainer, Enclosing.script)
        hosting = Hosting(
            self._name, lambda: self._close(None), wants_graph=self._wants_graph, config=config_of(trainer)
        )
        try:
            fit = Fit(trainer, hosting.control, self._settings)
        except BaseException:
            hosting.close()
            raise
        fit.hosting = hosting
        fit.undo.callback(hosting.close)
        fit.run.notice_unusable_gpu(trainer.strategy.root_device)
        if done := steps_done(trainer):
            fit.run.resume_from(Totals(done))
        if hosting.host is not None:
            self.run_name = hosting.host.name
        return fit

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is None:
            return
        with fit.undo:
            if fit.hosting is None:
                fit.run.finish(error)  # whoever opened the run gives it its status
            else:
                fit.hosting.report_end(error)
            if not isinstance(error, RuntimeError | KeyboardInterrupt):  # the GPU may have failed, or hang
                fit.bar_values.read()
