"""When to forget a script's models, which cgtop holds, and whose memory the script may want back."""

import sys
import time
from collections.abc import Sequence
from weakref import ref

from torch import nn

FREE_TURNS = 8
REST_SECONDS = 30.0  # between two later ones: each costs a collection and a new recording


class LettingGo:
    def __init__(self) -> None:
        self._references = 0  # to the models, at the end of the last step
        self._usual_drop = 0  # as when an epoch's function returns
        self._drop = self._turns = 0
        self._last = 0.0
        self._doubted: list[ref[nn.Module]] = []

    def step_ended(self, models: Sequence[nn.Module]) -> None:
        self._references = _references(models)

    def seems_dropped(self, models: Sequence[nn.Module]) -> bool:
        """Whether the script has given up a name for one of them since its last step."""
        self._drop = self._references - _references(models)
        self._doubted = list(map(ref, models))
        return self._drop > self._usual_drop and self.takes_turn()

    def collected(self) -> None:
        """After they were let go for that."""
        if all(each() is not None for each in self._doubted):
            self._usual_drop = self._drop

    def takes_turn(self) -> bool:
        if self._turns >= FREE_TURNS and time.monotonic() < self._last + REST_SECONDS:
            return False
        self._turns, self._last = self._turns + 1, time.monotonic()
        return True


def _references(models: Sequence[nn.Module]) -> int:
    return sum(map(sys.getrefcount, models))
