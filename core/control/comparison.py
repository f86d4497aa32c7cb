"""Graph's step time against eager's, from steps that are alike."""

from collections import deque
from typing import NamedTuple

from ..protocol.events import StepMode

LEAST_STEPS = 8  # in a row; fewer are an odd batch or a rare branch, not a mode's pace
LEAST_LAUNCHES = 5  # with fewer, a pause cannot be told from a step
KEPT_LAUNCHES = 128
PAUSE = 3  # times the upper quartile
SIZE_TOLERANCE = 1.15


class _Launch(NamedTuple):
    steps: int
    seconds: float
    input_size: int


class _SettledPace(NamedTuple):
    seconds: float  # a step
    input_size: float  # a step


class Comparison:
    """Keeps each mode's pace over its latest unbroken stretch of steps."""

    def __init__(self) -> None:
        self._mode = StepMode.WARMUP
        self._stretch: deque[_Launch] = deque(maxlen=KEPT_LAUNCHES)
        self._paces: dict[str, _SettledPace] = {}

    def ran_as(self, mode: StepMode) -> None:
        """Call for every launch, timed or not."""
        if mode != self._mode:
            self._settle()
            self._stretch.clear()
            self._mode = mode

    def add(self, steps: int, seconds: float, input_size: int) -> None:
        self._stretch.append(_Launch(steps, seconds, input_size))

    def forget(self) -> None:
        """Steps do other work from now on."""
        self._stretch.clear()
        self._paces.clear()

    def times(self) -> dict[str, float]:
        """Seconds a step in both modes, or nothing."""
        self._settle()
        sizes = [each.input_size for each in self._paces.values()]
        if len(sizes) < 2 or max(sizes) > SIZE_TOLERANCE * min(sizes):
            return {}
        return {mode: each.seconds for mode, each in self._paces.items()}

    def _settle(self) -> None:
        if len(self._stretch) < LEAST_LAUNCHES:
            return
        paces = sorted(each.seconds / each.steps for each in self._stretch)
        limit = PAUSE * paces[(len(paces) - 1) * 3 // 4]
        usual = [each for each in self._stretch if each.seconds / each.steps <= limit]
        steps, seconds, size = map(sum, zip(*usual, strict=True))
        if steps >= LEAST_STEPS and seconds > 0:
            mode = "graph" if self._mode == StepMode.GRAPH else "eager"
            self._paces[mode] = _SettledPace(seconds / steps, size / steps)
