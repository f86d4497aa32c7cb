"""A config whose model is a LightningModule, run through a real Trainer."""

import logging
import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..config.errors import ConfigError
from ..config.schema import Config
from ..protocol import events as ev
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.state import Totals
from ..stepping.peers import Peers
from ..stepping.watched import WatchedRun
from ..training import randomness
from ..training.checkpoint_files import listed_checkpoints
from ..training.ranks import joined
from ..training.saving import CHECKPOINT_SECONDS
from ._lightning import package_of
from .callback import Fit, GraphCallback
from .checkpoints import Saved
from .data import Epochs, loader_for
from .trainer import prepare, refuse_keys, trainer_for

MOST_DIAGNOSED = 300  # steps: enough for a loss scale to fall from its ceiling to its floor


class _Configured(GraphCallback):
    """Reports to a run that exists already, and keeps its checkpoints."""

    def __init__(self, config: Config, sink: Sink, take_commands: Callable[[], list[Command]]) -> None:
        super().__init__(mode=config.mode)
        self._config, self._settings, self._take_commands = config, config.graph, take_commands
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self._owed = False  # a checkpoint
        self.sink = sink
        self.saved: Saved | None = None
        self.status: ev.Status = "finished"

    def _open(self, trainer: Any) -> Fit:
        run = WatchedRun(self.sink, self._take_commands, wants_graph=self._wants_graph, tells_stderr=False)
        if self.saved is not None:
            run.rows.restart(self.saved.totals)
        return Fit(trainer, run, self.sink, self._settings, self._config.checkpoint.keep)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        if (saved := self.saved) is None or self._fit is None:
            return
        guest, self._fit.saved_at = self._fit.seam.current_guest(), saved.totals.step
        for optimizer, factor in zip(guest.optimizers, saved.lr_factors, strict=True):
            optimizer.factor = factor
        if len(saved.generators) == guest.peers.size:
            randomness.set_states(saved.generators[guest.peers.rank], guest.subject.device)
        if saved.epochs_done is not None:
            self._fit.internals.start_epoch_afresh(saved.epochs_done)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit, every = self._fit, self._config.checkpoint.every
        if fit is None or not fit.seam.between_steps:
            return
        if every is None and trainer.is_global_zero and time.monotonic() > self._due:
            self._due = time.monotonic() + CHECKPOINT_SECONDS
            fit.run.commands.append(Command("checkpoint"))
        more_follows = trainer.is_last_batch or fit.internals.validation_due()
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        steps = fit.run.rows.steps
        last = fit.run.stopping or steps == self._config.steps
        self._owed |= last or bool(every and steps % every == 0)
        if not more_follows:
            self._save_if_owed()
            if fit.run.stopping:
                trainer.limit_val_batches = 0  # Lightning would validate before it stops
        if last and not pl_module.automatic_optimization:
            trainer.should_stop = True  # under manual optimization, `max_steps` would count each update

    # A resumed Trainer skips the rest of the saved batch's turn, so a checkpoint waits for that to be done.
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        if not trainer.is_last_batch and self._fit is not None and self._fit.seam.between_steps:
            self._save_if_owed()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._save_if_owed(trainer.current_epoch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._owed |= self._fit is not None and self._fit.saved_at != self._fit.run.rows.steps
        self._save_if_owed(trainer.current_epoch)
        super().on_train_end(trainer, pl_module)

    def _save_if_owed(self, epochs_done: int | None = None) -> None:
        if self._owed and self._fit is not None:
            self._owed = False
            with self._fit.run.phase("checkpointing"):
                self._fit.save(epochs_done)

    def _ended(self, fit: Fit, status: ev.StatusChanged) -> None:
        self.status = status.status


class _Diagnosing(_Configured):
    _verified = False

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is None or (guest := self._fit.seam.guest) is None or not self._fit.seam.between_steps:
            return
        rows = self._fit.run.rows
        if self._verified or guest.fallback or rows.steps >= MOST_DIAGNOSED:
            trainer.should_stop = True
        elif rows.mode == ev.StepMode.GRAPH:
            guest.verifying = self._verified = True

    def _save_if_owed(self, epochs_done: int | None = None) -> None:
        pass


def fit(
    config: Config,
    module: Any,
    device: torch.device,
    sink: Sink,
    take_commands: Callable[[], list[Command]],
    *,
    resume: bool = False,
) -> ev.Status:
    callback = _Configured(config, sink, take_commands)
    _train(config, module, device, callback, resume)
    return callback.status


def diagnose(config: Config, module: Any, device: torch.device, sink: Sink) -> None:
    """Train until the step is replayed and verified, or known to fall back."""
    _train(config, module, device, _Diagnosing(config, sink, list), False)


def _train(config: Config, module: Any, device: torch.device, callback: _Configured, resume: bool) -> None:
    refuse_keys(config, module)
    package, sink, peers = package_of(module), callback.sink, Peers()
    parallel = config.parallel is not None or int(os.environ.get("WORLD_SIZE", 1)) > 1
    with ExitStack() as stack:
        _quiet(stack)
        if parallel:
            sink.publish(ev.Phase("building", "joining the other ranks"))
            tell = sink.publish
            peers, sink = stack.enter_context(
                joined(device, sink, lambda why: tell(ev.Message(why, "error")))
            )
            callback.sink = sink
        prepare(config, module, device)
        if config.compile and device.type == "cpu":
            sink.publish(ev.Message("The CPU tape ignores `compile`."))
        trainer = trainer_for(config, module, device, callback, parallel)
        sink.publish(ev.Phase("building", "the data"))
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
        saved = callback.saved = _latest(sink, peers) if resume else None
        if peers.rank:  # dropout and augmentation differ by rank
            randomness.seed_all(randomness.derived_seed(config.seed, peers.rank))
        if saved is None or saved.totals.step < (config.steps or float("inf")):
            trainer.fit(module, **data, ckpt_path=saved and saved.path, weights_only=True)


def _latest(sink: Sink, peers: Peers) -> Saved | None:
    listed = peers.gather(listed_checkpoints(sink.folder) if sink.folder else [])[0]
    saved = Saved(listed[-1][1]) if listed else None
    totals = Totals() if saved is None else saved.totals
    sink.publish(ev.Rewound(totals.step, totals.skipped, totals.graph_steps))
    return saved


def _quiet(stack: ExitStack) -> None:
    """Lightning's banners and tips are about a Trainer that the user did not write."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logger = logging.getLogger(name)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "GPU available but not used|.*LeafSpec")
