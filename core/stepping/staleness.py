"""Notice, before a replay, that something which the graphs froze has changed since."""

from collections.abc import Callable, Iterable, Sequence

from torch.optim import Optimizer

from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.sealing import Guard
from .optimizers import GraphedOptimizer
from .untouched import untouched_check

# A change costs a watched call and a capture. After this many in a row that each bought few replays, follow.
PATIENCE = 2
FEW_REPLAYS = 100
REPLAYS_PER_TRY = 4  # at least, between two calls that may put a change back


class Staleness:
    def __init__(self, optimizers: Sequence[GraphedOptimizer]) -> None:
        self._optimizers = optimizers
        self._frozen: list[tuple[GraphedOptimizer, dict[tuple[int, str], object], Callable[[], bool]]] = []
        self.replays = FEW_REPLAYS  # since the last change; the first one is free
        self._strikes = self._misses = self._next_try = 0
        self._restorable: Finding | None = None
        self._untouched: list[Callable[[], bool]] = []
        self._others: dict[Optimizer, Callable[[], bool]] = {}

    def accept(self) -> None:
        """Take today's optimizers as those that the graphs are captured with."""
        self._frozen = [(each, each.frozen(), each.members_check()) for each in self._optimizers]
        self._untouched, self._misses = [each.untouched_check() for each in self._optimizers], 0
        self._others = {}

    def also(self, stepped: Iterable[Optimizer]) -> None:
        """Any of them that is not graphed runs as written, and so its lr is frozen too."""
        for each in set(stepped) - {one.optimizer for one in self._optimizers} - self._others.keys():
            self._others[each] = untouched_check(each, ignores_lr=False)

    def change(self, guards: Iterable[Guard | None]) -> Finding | None:
        for at, (optimizer, old, has_members) in enumerate(self._frozen):
            if self._untouched[at]():
                continue
            if not has_members():
                what, how = "state or parameters", "were replaced"
            elif (new := optimizer.frozen()) != old:
                key = next(key for key in new | old if new.get(key) != old.get(key))
                what, how = (
                    "param_groups[{}][{!r}]".format(*key),
                    f"changed from {old.get(key)} to {new.get(key)}",
                )
            else:
                self._misses += 1
                if self._misses < PATIENCE or self._misses % FEW_REPLAYS == 0:  # making one takes a while
                    self._untouched[at] = optimizer.untouched_check()
                continue
            name = type(optimizer.optimizer).__name__
            return finding("frozen-hyperparameter", f"{name}'s {what} {how}, and a graph freezes that.")
        for other, is_untouched in self._others.items():
            if not is_untouched():
                message = f"A second {type(other).__name__}'s settings changed, and a graph freezes them."
                return finding("frozen-hyperparameter", message)
        for guard in guards:
            if guard is not None and (changed := guard.changed()):
                found = finding("changed-outside", f"{changed[0].upper()}{changed[1:]} between two steps.")
                self._restorable = found if guard.may_restore else None
                return found
        return None

    def may_be_restored(self, change: Finding) -> bool:
        """Whether to keep the graphs through one eager call, as for a step that begins with `train()`."""
        return change is self._restorable and self.replays >= self._next_try

    def note_try(self) -> None:
        self._next_try = self.replays + REPLAYS_PER_TRY

    def is_hopeless(self) -> bool:
        """Call after each change."""
        self._strikes = self._strikes + 1 if self.replays < FEW_REPLAYS else 0
        self.replays, self._next_try, self._frozen = 0, 0, []
        return self._strikes >= PATIENCE

    def pardon(self) -> None:
        self._strikes, self.replays, self._next_try, self._frozen = 0, FEW_REPLAYS, 0, []
