"""Notice, before a replay, that something which the graphs froze has changed since."""

from collections.abc import Sequence

from ..doctor.forecast.doctor import Doctor
from ..protocol.codes import finding
from ..protocol.findings import Finding
from .optimizers import GraphedOptimizer
from .peers import Peers

# A change costs a capture. After this many in a row that each bought few replays, stay eager.
PATIENCE = 3
FEW_REPLAYS = 4


class Staleness:
    def __init__(self, doctor: Doctor, optimizers: Sequence[GraphedOptimizer]) -> None:
        self._doctor, self._optimizers = doctor, optimizers
        self._replays = self._strikes = 0
        self._pending: Finding | None = None

    def accept(self) -> None:
        """Take today's values as those that the graphs were captured with."""
        self._pending = None
        self._look_afresh()

    def _look_afresh(self) -> None:
        self._guard = self._doctor.guard()
        self._frozen = [optimizer.frozen() for optimizer in self._optimizers]

    def after_step(self) -> None:
        """The step's own Python has run. Its harmless counters are accepted; anything else is a change."""
        self._pending = self._pending or self._optimizer_change() or self._guard.changed(after_step=True)
        self._look_afresh()

    def change(self, peers: Peers) -> Finding | None:
        """The first change on any of `peers`."""
        own = self._pending or self._optimizer_change() or self._guard.changed()
        changed = next(filter(None, peers.gather(own)), None)
        if changed is None:
            self._replays += 1
        else:
            self._strikes = self._strikes + 1 if self._replays < FEW_REPLAYS else 0
            self._replays = 0
        return changed

    @property
    def hopeless(self) -> bool:
        return self._strikes >= PATIENCE

    def pardon(self) -> None:
        self._strikes = 0

    def _optimizer_change(self) -> Finding | None:
        for optimizer, old in zip(self._optimizers, self._frozen, strict=True):
            if (new := optimizer.frozen()) != old:
                key = next(key for key in new | old if new.get(key) != old.get(key))
                how = "was replaced" if key == "state" else f"changed from {old.get(key)} to {new.get(key)}"
                name = type(optimizer.optimizer).__name__
                what = key if key == "state" else "param_groups[{}][{!r}]".format(*key)
                return finding("frozen-hyperparameter", f"{name}'s {what} {how}, and a graph freezes it.")
        return None
