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
from ._lightning import package_of
from .callback import Fit, GraphCallback
from .checkpoints import Saved
from .data import Epochs, loader_for
from .trainer import prepare, refuse_keys, trainer_for

CHECKPOINT_SECONDS = 600
MOST_DIAGNOSED = 300  # steps: enough for a loss scale to fall from its ceiling to its floor


class _Configured(GraphCallback):
    """Reports to a run that exists already, and keeps its checkpoints."""

    def __init__(self, config: Config, sink: Sink, take_commands: Callable[[], list[Command]]) -> None:
        super().__init__(mode=config.mode)
        self._config, self._settings, self._take_commands = config, config.graph, take_commands
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self.sink = sink
        self.saved: Saved | None = None
        self.status: ev.Status = "finished"

    def _open(self, trainer: Any) -> Fit:
        run = WatchedRun(self.sink, self._take_commands, wants_graph=self._wants_graph, tells_stderr=False)
        if self.saved is not None:
            run.rows.restart(self.saved.totals)
        return Fit(trainer, run, self.sink, self._settings, self._config.checkpoint.keep)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.saved is not None and self._fit is not None:
            saved, self.saved, guest = self.saved, None, self._fit.seam.current_guest()
            for optimizer, factor in zip(guest.optimizers, saved.lr_factors, strict=True):
                optimizer.factor = factor
            if len(saved.generators) == guest.peers.size:
                randomness.set_states(saved.generators[guest.peers.rank], guest.subject.device)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit, every = self._fit, self._config.checkpoint.every
        if fit is None or not fit.seam.between_steps:
            return
        if every is None and trainer.is_global_zero and time.monotonic() > self._due:
            self._due = time.monotonic() + CHECKPOINT_SECONDS
            fit.run.commands.append(Command("checkpoint"))
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        steps, last_epoch = fit.run.rows.steps, trainer.current_epoch + 1 == trainer.max_epochs
        # Saved later, the rest of this epoch would count as done.
        last = fit.run.stopping or steps == self._config.steps or (last_epoch and trainer.is_last_batch)
        if last or (every and steps % every == 0):
            self._save(fit)
        if steps == self._config.steps:  # under manual optimization, `max_steps` would count each update
            trainer.should_stop |= not pl_module.automatic_optimization

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._save(self._fit)
        super().on_train_end(trainer, pl_module)

    def _save(self, fit: Fit) -> None:
        if fit.saved_at != fit.run.rows.steps:
            with fit.run.phase("checkpointing"):
                fit.save()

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

    def _save(self, fit: Fit) -> None:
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
        _quiet(package, stack)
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
        if peers.rank and device.type == "cuda":
            torch.cuda.manual_seed(config.seed + peers.rank)  # dropout differs by rank
        if saved is None or saved.totals.step < (config.steps or float("inf")):
            trainer.fit(module, **data, ckpt_path=saved and saved.path, weights_only=True)


def _latest(sink: Sink, peers: Peers) -> Saved | None:
    listed = peers.gather(listed_checkpoints(sink.folder) if sink.folder else [])[0]
    saved = Saved(listed[-1][1]) if listed else None
    totals = Totals() if saved is None else saved.totals
    sink.publish(ev.Rewound(totals.step, totals.skipped, totals.graph_steps))
    return saved


def _quiet(package: Any, stack: ExitStack) -> None:
    """Lightning's banners and tips are about a Trainer that the user did not write."""
    fabric = "lightning.fabric" if package.__name__ == "lightning.pytorch" else "lightning_fabric"
    for name in (package.__name__, fabric):
        logger = logging.getLogger(name)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "GPU available but not used|.*LeafSpec")
