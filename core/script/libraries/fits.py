"""A Lightning Trainer in a script: it gets cgtop's callback for each fit, as if the script had passed it."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ...stepping.following import unfollowed
from ...system.imports import AfterImports
from ..boundaries import Boundaries
from ..guests import Guests
from ..standins import StandIns
from ._lightning import trainer_of, trains_in_children
from .loggers import Loggers

Original = Callable[..., Any]


class Fits:
    """Where the callback cannot serve, a fit is followed like any other loop."""

    def __init__(
        self, boundaries: Boundaries, guests: Guests, loggers: Loggers, stand_ins: StandIns, all_ranks: bool
    ) -> None:
        self._at, self._guests, self._loggers, self._stand_ins = boundaries, guests, loggers, stand_ins
        self._all_ranks = all_ranks

    def install(self, imports: AfterImports) -> None:
        for name in ("lightning.pytorch", "pytorch_lightning"):
            imports.when(name, self._tap)

    def _tap(self, package: ModuleType) -> None:
        self._stand_ins.put(package.Trainer, "fit", partial(self._fit, package))
        self._loggers.tap(package.LightningModule, "log", self._logged, in_guests=False)
        self._stand_ins.put(package.core.optimizer.LightningOptimizer, "step", self._update)
        self._stand_ins.put(package.strategies.Strategy, "post_training_step", self._after_training_step)

    def _update(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._guests.updating():
            return original(*args, **kwargs)

    def _after_training_step(self, original: Original, strategy: Any) -> None:
        original(strategy)
        self._guests.training_step_done()

    def _logged(
        self, module: Any, name: Any = "", value: Any = None, *_: Any, **__: Any
    ) -> Mapping[Any, Any]:
        trainer = trainer_of(module)
        if trainer is not None and trainer.training:
            return {name: value}
        self._loggers.reported.add(str(name))
        return {}

    def _fit(self, package: ModuleType, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        added: list[Any] = []
        if self._at.claim() and not self._guests.has_the_steps:
            with self._at.safely:
                added = self._callbacks(package, trainer, args[0] if args else kwargs.get("model"))
        trainer.callbacks += added
        try:
            result = original(trainer, *args, **kwargs)
        finally:
            trainer.callbacks[:] = [
                each for each in trainer.callbacks if all(each is not one for one in added)
            ]
        if added and self._at.control.stopping:  # during a validation
            self._at.stopper.stop()
        return result

    def _callbacks(self, package: ModuleType, trainer: Any, model: Any) -> list[Any]:
        if trains_in_children(trainer):
            return []  # other processes train, and the Trainer is sent to them
        unasked = import_module("...lightning.unasked", __package__)
        if any(isinstance(each, unasked.GraphCallback) for each in trainer.callbacks):
            return []
        if self._at.control.wants_graph and unasked.serves(trainer, model, self._all_ranks):
            return [unasked.UnaskedCallback(self._at.stopper.stop)]
        return [unasked.Onlooker(self._began, self._validated)]

    def _began(self, steps_left: int | None) -> None:
        with self._at.safely:
            self._at.total_is_known = steps_left is not None
            self._at.set_total(None if steps_left is None else self._at.steps.count + steps_left)

    def _validated(self, metrics: Callable[[], dict[str, float]]) -> None:
        with unfollowed(ops=0), self._at.safely:
            self._at.steps.log_validation(metrics())
