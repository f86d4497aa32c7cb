"""Timing runs for as long as it takes, past the end of a config's schedule."""

from dataclasses import replace
from typing import Any

from ..config.objects import resolve
from ..config.parameters import parameters_of
from ..config.schema import Config, Spec


class Endless:
    """Holds the last learning rate once a scheduler such as OneCycleLR has run out."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self.optimizer, self._scheduler = optimizer, scheduler
        self._over = False

    def step(self) -> None:
        if not self._over:
            try:
                self._scheduler.step()
            except ValueError:
                self._over = True


def without_end(config: Config) -> Config:
    scheduler = config.scheduler
    if scheduler is not None and "optimizer" in parameters_of(resolve(scheduler.source)):
        source = Spec(f"{__name__}.Endless", {"scheduler": scheduler.source}, place=scheduler.source.place)
        scheduler = replace(scheduler, source=source)
    return replace(config, steps=None, epochs=None, scheduler=scheduler)
