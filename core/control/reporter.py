"""Per-step metrics leave the device through a pinned ring, and the host never waits for one."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ..protocol.driver import Publish
from ..protocol.events import StepMode, Steps, Timing
from ..protocol.state import Totals
from .comparison import Comparison

SLOTS = 128
SLOT_FLOATS = 2048
RUN_AHEAD_SECONDS = 0.04  # commands wait this long for the GPU at most
RUN_AHEAD_STEPS = 4096
# An overflow is looked at only once its row has come. So the host stays within a few steps, where
# those keep the GPU busy for long enough.
FEW_STEPS, LEAST_SECONDS = 24, 0.008
EARLY_STEPS, EARLY_BLOCK = 1024, 16  # at first it does so in any case, with no more steps than that at a time
TIMING_SECONDS = 0.25
_NAP = 0.0005

Columns = Mapping[str, Sequence[Any]]


class _HostEvent:
    """On the CPU, work is done when its call returns."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._time - self._time) * 1e3


@dataclass
class _Slot:
    buffer: Tensor
    begun: Any
    done: Any
    names: tuple[str, ...] = ()
    known: Columns | None = None
    steps: int = 0
    gap: int = 0  # steps before these that have no row
    ended: float | None = None
    mode: StepMode = StepMode.WARMUP
    followed: bool = False
    timed: bool = False
    host: float | None = None  # None: `begun` was not recorded
    data_wait: float = 0.0
    input_size: int = 0

    def rows(self) -> Any:
        """Flat, once the copy is done."""
        known, width = self.known or {}, len(self.names)
        copied = self.buffer.numpy()[: self.steps * (width - len(known))]
        if not known:
            return copied
        rows, arrived = array("f", bytes(4 * self.steps * width)), array("f", copied.tobytes())
        columns = (arrived[at :: width - len(known)] for at in range(width))
        for at, name in enumerate(self.names):
            rows[at::width] = array("f", known[name]) if name in known else next(columns)
        return rows


@dataclass
class _Window:
    mode: StepMode = StepMode.WARMUP
    steps: int = 0
    wall: float = 0.0
    device: float = 0.0
    host: float = 0.0
    data_wait: float = 0.0


