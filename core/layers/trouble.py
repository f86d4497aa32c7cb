"""Tell the steps that call for a look at the layers from the skips that a growing loss scale causes."""

import math
from collections import deque
from functools import lru_cache
from typing import NamedTuple

from ..protocol.alerts import loss_names
from ..protocol.events import Steps

_QUICK_SKIPS, _QUICK_STEPS, _QUICK_FALL = 4, 20, 8
_SLOW_STEPS, _SLOW_FALL = 2000, 64
_STUCK = 8  # skips in a row, at a scale that does not fall
_SETTLED = 10  # steps with no skip, after which a fresh scale has found its level
_FRESH_FALL, _FRESH_LOW, _USUAL_START = 1024, 64, 65536.0


class Trouble(NamedTuple):
    since: int  # the first step that was lost
    step: int  # at which that became clear
    scale: float | None  # before it fell; None if it is the loss that is not finite


class StepRow(NamedTuple):
    step: int
    finite: bool  # the loss
    scale: float
    skipped: bool
    has_loss: bool = True  # a script may log it only now and then

    @property
    def lost(self) -> bool:
        return self.skipped or not self.finite


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...]) -> tuple[list[int], int | None, int | None]:
    scale, skipped = (names.index(name) if name in names else None for name in ("loss_scale", "skipped"))
    return [names.index(name) for name in loss_names(names)], scale, skipped


def _row(steps: Steps, step: int) -> StepRow:
    losses, scale, skipped = _columns(steps.names)
    values = steps.rows[step - steps.first].tolist()
    finite = all(math.isfinite(values[at]) for at in losses)
    was_skipped = skipped is not None and values[skipped] > 0
    return StepRow(step, finite, 1.0 if scale is None else values[scale], was_skipped, bool(losses))


class TroubleWatch:
    def __init__(self) -> None:
        self.found: Trouble | None = None  # until `settle`
        self.scaled = False  # a loss scale has been seen at work
        self._recent: deque[Steps] = deque(maxlen=256)
        self._skips: deque[StepRow] = deque(maxlen=256)  # since the scale last grew
        self._falling: deque[StepRow] = deque(maxlen=256)  # skips, each at a lower scale than the one before
        self._fresh = True
        self._last_lost: int | None = None
        self._calm = 0  # sound steps that must come in a row before there can be new trouble
        self._until, self._quiet = math.inf, 0

    def watch(self, steps: Steps) -> list[int]:
        """Gives the steps that were lost."""
        self._recent.append(steps)
        if self._last_lost is None:
            self._last_lost = steps.first - 1
        losses, scale, skipped = _columns(steps.names)
        values, width = memoryview(steps.values).cast("f"), len(steps.names)
        if not self.scaled and scale is not None:
            self.scaled = values[scale] != 1 or (skipped is not None and any(values[skipped::width]))
        total = 0.0
        for at in losses:
            total += sum(values[at::width])
        if math.isfinite(total) and (skipped is None or not any(values[skipped::width])):
            return []
        lost = [row for step in range(steps.first, steps.last + 1) if (row := _row(steps, step)).lost]
        for row in lost:
            self._take(row)
        return [row.step for row in lost]

    @property
    def latest(self) -> StepRow:
        return _row(self._recent[-1], self._recent[-1].last) if self._recent else StepRow(0, True, 1.0, False)

    def row(self, step: int) -> StepRow | None:
        steps = next((each for each in reversed(self._recent) if each.first <= step <= each.last), None)
        return None if steps is None else _row(steps, step)

    def settle(self, calm: int, until: float = math.inf, quiet: int = 0) -> None:
        """The trouble is explained. It lasts until `calm` steps in a row are sound, or up to step `until`.

        Up to step `quiet`, only a falling loss scale is news.
        """
        self.found, self._calm, self._until, self._quiet = None, calm, until, quiet
        self._skips.clear()
        self._falling.clear()

    def _take(self, row: StepRow) -> None:
        assert self._last_lost is not None
        sound_steps, self._last_lost = row.step - self._last_lost - 1, row.step
        if self._fresh and sound_steps >= _SETTLED:
            self._fresh = False
            self._falling.clear()
            self._skips.clear()
        if self.found or (sound_steps < self._calm and row.step <= self._until):
            return
        self._calm = 0
        if not row.finite and row.step > self._quiet:
            self.found = Trouble(row.step, row.step, None)
        if self.found or not row.skipped or (sound_steps and not row.finite):  # as from a known bad batch
            return
        if self._skips and sound_steps and row.scale >= self._skips[-1].scale:
            self._skips.clear()
        self._skips.append(row)
        while self._falling and self._falling[-1].scale < row.scale:
            self._falling.pop()
        if not self._falling or self._falling[-1].scale > row.scale:
            self._falling.append(row)
        if first := self._start_of_collapse():
            self.found = Trouble(
                first.step, row.step, min(first.scale, _USUAL_START if self._fresh else math.inf)
            )

    def _start_of_collapse(self) -> StepRow | None:
        last = self._skips[-1]
        quick = [each for each in self._skips if last.step - each.step < _QUICK_STEPS]
        first = next((each for each in self._falling if last.step - each.step < _SLOW_STEPS), last)
        if sum(each.scale == last.scale for each in quick) >= _STUCK:
            return quick[0]
        if self._fresh:  # it starts too high on purpose
            fallen = first.scale >= _FRESH_FALL * last.scale and last.scale <= _FRESH_LOW
            return first if fallen or (last.scale <= 1 and len(self._skips) > _QUICK_SKIPS) else None
        if len(quick) >= _QUICK_SKIPS and quick[0].scale >= _QUICK_FALL * last.scale:
            return quick[0]
        return first if first.scale >= _SLOW_FALL * last.scale else None
