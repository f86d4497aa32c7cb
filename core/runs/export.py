"""A run's steps as CSV, JSON lines or TensorBoard events."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from msgspec.structs import replace

from ..protocol import events as ev
from ..protocol.blocks import part
from ..protocol.history import Buckets, Series
from ..protocol.state import Totals
from .errors import RunError
from .journal_reader import JournalReader
from .replacing import replacing
from .step_times import StepTimes
from .summary import read_summary

_FIXED = ("step", *ev.STEP_COLUMNS, "mode")
_FORMULA_STARTS = ("=", "+", "-", "@")


class Record:
    """The steps of a journal that still stand: what a resume made void is left out."""

    def __init__(self, folder: Path, *, everything: bool = False) -> None:
        """With `everything`, rows also have their time and their validation."""
        self._folder, self._everything, summary = folder, everything, read_summary(folder)
        reader, names = JournalReader(folder), dict.fromkeys(ev.STEP_COLUMNS)
        # The last step that stands, for each stretch of the journal between two resumes.
        self._limits: list[float] = [math.inf]
        self._last = starts = 0
        self._bucketed = False
        self._validations: dict[int, ev.Validated] = {}  # by step
        # Steps that the run never reported: it began after them, or its script named a later one.
        unreported: list[range] = []
        for event in reader.read():
            if isinstance(event, ev.Started):
                starts += 1
            elif isinstance(event, ev.Rewound):
                self._limits = [*(min(limit, event.step) for limit in self._limits), math.inf]
                self._validations = {at: each for at, each in self._validations.items() if at <= event.step}
                unreported = [range(each.start, min(each.stop, event.step)) for each in unreported]
                if starts == 1:
                    unreported.append(range(self._last, event.step))
                self._last = event.step
            elif isinstance(event, ev.Steps):
                names |= dict.fromkeys(event.names)
                if event.first > self._last + 1 and not reader.damaged:
                    unreported.append(range(self._last, event.first - 1))
                self._last = event.last
            elif isinstance(event, Buckets):
                self._last, self._bucketed = Series.of(event).last, True
            elif isinstance(event, Totals):
                self._last = event.step
            elif isinstance(event, ev.Validated) and everything:
                earlier = self._validations.get(event.step, event).metrics
                self._validations[event.step] = replace(event, metrics=earlier | event.metrics)
        if summary.ended:  # a full disk can cost a journal its end
            self._last = max(self._last, summary.step)
        self._end, self._written = reader.position, 0
        self._expected = self._last - sum(map(len, unreported))
        self.metrics = tuple(names)[len(ev.STEP_COLUMNS) :]
        self._validated = tuple(dict.fromkeys(n for each in self._validations.values() for n in each.metrics))

    def events(self, *, timed: bool) -> Iterator[tuple[ev.Steps | ev.Validated, list[float]]]:
        """Each with, if `timed`, the time of each of its steps. That takes longer."""
        limits, clock = iter(self._limits), StepTimes()
        limit, self._written = next(limits), 0
        for event in JournalReader(self._folder).read(self._end, joined=not timed):
            if isinstance(event, ev.Rewound):
                limit = next(limits)
            elif isinstance(event, ev.Timing):
                clock.note(event)
            elif isinstance(event, ev.Steps) and event.first <= limit and event.modes:
                kept = event if event.last <= limit else part(event, 0, int(limit) - event.first + 1)
                self._written += len(kept.modes)
                yield kept, clock.of(event)[: len(kept.modes)].tolist() if timed else []
            elif isinstance(event, ev.Validated) and event.step <= limit:
                yield event, [event.time]

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """As the header has them; None for what a step did not report."""
        if not self._everything:
            yield from self._step_rows()
            return
        waiting = sorted(self._validations, reverse=True)
        for row in self._step_rows():
            while waiting and waiting[-1] <= row[0]:
                if (step := waiting.pop()) < row[0]:
                    yield self._validation_row(step)
            yield row + self._validation_cells(row[0])
        yield from map(self._validation_row, reversed(waiting))

    @property
    def header(self) -> list[str]:
        added = ["time", *(f"val/{name}" for name in self._validated)] if self._everything else []
        names = dict.fromkeys(_FIXED)
        for name in self.metrics:
            while name in names or name in added:
                name = f"metric_{name}"
            names[name] = None
        return [*names, *added]

    @property
    def gaps(self) -> str:
        """After an export: what it lacks and why, or nothing."""
        if self._written >= self._expected:
            return ""
        kept = "the journal kept only buckets of them (its size limit, journal.max_mb, or a full disk)"
        why = kept if self._bucketed else "that part of the journal is damaged or was never written"
        return f"{self._expected - self._written:,} of {self._expected:,} steps are left out: {why}"

    def _step_rows(self) -> Iterator[tuple[Any, ...]]:
        for steps, times in self.events(timed=self._everything):
            if isinstance(steps, ev.Steps):
                count = len(steps.modes)
                # Every float32 is exactly a double, and a double's repr reads back as itself.
                columns = dict(zip(steps.names, steps.rows.T.tolist(), strict=True))
                columns["skipped"] = [int(value != 0) for value in columns.get("skipped", [0] * count)]
                modes = np.where(np.frombuffer(steps.modes, "u1") == ev.StepMode.GRAPH, "graph", "eager")
                yield from zip(
                    range(steps.first, steps.last + 1),
                    *(columns.get(name, [None] * count) for name in ev.STEP_COLUMNS),
                    modes.tolist(),
                    *(columns.get(name, [None] * count) for name in self.metrics),
                    *([times] if self._everything else []),
                    strict=True,
                )

    def _validation_cells(self, step: int) -> tuple[float | None, ...]:
        metrics = self._validations[step].metrics if step in self._validations else {}
        return tuple(map(metrics.get, self._validated))

    def _validation_row(self, step: int) -> tuple[Any, ...]:
        """For a validation at a step that has no row, as one before the first."""
        blanks = [None] * (len(_FIXED) - 1 + len(self.metrics))
        return step, *blanks, self._validations[step].time, *self._validation_cells(step)


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity: they become the strings "nan", "inf" and "-inf", at any depth."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: strict(each) for key, each in value.items()}
    return [strict(each) for each in value] if isinstance(value, list | tuple) else value


def _cell(name: str) -> str:
    """A name that neither a terminal nor a spreadsheet will act on."""
    name = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in name)
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name


def write_csv(record: Record, out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, record.header))
    writer.writerows(record.rows())


def write_jsonl(record: Record, out: TextIO) -> None:
    header = record.header
    for row in record.rows():
        out.write(json.dumps(dict(zip(header, map(strict, row), strict=True))) + "\n")


def write_tensorboard(record: Record, folder: Path) -> None:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise RunError("this format needs TensorBoard: pip install 'cgtop[tensorboard]'") from None

    def write(step: int, time: float, values: dict[str, float]) -> None:
        event = Event(wall_time=time, step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())

    folder.mkdir(parents=True, exist_ok=True)
    # One fixed name: a second export replaces the first, and does not draw every point twice.
    with replacing(folder / "events.out.tfevents.0.cgtop") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for each, times in record.events(timed=True):
            if isinstance(each, ev.Validated):
                write(each.step, each.time, {f"val/{name}": value for name, value in each.metrics.items()})
            else:
                for step, (time, row) in enumerate(zip(times, each.rows.tolist(), strict=True), each.first):
                    write(step, time, dict(zip(each.names, row, strict=True)))
