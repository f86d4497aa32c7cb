"""The callbacks that cgtop gives to a script's Trainer."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch

from ..config.parameters import parameters_of
from ..stepping.failure import TrainingError
from ._evaluation import Evaluation
from ._lightning import Internals, package_of
from .callback import Fit, GraphCallback, Uncopied, steps_done, total_steps, validation_metrics

__all__ = ["GraphCallback", "Onlooker", "UnaskedCallback", "serves"]


def serves(trainer: Any, model: Any, all_ranks: bool) -> bool:
    """Whether `GraphCallback` would replay this fit. With several ranks, each must have it."""
    package, strategy = package_of(trainer), trainer.strategy
    if not isinstance(model, package.LightningModule) or strategy.root_device.type not in ("cuda", "cpu"):
        return False
    # These run the loop again with other callbacks, and then put the old state back.
    tuners = package.callbacks.LearningRateFinder | package.callbacks.BatchSizeFinder
    if any(isinstance(each, tuners) for each in trainer.callbacks):
        return False
    alone = isinstance(strategy, package.strategies.SingleDeviceStrategy)
    together = all_ranks and type(strategy) is package.strategies.DDPStrategy
    return (alone or together) and "dataloader_iter" not in parameters_of(model.training_step)


class UnaskedCallback(Uncopied, GraphCallback):
    """Saving stays the script's, and `stop` raises as Ctrl-C would."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self._raise_stop = stop

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        try:
            Internals(trainer)
        except TrainingError:  # a Lightning that cgtop does not know: the fit is followed instead
            return
        super().on_train_start(trainer, pl_module)
        assert self._fit is not None
        self._fit.run.checkpoint = None

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._fit is not None and self._fit.run.stopping:
            self._raise_stop()

    def _stop(self, trainer: Any, fit: Fit) -> None:
        """At the start of the next batch, once the other callbacks have seen the end of this one."""


class Onlooker(Uncopied, lightning.pytorch.Callback):
    """Tells of a fit's length and its validations, and changes nothing."""

    def __init__(
        self, began: Callable[[int | None], None], validated: Callable[[Callable[[], dict[str, float]]], None]
    ) -> None:
        self._began, self._validated = began, validated

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        total = total_steps(trainer)
        self._began(None if total is None else total - steps_done(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._validated(lambda: validation_metrics(trainer, Evaluation(trainer), ""))
