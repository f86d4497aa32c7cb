"""Tell a run that has stopped learning for good from one that skips a step now and then."""

import math

import numpy as np

from ..protocol.events import Message, Steps

WARN_AFTER = 50
FAIL_AFTER = 2000


class Health:
    def __init__(self, lowest_scale: float) -> None:
        self._floor = float(np.float32(lowest_scale))
        self._streak = 0
        self.failure = ""

    def watch(self, steps: Steps) -> Message | None:
        """A warning, when a streak of lost steps gets long."""
        rows, before = steps.rows, self._streak
        loss, scale, _, skipped = rows[-1, :4].tolist()
        if math.isfinite(loss) and not (skipped and scale <= self._floor):
            self._streak = 0
            return None
        sound = np.flatnonzero(np.isfinite(rows[:, 0]) & ((rows[:, 3] == 0) | (rows[:, 1] > self._floor)))
        before = 0 if len(sound) else before
        self._streak = len(rows) - 1 - int(sound[-1]) if len(sound) else before + len(rows)
        since = f"since step {steps.last - self._streak + 1:,}"
        if math.isfinite(loss):
            text = f"Gradients overflow at the lowest loss scale, {scale:g}: every step {since} was skipped."
        else:
            text = f"The loss has not been finite {since}."
        text += " Check the data for NaN, lower the learning rate, or try bf16."
        if self._streak >= FAIL_AFTER:
            self.failure = text
        return Message(text, "warning") if before < WARN_AFTER <= self._streak else None
