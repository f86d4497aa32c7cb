"""The total of a script's steps, worked out from how its tqdm bars advance."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import ref

from ...system.imports import AfterImports
from ..boundaries import Boundaries
from ..standins import StandIns
from .enclosing_loops import Place, is_in_a_loop, places

Original = Callable[..., Any]

_MOST_OPEN = 16


@dataclass(eq=False)
class _Bar:
    bar: "ref[Any]"
    first_step: int  # the count of steps when it was opened
    initial: float
    opened_at: list[Place]
    ticks: float = 0
    last_step: int = 0
    estimated_at: float = 0  # ticks
    iterated: bool = False


class ProgressBars:
    """A bar that holds others counts epochs. Until it has ticked, each is taken to be like the first.

    One that is opened inside a loop with no bar is one of any number, and gives no total.
    """

    def __init__(self, boundaries: Boundaries, stand_ins: StandIns) -> None:
        self._at, self._stand_ins = boundaries, stand_ins
        self._open: dict[int, _Bar] = {}  # by id, the outermost first

    def install(self, imports: AfterImports) -> None:
        imports.when("tqdm.std", self._tap)

    def _tap(self, module: ModuleType) -> None:
        for name, tap in (("__init__", self._init), ("__iter__", self._iter), ("update", self._update)):
            self._stand_ins.put(module.tqdm, name, tap)
        self._stand_ins.put(module.tqdm, "close", self._close)

    def _init(self, original: Original, bar: Any, *args: Any, **kwargs: Any) -> None:
        original(bar, *args, **kwargs)
        if self._at.is_here() and not self._at.total_is_known:
            self._open = {key: each for key, each in self._open.items() if each.bar() is not None}
            if len(self._open) < _MOST_OPEN:
                step = self._at.steps.count
                self._open[id(bar)] = _Bar(
                    ref(bar), step, getattr(bar, "n", 0), places(sys._getframe(1)), last_step=step
                )

    def _iter(self, original: Original, bar: Any) -> Iterator[Any]:
        # tqdm's own loop calls `update` only now and then, so those calls are not counted.
        known = self._open.get(id(bar))
        if known is None:
            yield from original(bar)
            return
        known.iterated = True
        try:
            for item in original(bar):
                yield item
                self._tick(known, 1)
        finally:
            self._open.pop(id(bar), None)

    def _update(self, original: Original, bar: Any, n: Any = 1) -> Any:
        known = self._open.get(id(bar))
        if known is not None and not known.iterated and isinstance(n, int | float):
            self._tick(known, n)
        return original(bar, n)

    def _close(self, original: Original, bar: Any) -> None:
        self._open.pop(id(bar), None)
        original(bar)

    def _tick(self, known: _Bar, by: float) -> None:
        """Only a tick that follows a step's end gives a whole number of ticks to a step."""
        known.ticks += by
        last, known.last_step = known.last_step, self._at.steps.count
        if last != known.last_step and known.ticks >= 2 * known.estimated_at and self._at.is_here():
            known.estimated_at = known.ticks
            with self._at.safely:
                self._estimate(known)

    def _estimate(self, known: _Bar) -> None:
        bars = list(self._open.values())
        if known.ticks <= 0 or known not in bars or (length := _length(known)) is None:
            return
        outer = [each for each in bars[: bars.index(known)] if _length(each) is not None]
        first = (outer or [known])[0]
        if any(each.estimated_at for each in outer) or is_in_a_loop(first.opened_at):
            return
        steps = (known.last_step - known.first_step) / known.ticks * length
        for each in outer:
            steps *= _length(each) or 1
        self._at.set_total(first.first_step + round(steps))


def _length(known: _Bar) -> float | None:
    total = getattr(known.bar(), "total", None)
    return total - known.initial if isinstance(total, int | float) and 0 < total < 2**53 else None
