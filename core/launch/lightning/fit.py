"""A config whose model is a LightningModule, run through a real Trainer."""

import logging
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from ...checkpoints import settings, soundness
from ...checkpoints.files import CheckpointError, read
from ...checkpoints.saving import Keeper, nothing_left
from ...config.errors import ConfigError
from ...config.schema import Config
from ...control.run_control import RunControl
from ...data import randomness
from ...lightning._evaluation import Evaluation
from ...lightning._lightning import package_of
from ...lightning.callback import Fit, GraphCallback, Uncopied
from ...lightning.checkpoints import Saved, save_with
from ...protocol import events as ev
from ...protocol.state import Totals
from ...stepping.peers import Peers
from ...stepping.route import Why
from ..assembly import among_ranks, compiles, parallelism, seed_rank
from .data import Epochs, loader_for
from .trainer import prepare, refuse_keys, trainer_for

MOST_DIAGNOSED = 300  # steps: enough for a loss scale to fall from its ceiling to its floor


class _KeptFit(Fit):
    def __init__(self, trainer: Any, run: RunControl, config: Config, keeper: Keeper) -> None:
        super().__init__(trainer, run, config.graph)
        self._keeper = keeper
        if keeper.best is not None:
            self.watched = keeper.best.criterion.metric
            if not trainer.enable_validation:
                raise ConfigError(
                    config.place("checkpoint.best"),
                    "`checkpoint.best` follows a validation metric. Give the module a validation_step, and "
                    "add `validate:` or a val_dataloader.",
                )

    def report_validation(self) -> dict[str, float]:
        metrics, keeper, guest = super().report_validation(), self._keeper, self.batch_step.guest
        if keeper.best is not None and guest is not None:
            beaten = keeper.folder is not None and keeper.best.beaten(self.run.rows.steps, metrics)
            if guest.peers.gather(beaten)[0]:
                with self.run.phase("checkpointing"):
                    content = self.internals.checkpoint() | {"epochs_done": None}
                    save_with(keeper, content, guest, self._trainer.lightning_module, metrics)
        return metrics

    def save(self, epochs_done: int | None = None) -> None:
        if (guest := self.batch_step.guest) is not None:
            self.saved_at = self.run.rows.steps
            own = {"epochs_done": epochs_done, "validation_owed": self.validations.owed}
            save_with(self._keeper, self.internals.checkpoint() | own, guest, self._trainer.lightning_module)

    def require_checkpoint(self) -> None:
        """All ranks fail if the first could not save the last step."""
        if (guest := self.batch_step.guest) is not None and (steps := self.run.rows.steps):
            own = "" if self._keeper.folder is None else self._keeper.unsaved(steps)
            if problem := guest.peers.gather(own)[0]:
                raise CheckpointError(problem)


