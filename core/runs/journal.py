"""Writing the journal: every step exactly, until the size limit or the disk says otherwise."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..protocol import events as ev
from ..protocol.blocks import BARRIERS, part
from ..protocol.frames import PREAMBLE, Covers, encode
from ..protocol.history import Series
from ..protocol.state import RunState, Totals
from .folder import JOURNAL, STATE

_BACKLOG_LIMIT = 16 << 20  # kept in memory while the disk is full
_STATE_EVERY = 4 << 20  # journal bytes; opening a run reads no more than this beyond the state file
_READING_EVERY = 2.0  # seconds between two Timing or Machine events of one kind
_DISPENSABLE = (ev.Timing, ev.Machine, ev.Output, ev.Phase, ev.LayerSample, ev.MemorySplit)  # past the limit
_BUCKET_EVERY = 10.0  # seconds, past the limit


class JournalWriter:
    """Appends from byte `size` on; anything after that is a torn tail. A failed write never raises."""

    def __init__(self, folder: Path, size: int, max_mb: float, warn: Callable[[str], None]) -> None:
        self._folder, self._max_mb, self._warn = folder, max_mb, warn
        self._file = os.open(folder / JOURNAL, os.O_WRONLY)
        os.ftruncate(self._file, size)
        self._size = self._state_size = size
        self._backlog = bytearray(b"" if size else PREAMBLE)
        self._full = self._failing = False
        self._readings: dict[tuple[object, ...], float] = {}
        self._bucket: tuple[Series, Totals] | None = None
        self._bucket_due = 0.0

    def add(self, event: ev.Event, before: Totals) -> None:
        """`before` holds the totals up to this event."""
        if isinstance(event, ev.Steps):
            self._add_steps(event, before)
        elif isinstance(event, ev.Redrawn):
            pass  # the line is kept once it has ended
        elif isinstance(event, _DISPENSABLE) and not getattr(event, "exhausted", False):
            if self._room() > 0 and not self._is_too_soon(event):
                self._backlog += encode(event)
        else:
            if isinstance(event, (*BARRIERS, ev.Checkpointed)):
                self._close_bucket()
            self._backlog += encode(event)

    def write(self, state: RunState, *, sync: bool = False, last: bool = False) -> None:
        """Write what was added. `state` is the fold of all of it."""
        if sync or last or time.monotonic() > self._bucket_due:
            self._close_bucket()
        try:
            while self._backlog:
                written = os.pwrite(self._file, self._backlog, self._size)
                self._size += written
                del self._backlog[:written]
            if sync or last:
                os.fsync(self._file)
        except OSError as error:
            if not self._failing:
                self._warn(f"cannot write the journal in {self._folder}: {error.strerror}. Training goes on.")
            self._failing = True
            return
        self._failing = False
        if last or self._size - self._state_size > _STATE_EVERY:
            self._close_bucket()
            if not self._backlog:
                self._store(state)

    def close(self) -> None:
        os.close(self._file)

    def _room(self) -> int:
        room = int(self._max_mb * 1e6) - self._size - len(self._backlog)
        if room <= 0:
            self._reach_limit()
        return 0 if self._full or (self._failing and len(self._backlog) > _BACKLOG_LIMIT) else room

    def _reach_limit(self) -> None:
        if not self._full:
            self._full = True
            self._warn(
                f"the journal reached its size limit of {self._max_mb:g} MB (journal.max_mb). From here on "
                "it keeps buckets (min, mean, max) instead of single steps, and no printed lines."
            )

    def _is_too_soon(self, event: ev.Event) -> bool:
        if not isinstance(event, ev.Timing | ev.Machine):
            return False
        kind = (event.rank, event.mode if isinstance(event, ev.Timing) else None)
        if abs(event.time - self._readings.get(kind, 0.0)) < _READING_EVERY:
            return True
        self._readings[kind] = event.time
        return False

    def _add_steps(self, steps: ev.Steps, before: Totals) -> None:
        room, count = self._room(), len(steps.modes)
        fitting = min(count, room // (4 * len(steps.names) + 1))
        if fitting:
            self._close_bucket()
            self._backlog += encode(steps if fitting == count else part(steps, 0, fitting))
        if fitting == count:
            return
        if room:
            self._reach_limit()
        series = Series.coarse(part(steps, fitting, count), 1 << 31)
        if self._bucket:
            series = Series.joined([self._bucket[0], series])
        else:
            self._bucket_due = time.monotonic() + _BUCKET_EVERY
        self._bucket = series.merged(np.zeros(len(series))), before.after(steps)

    def _close_bucket(self) -> None:
        if self._bucket:
            series, totals = self._bucket
            self._backlog += encode(series.to_event(totals.time)) + encode(totals)
            self._bucket = None

    def _store(self, state: RunState) -> None:
        self._state_size = self._size
        draft = self._folder / f"{STATE}.new"
        try:
            draft.touch(0o600)
            draft.write_bytes(b"".join([PREAMBLE, *map(encode, state.replay()), encode(Covers(self._size))]))
            draft.replace(self._folder / STATE)
        except OSError:  # the run then opens more slowly, and nothing is lost
            with suppress(OSError):
                draft.unlink()
