"""Any stretch of steps out of a journal, without reading the rest.

Between two resumes a journal's steps only rise, and a decoder finds the next frame from any byte. So
bisection needs no index, and works on journals of every version.
"""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..protocol import events as ev
from ..protocol.blocks import gathered
from ..protocol.excerpts import MOST_BUCKETS, Excerpt, Purpose, Query
from ..protocol.frames import Decoder
from ..protocol.history import Buckets, Series
from .folder import JOURNAL

_SMALL_READ, _LARGE_READ = 4 << 10, 1 << 20
_REWOUND = b"\xa4type\xa7rewound"  # as msgpack spells the tag
_AROUND_TAG = 16, 256  # bytes before it, and in all, that hold its frame
_PROBES = 128  # for a clock: over the whole run, and again over the steps asked for

Block = ev.Steps | Buckets
Work = Generator[None, None, Excerpt]  # it yields wherever another query may have a turn


@dataclass(frozen=True)
class _Stretch:
    """Bytes of the journal that one process wrote, and which of their steps still stand."""

    start: int
    end: int
    after: int
    limit: float
    began: float | None  # the time; None for the first, which does not start with a Rewound


class JournalSearch:
    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._resumes: dict[int, ev.Rewound] = {}  # by place
        self._scanned = 0
        self._readings: dict[int, tuple[int, float]] = {}  # by place: the next block's last step and time

    def answer(self, query: Query) -> Work:
        try:
            # Opened each time: NFS shows another host's writes only on open.
            with open(self._path, "rb", buffering=0) as file:
                stretches = self._stretches(file)
                read = self._clock if query.purpose == "clock" else self._steps
                return (yield from read(file, stretches, query))
        except OSError as error:
            return Excerpt(query, problem=f"cannot read {self._path}: {error.strerror}")

    def _stretches(self, file: BinaryIO) -> list[_Stretch]:
        size, (before, around) = os.fstat(file.fileno()).st_size, _AROUND_TAG
        if size < self._scanned:  # a resume cut off a torn tail
            self._resumes, self._scanned, self._readings = {}, 0, {}
        for start in range(max(self._scanned - around, 0), size, _LARGE_READ):
            data, at = os.pread(file.fileno(), _LARGE_READ + len(_REWOUND), start), -1
            while (at := data.find(_REWOUND, at + 1)) >= 0:
                match Decoder().events(os.pread(file.fileno(), around, max(start + at - before, 0))):
                    case [ev.Rewound() as resume, *_]:
                        self._resumes[start + at] = resume
        self._scanned = size
        stretches, end, limit = [], size, math.inf
        for place, resume in sorted(self._resumes.items(), reverse=True):
            stretches.append(_Stretch(place, end, resume.step, limit, resume.time))
            end, limit = place, min(limit, resume.step)
        stretches.append(_Stretch(0, end, 0, limit, None))
        return [each for each in reversed(stretches) if each.after < each.limit]

    def _steps(self, file: BinaryIO, stretches: list[_Stretch], query: Query) -> Work:
        width = max(query.width, -((query.first - query.last - 1) // MOST_BUCKETS), 1)
        parts = []
        for stretch in stretches:
            first, last = max(query.first, stretch.after + 1), int(min(query.last, stretch.limit))
            if first > last:
                continue
            for blocks in _blocks(file, _place_of(file, stretch, first), stretch.end):
                parts.append(gathered(blocks, first, last, width))
                if _last_step(blocks[-1]) >= last:
                    break
                yield
        series = Series.joined([Series.empty(), *parts]).in_buckets_of(width)
        return Excerpt(query, series.to_event() if len(series) else None)

    def _clock(self, file: BinaryIO, stretches: list[_Stretch], query: Query) -> Work:
        """The time between a process's last standing step and the next process is left out."""
        points, elapsed, origin = [(0.0, 0.0)], 0.0, 0.0
        if len(self._readings) > 100 * _PROBES:
            self._readings.clear()
        for stretch in stretches:
            low, high, end = (
                _place_of(file, stretch, step) for step in (query.first, query.last, stretch.limit)
            )
            places = {stretch.start, low, high, end}
            places |= {*_spread(stretch.start, end, self._scanned), *_spread(low, high, high - low)}
            readings = {(_last_step(each), each.time) for each in _near(file, end, stretch.end)}
            for place in places:
                if place not in self._readings and (blocks := _near(file, place, stretch.end)):
                    self._readings[place] = _last_step(blocks[0]), blocks[0].time
                    yield
            readings |= {self._readings[place] for place in places & self._readings.keys()}
            if high - low < _PROBES * _SMALL_READ:  # few enough to take every one
                near = _blocks(file, low, min(high + 2 * _SMALL_READ, stretch.end))
                readings |= {(_last_step(each), each.time) for blocks in near for each in blocks}
            origin = (stretch.began or _beginning(file)) - elapsed
            steps, times = np.array([(stretch.after, origin + elapsed), *sorted(readings)]).T
            # A clock may be set back.
            seconds = np.maximum.accumulate(times - origin)
            last = min(stretch.limit, steps[-1])
            kept = np.flatnonzero((steps > stretch.after) & (steps < last))
            kept = kept[:: len(kept) // (4 * _PROBES) + 1]
            elapsed = float(np.interp(last, steps, seconds))
            points += [*zip(steps[kept], seconds[kept], strict=True), (last, elapsed)]
        return Excerpt(query, clock=np.array(points, "<f8").tobytes(), origin=origin)


def _spread(start: int, end: int, whole: int) -> range:
    """Places at a power of two apart, so that most stay the same as the journal grows."""
    stride = max(1 << (whole // _PROBES).bit_length(), _SMALL_READ)
    return range(start + -start % stride, end, stride)


def _events(file: BinaryIO, start: int, end: int) -> Iterator[list[ev.Event]]:
    """The frames that lie wholly between two bytes. Reads start small, since a probe wants only one."""
    decoder, size = Decoder(), _SMALL_READ
    while start < end and (data := os.pread(file.fileno(), min(size, end - start), start)):
        yield decoder.events(data)
        start, size = start + len(data), min(2 * size, _LARGE_READ)


def _blocks(file: BinaryIO, start: int, end: int) -> Iterator[list[Block]]:
    for events in _events(file, start, end):
        if blocks := [event for event in events if isinstance(event, Block)]:
            yield blocks


def _near(file: BinaryIO, start: int, end: int) -> list[Block]:
    return next(_blocks(file, start, end), [])


def _place_of(file: BinaryIO, stretch: _Stretch, step: float) -> int:
    """A byte shortly before the block that holds `step`."""
    low, high = stretch.start, stretch.end
    while high - low > _SMALL_READ // 8:
        middle = (low + high) // 2
        blocks = _near(file, middle, stretch.end)
        low, high = (middle, high) if blocks and _first_step(blocks[0]) <= step else (low, middle)
    return low


def _first_step(block: Block) -> int:
    return block.first if isinstance(block, ev.Steps) else int(Series.of(block).records["first"][0])


def _last_step(block: Block) -> int:
    return block.last if isinstance(block, ev.Steps) else Series.of(block).last


def _beginning(file: BinaryIO) -> float:
    """When the run was ready for its first step."""
    began = 0.0
    for events in _events(file, 0, os.fstat(file.fileno()).st_size):
        for event in events:
            if isinstance(event, Block):
                return began or event.time
            if isinstance(event, ev.Started | ev.Setup):
                began = event.time
    return began


class Searcher:
    """Answers queries in a thread that lasts while there are any. They take turns, so none waits long."""

    def __init__(self, folder: Path, deliver: Callable[[Excerpt], None], closed: threading.Event) -> None:
        self._search, self._deliver, self._closed = JournalSearch(folder), deliver, closed
        self._lock = threading.Lock()
        self._open: dict[Purpose, Work] = {}
        self._working = False

    def ask(self, query: Query) -> None:
        with self._lock:
            self._open[query.purpose] = self._search.answer(query)
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name="cgtop-search", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._open or self._closed.is_set():
                    self._working = False
                    return
                turns = list(self._open.items())
            for purpose, work in turns:
                try:
                    next(work)
                except StopIteration as done:
                    self._deliver(done.value)
                    with self._lock:
                        if self._open[purpose] is work:
                            del self._open[purpose]
