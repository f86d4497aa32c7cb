"""Tell a run that has stopped learning for good from one that skips a step now and then."""

import math
from functools import lru_cache

import numpy as np

from ..config.schema import LossScale
from ..protocol.events import Message, Overflow, Steps

WARN_AFTER = 50
FAIL_AFTER = 2000


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """The losses, and the scale with the skips. A script may call its loss `train/loss` or `d_loss`."""
    losses = [at for at, name in enumerate(names) if "loss" in name.lower() and name != "loss_scale"]
    scaling = [names.index(name) for name in ("loss_scale", "skipped") if name in names]
    return [names.index("loss")] if "loss" in names else losses, scaling if len(scaling) == 2 else []


class Health:
    def __init__(self, lowest_scale: float = LossScale.min) -> None:
        self._floor = float(np.float32(lowest_scale))
        self._since: int | None = None  # the first of the steps that have been lost in a row
        self._bad_loss = self._warned = False
        self.failure = ""  # for a driver that may end its run

    def watch(self, steps: Steps, cause: Overflow | None = None) -> Message | None:
        """A warning, when a streak of lost steps gets long."""
        losses, scaling = _columns(steps.names)
        if not losses and (self._bad_loss or not scaling):  # a script may log its loss only now and then
            return None
        rows = steps.rows
        last = rows[-1].tolist()
        self._bad_loss = not all(math.isfinite(last[at]) for at in losses)
        scale, skipped = [last[at] for at in scaling] or (1.0, 0.0)
        if not self._bad_loss and not (skipped and scale <= self._floor):
            self._since = None
            return None
        sound = np.isfinite(rows[:, losses]).all(axis=1)
        if scaling:
            sound &= (rows[:, scaling[1]] == 0) | (rows[:, scaling[0]] > self._floor)
        if sound.any() or self._since is None:
            self._since, self._warned = steps.first + int(np.flatnonzero(sound).max(initial=-1)) + 1, False
        streak, since = steps.last - self._since + 1, f"since step {self._since:,}"
        if self._bad_loss:
            text = f"The loss has not been finite {since}."
        else:
            text = f"Gradients overflow at the lowest loss scale, {scale:g}: every step {since} was skipped."
        if cause is not None and (cause.module or cause.cause == "batch" or cause.file):
            text += f" {cause.message}"
        else:
            text += " Check the data for NaN, lower the learning rate, or try bf16."
        if streak >= FAIL_AFTER:
            self.failure = text
        if self._warned or streak < WARN_AFTER:
            return None
        self._warned = True
        return Message(text, "warning")
