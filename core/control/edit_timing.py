"""The step time before an edit against the one after it."""

from collections import deque
from statistics import median

from ..protocol.events import EditTimed, StepWay, Timing

READINGS = 5  # on each side, so that one pause does not decide


class EditTimer:
    def __init__(self) -> None:
        self._walls: deque[float] = deque(maxlen=READINGS)  # the latest, all in one way
        self._way: StepWay = "eager"
        self._before: tuple[float, StepWay] | None = None

    def edited(self) -> None:
        """Edits that follow each other too soon to be timed count as one."""
        if self._walls and self._before is None:
            self._before = median(self._walls), self._way
        self._walls.clear()

    def cancel(self) -> None:
        """The steps to come say nothing of the edit."""
        self._before = None

    def see(self, timing: Timing, way: StepWay) -> EditTimed | None:
        """`way` is the last step's, which may be the first one after those that were timed."""
        if (way == "eager") != (timing.mode == "eager"):
            return None
        if way != self._way:
            self._walls.clear()
            self._way = way
        self._walls.append(timing.wall)
        if self._before is None or len(self._walls) < READINGS:
            return None
        (before, way_before), self._before = self._before, None
        return EditTimed(timing.step, before, median(self._walls), way_before, way)
