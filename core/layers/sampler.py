"""When the layers are sampled: as often as a share of the run's time, and of a remote link, allows."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ..protocol.commands import INTEREST_SECONDS
from ..protocol.driver import Publish
from ..protocol.events import LAYER_FIGURES, LayerSample
from ..stepping import sealed_step
from .norms import NormSample
from .tree import ModuleTree
from .trouble import StepRow, TroubleWatch

# With no page open, and with one.
SECONDS = (2.0, 0.5)
SHARE = (0.002, 0.012)
BYTES_A_SECOND = (400, 7000)
_GROWTH = 4  # samples also fall on steps 1, 4 and 16, so that a short run has a course
_LAST_EARLY_STEP, _EARLY_BYTES = 16, 40_000

# The last step's gradients, each with its parameter, and whether they are as backward left them.
Gradients = Callable[[], tuple[Sequence[tuple[Tensor, Tensor | None]], bool] | None]


class LayerSampler:
    def __init__(self, publish: Publish, troubles: TroubleWatch) -> None:
        self._publish, self._troubles = publish, troubles
        self.gradients: Gradients | None = None  # of a driver that does not leave them in `.grad`
        self.watched_until = 0.0
        self.next_step: float = 0  # on which a sample is due, whatever the time
        self._pending: list[NormSample] = []
        self._shown: ModuleTree | None = None
        self._shape: object = None
        self._overflows = np.zeros(0)
        self._count = self._step = self._size = self._sent = 0
        self._first: int | None = None
        self._seconds = self._held_seconds = 0.0  # that a sample costs
        self._taken = self._seen_gradients = time.monotonic()
        self._has_held = self._blind = False

    def is_due(self, step: int, now: float) -> bool:
        return step > self._step and (
            step >= self.next_step or now > self._taken + self._pause(self._seconds, now)
        )

    def show_interest(self) -> None:
        now = time.monotonic()
        if now >= self.watched_until:  # the page has just been opened
            self._taken = -math.inf
        self.watched_until = now + INTEREST_SECONDS

    def due(self, now: float, graphed: bool) -> float:
        """When it next has work, unless `next_step` comes first."""
        if self._pending:
            return now
        return min(self._taken + self._pause(self._seconds, now), self.held_step_due(now, graphed))

    def held_step_due(self, now: float, graphed: bool) -> float:
        """Gradients that are gone between two steps can be seen only inside an eager one."""
        if not self._blind:
            return math.inf
        if now < self.watched_until or not graphed:
            least = SECONDS[now < self.watched_until] * self._has_held
        else:
            least = sealed_step.SPOT_CHECK_SECONDS[self._has_held]
        return max(self._seen_gradients + least, self._held_again(now))

    def held(self, seconds: float) -> None:
        self._has_held, self._held_seconds, self._seen_gradients = True, seconds, time.monotonic()

    def last_gradients(self, tree: ModuleTree) -> tuple[Sequence[tuple[Tensor, Tensor | None]], bool]:
        return (self.gradients and self.gradients()) or (
            [(each, each.grad) for each in tree.parameters],
            False,
        )

    def take(self, tree: ModuleTree, step: int, sample: NormSample | None = None) -> None:
        """Between two steps. `sample` has its gradients already."""
        start = self._taken = time.monotonic()
        self._seen_gradients = start if self._first is None else self._seen_gradients
        self._step, self._first = step, step - 1 if self._first is None else self._first
        if step >= self.next_step:
            early = _GROWTH * (step - self._first)
            fits = early <= _LAST_EARLY_STEP and self._sent + self._size < _EARLY_BYTES
            self.next_step = self._first + early if fits else math.inf
        if not any(tree.sizes):
            self._blind = True
            return
        if sample is None:
            pairs, scaled = self.last_gradients(tree)
            sample = NormSample(tree, scaled=scaled)
            sample.measure_gradients(pairs, 1.0 if scaled else self._troubles.latest.scale or 1.0)
        sample.step = step
        sample.measure_weights()
        self._pending.append(sample)
        seconds = time.monotonic() - start + sample.device_seconds
        self._seconds = min(seconds, 2 * self._seconds or 0.005)  # the first loads its kernels

    def finish(self, tree: ModuleTree) -> None:
        """So that a finished run shows its last weights."""
        if (step := self._troubles.latest.step) > self._step:
            self.take(tree, step)
        self.publish_ready(wait=True)

    def forget(self) -> None:
        self._pending, self._shown, self.gradients = [], None, None

    def _held_again(self, now: float) -> float:
        return self._seen_gradients + self._pause(self._held_seconds, now) * self._has_held

    def publish_ready(self, wait: bool = False) -> None:
        while self._pending and self._pending[0].step <= self._troubles.latest.step:
            if not (wait or self._pending[0].ready):
                return
            sample = self._pending.pop(0)
            self._publish_sample(sample, self._troubles.row(sample.step) or self._troubles.latest)

    def _pause(self, cost: float, now: float) -> float:
        watched = now < self.watched_until
        return max(SECONDS[watched], cost / SHARE[watched], self._size / BYTES_A_SECOND[watched])

    def _publish_sample(self, sample: NormSample, row: StepRow) -> None:
        figures = sample.figures(row)
        if sample.tree is not self._shown:
            self._shown, event = sample.tree, sample.tree.event()
            if (shape := (event.names, event.parents, event.parameters)) != self._shape:
                self._shape, self._overflows, self._count = shape, np.zeros(len(figures)), 0
                self._publish(event)
        unseen = bool(np.isnan(figures["gradient"]).all())
        self._blind = unseen and (self._blind or not row.skipped)
        if not unseen:
            self._count, self._seen_gradients = self._count + 1, time.monotonic()
        self._overflows += figures["overflows"]
        figures["overflows"] = np.minimum(self._overflows, np.iinfo(LAYER_FIGURES["overflows"]).max)
        self._size, self._sent = figures.nbytes, self._sent + figures.nbytes
        self._publish(LayerSample(sample.step, figures.tobytes(), self._count))
