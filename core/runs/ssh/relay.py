"""The far end of an ssh link: a run's feed on stdout, thinned to a few kB a second; requests on stdin."""

import os
import select
import time
from pathlib import Path

import numpy as np

from ...protocol import events as ev
from ...protocol.blocks import BARRIERS, coalesce
from ...protocol.commands import Command
from ...protocol.excerpts import Query
from ...protocol.frames import PREAMBLE, Decoder, encode
from ...protocol.history import Buckets, Series
from ...protocol.state import Heartbeat, Reset, Standing, Totals
from ..local import LocalFeed

_PERIOD = 0.25  # seconds between two sendings of steps
_STEP_BYTES = 1500  # in each
_OUTPUT_RATE, _OUTPUT_BURST = 5_000, 100_000  # bytes a second, and at once
_LINE_OVERHEAD = 60


class Thinner:
    """Holds steps and readings back, and gives them out as few. Extremes and totals stay exact."""

    def __init__(self) -> None:
        self._steps: list[ev.Steps | Buckets] = []
        self._readings: dict[tuple[object, ...], ev.Event] = {}
        self._totals = Totals()
        self._in_history = False
        self._allowance, self._dropped = float(_OUTPUT_BURST), 0

    def add(self, event: ev.Event) -> list[ev.Event]:
        """What to send now."""
        match event:
            case Reset():
                self._steps, self._readings, self._in_history = [], {}, True
            case Standing():
                self._totals, self._in_history = event.totals, False
            case _ if self._in_history:
                pass
            case ev.Steps() | Buckets():
                self._steps.append(event)
                self._totals = self._totals.after(event) if isinstance(event, ev.Steps) else self._totals
                return []
            case Totals():
                self._totals = event
                return []
            case ev.Timing() | ev.Machine():
                self._readings[event.rank, getattr(event, "mode", None)] = event
                return []
            case ev.Output():
                cost = len(event.text.encode()) + _LINE_OVERHEAD
                if cost > self._allowance:
                    self._dropped += 1
                    return []
                self._allowance -= cost
            case _ if isinstance(event, BARRIERS):
                held = self.release_steps()
                if isinstance(event, ev.Rewound):
                    self._totals = self._totals.rewound(event)
                return [*held, *self.release_readings(0), event]
        return [event]

    def release_steps(self) -> list[ev.Event]:
        held, self._steps = self._steps, []
        if all(isinstance(each, ev.Steps) for each in held):
            blocks = coalesce(held)
            if sum(len(encode(block)) for block in blocks) <= _STEP_BYTES:
                return blocks
        series = Series.joined([Series.of(each) for each in held])
        count = max(1, _STEP_BYTES // series.records.itemsize)
        merged = series.merged(np.arange(len(series)) * count // len(series))
        return [merged.to_event(self._totals.time), self._totals]

    def release_readings(self, seconds_passed: float) -> list[ev.Event]:
        events, self._readings = list(self._readings.values()), {}
        self._allowance = min(_OUTPUT_BURST, self._allowance + _OUTPUT_RATE * seconds_passed)
        if self._dropped:
            events.append(ev.Message(f"{self._dropped:,} printed lines left out; `cgtop logs` has them"))
            self._dropped = 0
        return events


def relay(folder: Path) -> None:
    """Until stdin ends, which is how sshd says that the viewer has gone."""
    feed, thinner, decoder = LocalFeed(folder), Thinner(), Decoder()
    link, steps_sent, beat_sent, greeting = None, 0.0, time.monotonic(), PREAMBLE
    with open(1, "wb", closefd=False) as out:
        while True:
            now, current = time.monotonic(), feed.link  # read first: `ended` must follow the last events
            events = [kept for event in feed.poll() for kept in thinner.add(event)]
            if now - steps_sent >= _PERIOD:
                events, steps_sent = events + thinner.release_steps(), now
            if now - beat_sent >= 1 or current != link:
                events += thinner.release_readings(now - beat_sent)
                events.append(Heartbeat(current.state, current.detail, str(folder), answers_queries=True))
                link, beat_sent = current, now
            out.write(greeting + b"".join(map(encode, events)))
            out.flush()
            greeting = b""
            if select.select([0], [], [], 0.05)[0]:
                if not (data := os.read(0, 1 << 16)):
                    return
                for frame in decoder.feed(data):
                    if isinstance(frame, Command):
                        feed.send(frame)
                    elif isinstance(frame, Query):
                        feed.ask(frame)