class _Configured(Uncopied, GraphCallback):
    """Reports to a run that exists already, and keeps its checkpoints."""

    _fit: _KeptFit | None

    def __init__(self, config: Config, control: RunControl) -> None:
        super().__init__(mode=config.mode)
        self._config, self._settings, self._control = config, config.graph, control
        self._owed = False  # a checkpoint
        assert control.sink is not None
        self.keeper = Keeper(
            control.sink, config.checkpoint.keep, Peers(), settings.of_config(config), config.checkpoint.best
        )
        self.saved: Saved | None = None
        # The real limit, if the Trainer was given another so that it starts.
        self.max_steps: int | None = None

    def _open(self, trainer: Any) -> Fit:
        fit = _KeptFit(trainer, self._control, self._config, self.keeper)
        if self.max_steps is not None:
            fit.validations.evaluation.set_max_steps(self.max_steps)
        return fit

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        if (saved := self.saved) is None or self._fit is None:
            if self.keeper.folder is not None:  # `setup` and `configure_model` may have added to the module
                self.keeper.by_design = soundness.census(pl_module, Peers())
            return
        guest, self._fit.saved_at = self._fit.batch_step.current_guest(), saved.totals.step
        for optimizer, factor in zip(guest.optimizers, saved.lr_factors, strict=True):
            optimizer.factor = factor
        if len(saved.generators) == guest.peers.size:
            randomness.set_states(saved.generators[guest.peers.rank], guest.subject.device)
        if saved.epochs_done is not None:
            self._fit.internals.start_epoch_afresh(saved.epochs_done)
        if self.keeper.folder is not None:
            self.keeper.resumed(saved.path, saved.record)
        if saved.validation_owed and trainer.enable_validation:
            self._fit.validations.repeat()
            self._owed = not self._fit.validations.owed
            self._save_if_owed()
        if saved.totals.step >= (self._config.steps or float("inf")):
            trainer.should_stop = True

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit, every = self._fit, self._config.checkpoint.every
        if fit is None or not fit.batch_step.between_steps:
            return
        if every is None:
            fit.run.ask_for_timed_checkpoint()
        validates = fit.internals.validation_due()
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        steps = fit.run.rows.steps
        last = fit.run.stopping or steps == self._config.steps
        self._owed |= last or bool(every and steps % every == 0)
        if not (validates or trainer.is_last_batch):
            self._save_if_owed()
        if fit.run.stopping and not validates:
            trainer.limit_val_batches = 0  # Lightning would validate before it stops
        if last and not pl_module.automatic_optimization:
            trainer.should_stop = True  # under manual optimization, `max_steps` would count each update

    # A resumed Trainer skips the rest of the saved batch's turn, so a checkpoint waits for that to be done.
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        if self._fit is not None:
            self._fit.validations.owed = False
            if not trainer.is_last_batch and self._fit.batch_step.between_steps:
                self._save_if_owed()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._save_if_owed(trainer.current_epoch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if (fit := self._fit) is not None:
            self._owed |= fit.validations.owed or fit.saved_at != fit.run.rows.steps
            self._save_if_owed(None if fit.validations.owed else trainer.current_epoch)
            self._require_checkpoint(fit)
        super().on_train_end(trainer, pl_module)

    def _save_if_owed(self, epochs_done: int | None = None) -> None:
        if self._owed and self._fit is not None:
            self._owed = False
            with self._fit.run.checkpointing():
                self._fit.save(epochs_done)

    def _require_checkpoint(self, fit: _KeptFit) -> None:
        fit.require_checkpoint()


class _Diagnosing(_Configured):
    _verified = False

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (
            self._fit is None
            or (guest := self._fit.batch_step.guest) is None
            or not self._fit.batch_step.between_steps
        ):
            return
        rows = self._fit.run.rows
        if self._verified or guest.step.route.why is Why.FINDING or rows.steps >= MOST_DIAGNOSED:
            trainer.should_stop = True
        elif rows.mode == ev.StepMode.GRAPH:
            guest.verifying = self._verified = True

    def _save_if_owed(self, epochs_done: int | None = None) -> None:
        pass

    def _require_checkpoint(self, fit: _KeptFit) -> None:
        pass


def fit(
    config: Config, module: Any, device: torch.device, control: RunControl, *, resume: bool = False
) -> ev.Status:
    _train(config, module, device, control, _Configured(config, control), resume)
    return "stopped" if control.stopping else "finished"


def diagnose(config: Config, module: Any, device: torch.device, control: RunControl) -> None:
    """Train until the step is replayed and verified, or known not to be one graph."""
    # A probe does not see the Trainer's progress, so the watcher's verdict counts too.
    config = replace(config, graph=replace(config.graph, force=False))
    _train(config, module, device, control, _Diagnosing(config, control), False)


def _train(
    config: Config,
    module: Any,
    device: torch.device,
    control: RunControl,
    callback: _Configured,
    resume: bool,
) -> None:
    refuse_keys(config, module)
    package, parallel = package_of(module), parallelism(config) is not None
    with ExitStack() as stack:
        _quiet(stack)
        peers = stack.enter_context(among_ranks(config, device, control))
        prepare(config, module, compiles(config, device, control))
        trainer = trainer_for(config, module, device, callback, parallel)
        control.publish(ev.Phase("building", "the data"))
        data = {"train_dataloaders": loader_for(config.data, config.seed, package, trainer, peers)}
        if config.validate is not None:
            data["val_dataloaders"] = loader_for(config.validate.data, config.seed, package, None, Peers())
            if any(isinstance(each, package.LightningDataModule) for each in data.values()):
                raise ConfigError(
                    config.place("validate"),
                    "a LightningDataModule brings its own validation: leave `validate` out.",
                )
        for loader in (each for each in data.values() if isinstance(each, Epochs)):
            stack.callback(loader.source.close)
        saved = callback.saved = _latest(callback.keeper, module, peers) if resume else None
        if resume:
            control.resume_from(Totals() if saved is None else saved.totals)
        seed_rank(config, peers)
        if saved is not None and not _goes_on(config, saved, callback, trainer):
            step = saved.totals.step
            control.show_setup(device, config.precision, [module], step, peers.size)
            if step > (config.steps or step) or saved.epoch > (config.epochs or saved.epoch):
                control.publish(nothing_left(step))
            return
        trainer.fit(module, **data, ckpt_path=saved and saved.path, weights_only=True)


def _goes_on(config: Config, saved: Saved, callback: _Configured, trainer: Any) -> bool:
    """Whether a step is left, or the validation that the last one was owed."""
    if config.epochs and saved.epoch >= config.epochs:
        return False
    if saved.validation_owed and saved.totals.step == config.steps:
        callback.max_steps = trainer.max_steps
        Evaluation(trainer).set_max_steps(-1)
        return True
    return not config.steps or saved.totals.step < config.steps


def _latest(keeper: Keeper, module: Any, peers: Peers) -> Saved | None:
    keeper.by_design = soundness.census(module, Peers())
    latest, problem = None, ""
    try:
        latest = keeper.latest() if peers.rank == 0 else None
    except CheckpointError as error:
        problem = str(error)
    path, problem = peers.gather((latest and latest[0], problem))[0]
    if problem:
        raise CheckpointError(problem)
    return None if path is None else Saved(path, latest[1] if latest else read(path, checked=False))


def _quiet(stack: ExitStack) -> None:
    """Lightning's banners and tips are about a Trainer that the user did not write."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logger = logging.getLogger(name)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "GPU available but not used|.*LeafSpec")
