"""The private names that reading, leaving and repeating a validation take. Checked against Lightning 2.6."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from ..stepping.overrides import overriding
from ._lightning import package_of


class Evaluation:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._epoch_loop = trainer, trainer.fit_loop.epoch_loop
        self._loop = self._epoch_loop.val_loop
        self._call = import_module(f"{package_of(trainer).__name__}.trainer.call")

    def wrap(self, stack: ExitStack, validation: Callable[..., Any], epoch: Callable[..., Any]) -> None:
        """Each gets the function that it stands in for. StopIteration from `epoch` ends the fit."""
        fit_loop = self._trainer.fit_loop
        stack.enter_context(overriding(vars(self._loop), run=partial(validation, self._loop.run)))
        stack.enter_context(overriding(vars(fit_loop), advance=partial(epoch, fit_loop.advance)))

    def metrics(self) -> dict[str, Tensor]:
        """Of the validation that is ending, from all its loaders. Lightning gives one loader's at a time."""
        results = self._loop._results
        found: dict[str, Tensor] = {}
        for loader in dict.fromkeys(each.meta.dataloader_idx for each in results.values()):
            with overriding(vars(results), dataloader_idx=loader):
                found |= results.metrics(on_step=False)["callback"]
        return found

    def abandon(self) -> None:
        """Undo a validation's start. No logger, and no callback that monitors a metric, sees its values."""
        trainer, loop = self._trainer, self._loop
        self._call._call_callback_hooks(
            trainer, "on_validation_epoch_end"
        )  # weight averaging swaps back here
        for hook in ("on_validation_epoch_end", "on_validation_end"):
            self._call._call_lightning_module_hook(trainer, hook)
        loop._results.reset()
        loop._logged_outputs = []
        loop.batch_progress.reset()
        loop._on_evaluation_model_train()

    def run_before_training(self) -> None:
        trainer = self._trainer
        trainer.validating = True
        try:
            self._loop.run()
        finally:
            trainer.training = True
            trainer._logger_connector._first_loop_iter = None
        self._loop._has_run = False  # or a resumed Trainer would never leave an epoch that has no batch left
        if trainer.is_last_batch:  # a resumed Trainer leaves this out
            self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def set_max_steps(self, steps: int) -> None:
        self._epoch_loop.max_steps = steps
