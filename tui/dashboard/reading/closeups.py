"""One run's steps in more detail than its history keeps, and their times, as asked of its journal."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ....core.protocol.excerpts import Excerpt, Purpose, Query
from ....core.protocol.history import Series
from ....core.protocol.state import Totals

_POINTS = 256  # at least so many buckets across a chart
_MARGIN_UP_TO = 30_000  # steps; a narrower window is read with its neighbours, for panning
_FAR = 1e6  # times the run's length, to which its clock goes on at the average pace


def width_for(first: int, last: int) -> int:
    """Steps a bucket: a power of two, so that buckets stay the same while panning."""
    return 1 << max(((last - first + 1) // _POINTS).bit_length() - 1, 0)


def widest(series: Series) -> int:
    return int((series.ends() - series.records["first"] + 1).max(initial=0))


@dataclass(frozen=True)
class StepClock:
    """The seconds that a run has taken up to each step."""

    steps: NDArray[np.float64]
    seconds: NDArray[np.float64]

    def seconds_at(self, steps: ArrayLike) -> NDArray[np.float64]:
        return np.interp(np.asarray(steps, float), self.steps, self.seconds)

    def step_at(self, seconds: float) -> int:
        return max(round(float(np.interp(seconds, self.seconds, self.steps))), 1)


class Closeups:
    def __init__(self) -> None:
        self.outbox: list[Query] = []
        self.problem = ""  # of the latest answer
        self._asked: dict[Purpose, Query] = {}
        self._held: dict[Purpose, Excerpt] = {}

    @property
    def waiting(self) -> bool:
        return any(map(self.awaits, self._asked))

    def awaits(self, purpose: Purpose) -> bool:
        held = self._held.get(purpose)
        return self._asked.get(purpose) != (held and held.query)

    def forget(self) -> None:
        """The steps have been replaced, or the link renewed."""
        self._asked, self._held = {}, {}

    def drop_refusal(self, purpose: Purpose) -> bool:
        """Whether the answer was a problem. If so, the same can be asked again."""
        if refused := purpose in self._held and bool(self._held[purpose].problem):
            del self._held[purpose], self._asked[purpose]
        return refused

    def ask(self, query: Query) -> None:
        if self._asked.get(query.purpose) != query:
            self._asked[query.purpose] = query
            self.outbox.append(query)

    def take(self, excerpt: Excerpt) -> bool:
        """False for the answer to a query that has been replaced."""
        if wanted := self._asked.get(excerpt.query.purpose) == excerpt.query:
            self._held[excerpt.query.purpose], self.problem = excerpt, excerpt.problem
        return wanted

    def answer(self, query: Query) -> Series | None:
        """Asks, and gives None until the answer is here."""
        self.ask(query)
        return None if self.awaits(query.purpose) else self._held[query.purpose].series

    def want(self, purpose: Purpose, history: Series, first: int, last: int) -> None:
        """Ask for these steps, unless the history or an earlier query has them finely enough."""
        width, last = width_for(first, last), min(last, history.last)
        asked = self._asked.get(purpose)
        if first > last or widest(history.between(first, last)) <= max(2 * width - 1, 1):
            return
        if not (asked and asked.first <= first and last <= asked.last and asked.width <= width):
            margin = (last - first) // 2 if last - first <= _MARGIN_UP_TO else 0
            self.ask(Query(purpose, max(first - margin, 1), min(last + margin, history.last), width))

    def finest(self, history: Series, first: int, last: int) -> Series:
        """These steps, from whatever has them all in the narrowest buckets."""
        sources = [history]
        for excerpt in self._held.values():
            if excerpt.query.first <= first and min(last, history.last) <= excerpt.query.last:
                sources += [excerpt.series] if excerpt.buckets else []
        parts = [source.between(first, last) for source in sources]
        return min(parts, key=widest) if len(parts) > 1 else parts[0]

    def clock(self, totals: Totals) -> StepClock | None:
        """None until the journal has said."""
        if (excerpt := self._held.get("clock")) is None or not excerpt.clock:
            return None
        points = excerpt.times.tolist()
        if totals.step > points[-1][0]:
            points.append([totals.step, max(totals.time - excerpt.origin, points[-1][1])])
        points.append([(points[-1][0] or 1) * _FAR, (points[-1][1] or 1) * _FAR])
        return StepClock(*np.array(points).T)
