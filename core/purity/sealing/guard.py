"""The check before each launch."""

from collections import defaultdict
from collections.abc import Callable
from operator import call

import torch
from torch import Tensor, nn

from . import _torch
from .facts import Change, Fact
from .quick import QuickCheck, RestlessCheck, first_change
from .reach import Reach

_RESTLESS_WITHIN = 200  # checks


class Settings:
    """Torch's ambient settings."""

    def __init__(self, readers: dict[str, Callable[[], object]]) -> None:
        self._names, self._readers = list(readers), list(readers.values())
        self._values = list(map(call, self._readers))

    def changed(self) -> str:
        now = list(map(call, self._readers))
        if now == self._values:
            return ""
        name, old, new = next(
            row for row in zip(self._names, self._values, now, strict=True) if row[1] != row[2]
        )
        return f"torch's {name} changed from {old} to {new}"


class Guard:
    """All that a pure call could read, and the torch objects among it."""

    def __init__(self, reach: Reach, settings: Settings) -> None:
        self.tensors: list[Tensor] = reach.tensors
        self.modules: list[nn.Module] = reach.modules
        self.optimizers: list[torch.optim.Optimizer] = reach.optimizers
        self.scalers: list[torch.amp.GradScaler] = reach.scalers
        self.generators: list[torch.Generator] = reach.generators
        self.reached = set(reach.seen)  # ids
        self.may_restore = False  # the call itself assigns to what `changed` last found, as `train()` does
        self._settings, self._assigned = settings, reach.assigned
        self._steady = reach.facts
        self._restless: list[Fact] = []
        self._restless_check = RestlessCheck([])
        self._checks = 0
        self._moves: dict[Fact, list[int]] = defaultdict(list)  # at which checks each was found disturbed
        with _torch.without_function_modes():
            self._quick = QuickCheck(self._steady)
            # Another thread may have changed something since the facts were noted.
            self._confirmed = first_change(self._steady) is None

    def changed(self) -> str:
        """What differs from the watched call, or "" if nothing does."""
        try:
            change = self._changed()
        except Exception as error:  # what can no longer be read is not what it was
            change = f"something that the step reads could not be checked ({error!r})"
        if not change:
            return ""
        self.may_restore = isinstance(change, Change) and change.path.name in self._assigned
        return str(change)

    def _changed(self) -> Change | str | None:
        if setting := self._settings.changed():
            return setting
        self._checks += 1
        with _torch.without_function_modes():
            if not (self._confirmed and self._quick.passes()) and (change := self._look_closely()):
                return change
            return self._restless_check.change() if self._restless else None

    def _look_closely(self) -> Change | None:
        """Facts can hold though disturbed, as when an unread attribute changes. If often, they go singly."""
        if change := first_change(self._steady):
            return change
        for fact in self._quick.disturbed():
            moves = self._moves[fact] = [*self._moves[fact][-2:], self._checks]
            if len(moves) == 3 and moves[-1] - moves[0] <= _RESTLESS_WITHIN:
                self._restless.append(fact)
        restless, self._restless_check = set(self._restless), RestlessCheck(self._restless)
        self._steady = [fact for fact in self._steady if fact not in restless]
        self._quick = QuickCheck(self._steady)
        change = first_change(self._steady)
        self._confirmed = change is None
        return change
