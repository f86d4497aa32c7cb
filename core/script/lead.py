"""Which optimizer's updates are the steps, and when the others have had their turn."""

from collections import Counter
from weakref import WeakKeyDictionary, ref

from torch import nn
from torch.optim import Optimizer

MOST_TURNS = 256  # of another optimizer with none of the lead's between them, before it takes the lead


class Lead:
    """The optimizer that updated first, until a later one has replaced it."""

    def __init__(self) -> None:
        self.updates = 0
        self.reign = 0  # updates of today's lead
        self.missed = 0  # updates that the lead had made before it took the lead, and that nobody has counted
        self._lead: ref[Optimizer] | None = None
        self._made: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # after how many updates
        self._turns: Counter[int] = Counter()  # since the lead's last, by the optimizer's id
        self._awaited: set[int] = set()
        self.any_made = False

    @property
    def awaits_others(self) -> bool:
        """An optimizer that followed the lead in the last step has not yet in this one."""
        return bool(self._awaited)

    def made(self, optimizer: Optimizer) -> None:
        self.any_made = True
        self._made.setdefault(optimizer, self.updates)

    def takes_turn(self, optimizer: Optimizer) -> int:
        """0 if this update is a step. Otherwise its place among the other optimizers, from 1."""
        key = id(optimizer)
        if self._lead is not None and self._lead() is not optimizer:
            if self._turns[key] < MOST_TURNS and not self._is_successor(optimizer):
                self._turns[key] += 1
                self._awaited.discard(key)
                return list(self._turns).index(key) + 1
            self.missed, self.reign = self.missed + self._turns.pop(key, 0), 0
        others = self._turns if self.updates else set(map(id, self._made)) - {key}
        self._lead, self._awaited, self._turns = ref(optimizer), set(others), Counter()
        self.updates, self.reign = self.updates + 1, self.reign + 1
        return 0

    def _is_successor(self, optimizer: Optimizer) -> bool:
        """Not one that tunes an input, as an attack or an inversion does inside a step."""
        if self._made.get(optimizer) != self.updates:
            return False
        lead = None if self._lead is None else self._lead()
        return lead is None or _has_weights(optimizer) or not _has_weights(lead)


def _has_weights(optimizer: Optimizer) -> bool:
    return any(isinstance(each, nn.Parameter) for group in optimizer.param_groups for each in group["params"])
