"""Commands during a Trainer's validation."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..control.run_control import RunControl
from ..data import randomness
from ..protocol.commands import Command
from ..protocol.events import Phase
from ..stepping.overrides import overriding
from ._evaluation import Evaluation
from .batch_step import BatchStep


class _Interrupted(Exception):
    pass


class Validations:
    """Hooks may swap the weights for a validation. So a checkpoint leaves it, and it then starts again."""

    def __init__(
        self, trainer: Any, run: RunControl, batch_step: BatchStep, save: Callable[[], None], undo: ExitStack
    ) -> None:
        self._trainer, self._run, self._batch_step, self._save = trainer, run, batch_step, save
        self.evaluation = Evaluation(trainer)
        self.evaluation.wrap(undo, self._validate, self._train_epoch)
        self.owed = False  # one has begun and not ended
        self._listening = self._wants_checkpoint = False

    def attend(self, *, ended: bool = False) -> None:
        """After each batch, and after the last. A rank whose data has ended keeps meeting the others."""
        run, batch_step = self._run, self._batch_step
        while self._listening and batch_step.guest is not None:
            peers = batch_step.guest.peers
            busy, asked = run.meet_in_validation(peers, not ended)
            if not busy:
                return
            if asked:
                run.summoned = True
                with overriding(vars(run), checkpoint=self._ask_for_checkpoint):
                    run.attend(peers)
            if run.stopping or (self._wants_checkpoint and batch_step.between_steps):
                raise _Interrupted
            if not ended:
                return

    def repeat(self) -> None:
        """At the start of a fit, whose checkpoint is from a validation that did not end."""
        try:
            self.evaluation.run_before_training()
        except _Interrupted:
            self._trainer.should_stop = True

    def _ask_for_checkpoint(self) -> None:
        self._wants_checkpoint = True

    def _validate(self, validate: Callable[[], Any]) -> Any:
        run, batch_step, device = self._run, self._batch_step, self._trainer.strategy.root_device
        generators, self.owed = randomness.get_states(device), True
        while True:
            try:
                with overriding(vars(self), _listening=True):
                    result = validate()
            except _Interrupted:
                with torch.no_grad():
                    self.evaluation.abandon()
            else:
                self.owed = False
                if self._wants_checkpoint and self._trainer.is_global_zero:  # gradients are half accumulated
                    run.commands.append(Command("checkpoint"))
                self._wants_checkpoint = False
                return result
            randomness.set_states(generators, device)
            run.publish(Phase("training"))
            if not batch_step.between_steps:  # the stop waits for the step's other batches
                self.owed = False
                return []
            if self._wants_checkpoint and (guest := batch_step.guest) is not None:
                self._wants_checkpoint = False
                run.checkpoint_on_request(self._save, guest.peers)
            if run.stopping:
                self._trainer.training = self._trainer.should_stop = True
                raise _Interrupted

    def _train_epoch(self, train: Callable[[], None]) -> None:
        try:
            train()
        except _Interrupted:
            raise StopIteration from None  # the epoch's end would look for the validation's metrics