class Reporter:
    """Publishes Steps and Timing."""

    def __init__(
        self,
        device: torch.device,
        publish: Publish,
        totals: Totals | None = None,
        rank: int = 0,
    ) -> None:
        self._cuda = device.type == "cuda"
        self._publish, self._rank = publish, rank
        ring = torch.empty(SLOTS, SLOT_FLOATS, dtype=torch.float32, device="cpu", pin_memory=self._cuda)
        self._free = deque(_Slot(buffer, self._event(), self._event()) for buffer in ring.unbind())
        self._pending: deque[_Slot] = deque()
        self._previous: _Slot | None = None  # kept out of use: wall time runs from its `done`
        self._begun: float | None = None
        self._continuous = False
        self._ahead = 0  # rows that are on their way
        self._window = _Window()
        self.comparison = Comparison()
        self.totals = totals or Totals()  # of the steps that have been published
        self.submitted = self.totals.step
        self.mode = StepMode.EAGER  # of the last submitted step
        self.timing: Timing | None = None  # the latest
        self.step_seconds = 0.0  # in the last timed launch, on the device if that is known

    def begin(self) -> None:
        """Mark the start of a launch, to tell device time and host time from the rest."""
        self._free[0].begun.record()
        self._begun = time.perf_counter()

    def submit(
        self,
        rows: Tensor,
        names: tuple[str, ...],
        mode: StepMode,
        *,
        known: Columns | None = None,
        followed: bool = False,
        timed: bool = True,
        data_wait: float = 0.0,
        input_size: int = 0,
        gap: int = 0,
        ended: float | None = None,
    ) -> None:
        """Start copying `rows`, float32 [steps, names], then wait only if the host is too far ahead.

        `known` has the columns that are numbers on the host, and not in `rows`. `input_size` counts the
        elements that all those steps were given. `gap` steps before them have no row. `ended` is the time of
        the last; left out, that is when its row arrives.
        """
        slot = self._free.popleft()
        if rows.numel() > len(slot.buffer):
            slot.buffer = torch.empty(rows.numel(), dtype=torch.float32, device="cpu", pin_memory=self._cuda)
        slot.buffer[: rows.numel()].copy_(rows.reshape(-1), non_blocking=True)
        slot.known = known
        slot.done.record()
        slot.names, slot.steps, slot.mode, slot.data_wait = names, len(rows), mode, data_wait
        slot.input_size, slot.gap, slot.ended, slot.followed = input_size, gap, ended, followed
        self._ahead += slot.steps
        slot.timed = timed and self._continuous and mode != StepMode.WARMUP
        slot.host = None if self._begun is None else time.perf_counter() - self._begun
        self._begun, self._continuous = None, True
        self._pending.append(slot)
        self.submitted, self.mode = self.submitted + gap + slot.steps, mode
        self._wait_while(self._too_far_ahead)

    def interrupt(self) -> None:
        """The next launch takes time that is not its own."""
        self._continuous = False

    def poll(self) -> None:
        while self._pending and self._pending[0].done.query():
            slot = self._pending.popleft()
            first, self._ahead = self.totals.step + slot.gap + 1, self._ahead - slot.steps
            followed = b"\1" * slot.steps if slot.followed else b""
            steps = Steps.of(first, slot.names, slot.rows(), bytes([slot.mode]) * slot.steps, followed)
            steps = steps if slot.ended is None else replace(steps, time=slot.ended)
            self.totals = self.totals.after(steps)
            self._publish(steps)
            self.comparison.ran_as(slot.mode)
            if self._previous is not None:
                if slot.timed:
                    self._time(self._previous, slot)
                self._free.append(self._previous)
            self._previous = slot

    def drain(self) -> None:
        """Wait until every submitted step has been published."""
        self._wait_while(lambda: bool(self._pending))

    def finish(self) -> None:
        self.drain()
        self._close_window()
        self._continuous = False  # what comes now belongs to no step

    def _too_far_ahead(self) -> bool:
        ahead = self._ahead
        if not self._free or ahead > RUN_AHEAD_STEPS:
            return True
        if self.submitted <= EARLY_STEPS and ahead > FEW_STEPS and len(self._pending) > 1:
            return True
        limit = min(max(FEW_STEPS * self.step_seconds, LEAST_SECONDS), RUN_AHEAD_SECONDS)
        return len(self._pending) > 2 and not 0 < ahead * self.step_seconds < limit

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        self.poll()
        while condition():
            time.sleep(_NAP)  # leaves the GIL to the publisher, and is no CUDA sync
            self.poll()

    def _time(self, previous: _Slot, slot: _Slot) -> None:
        if slot.mode != self._window.mode:
            self._close_window()
        window = self._window
        wall = previous.done.elapsed_time(slot.done) / 1e3
        device = wall if slot.host is None else slot.begun.elapsed_time(slot.done) / 1e3
        self.step_seconds = device / slot.steps
        self.comparison.add(slot.steps, wall, slot.input_size)
        window.mode = slot.mode
        window.steps += slot.gap + slot.steps
        window.wall += wall
        window.device += device
        window.host += slot.host or 0.0
        window.data_wait += slot.data_wait
        if window.wall >= TIMING_SECONDS:
            self._close_window()

    def _close_window(self) -> None:
        window, self._window = self._window, _Window()
        if not window.steps:
            return
        detailed = window.host > 0
        self.timing = Timing(
            self.totals.step,
            "graph" if window.mode == StepMode.GRAPH else "eager",
            window.wall / window.steps,
            window.device / window.steps if detailed and self._cuda else None,
            window.data_wait / window.steps if detailed else None,
            window.host / window.steps if detailed else None,
            self._rank,
            self.comparison.times(),
        )
        self._publish(self.timing)

    def _event(self) -> Any:
        return torch.cuda.Event(enable_timing=True) if self._cuda else _HostEvent()
