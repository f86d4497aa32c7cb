"""When each step ended, from a journal that has one time for each block of steps: that of its last."""

import math

import numpy as np
from numpy.typing import NDArray

from ..protocol.blocks import BLOCK_SECONDS
from ..protocol.events import Steps, Timing


class StepTimes:
    """Takes the blocks in order, as they were written. A block's steps share its time evenly."""

    def __init__(self) -> None:
        self._previous = -math.inf
        self._pace = math.inf  # seconds a step, in the last block that followed another at once
        self._launch_pace = 0.0

    def note(self, timing: Timing) -> None:
        """Only the engine's launches of several steps make blocks that last longer than BLOCK_SECONDS."""
        if timing.host is not None and timing.rank == 0:
            self._launch_pace = timing.wall

    def of(self, steps: Steps) -> NDArray[np.float64]:
        count, seconds = len(steps.modes), max(steps.time - self._previous, 0)
        launches = count * self._launch_pace
        if seconds <= 2 * max(launches, BLOCK_SECONDS):
            self._pace = seconds / count
        else:  # a pause, a validation or a restart came before it
            seconds = launches or min(count * self._pace, BLOCK_SECONDS)
        self._previous = steps.time
        return steps.time - seconds / count * np.arange(count - 1, -1, -1)
