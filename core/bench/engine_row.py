"""The real engine as a row: fresh data, every metric, a journal and a socket."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from ..config.errors import ConfigError
from ..config.schema import Config, Place
from ..launch.from_config import launch
from ..protocol import events as ev
from ..protocol.commands import Action, Command
from ..runs.serving.host import RunHost
from .results import CHECKED_STEPS, CannotRun, Prepared, RowTotals

_QUIET = 0.5  # seconds with no capture after which the engine counts as tuned
_MOST_TUNING = 20.0
_FEWEST_ARRIVALS = 4
_ATTEMPTS = 3


class _Tap:
    """Passes events on to the run's host, and notes when each launch's results arrived."""

    def __init__(self, host: RunHost) -> None:
        self.host = host
        self.folder: Path | None = host.folder
        self.arrivals: list[tuple[float, ev.Steps]] = []
        self.losses: list[float] = []
        self.captures: list[ev.Captured] = []
        self.timings: list[ev.Timing] = []
        self.phases: list[ev.Phase] = []
        self.status = ev.StatusChanged("starting")
        self.fallback = ""
        self.profile: ev.Profiled | None = None
        self.changed = threading.Event()

    def publish(self, event: ev.Event) -> None:
        if isinstance(event, ev.Steps):
            self.arrivals.append((time.perf_counter(), event))
            if len(self.losses) < CHECKED_STEPS:
                self.losses += event.rows[:, event.names.index("loss")].tolist()
        elif isinstance(event, ev.Timing):
            self.timings.append(event)
        elif isinstance(event, ev.Captured):
            self.captures.append(event)
        elif isinstance(event, ev.Phase):
            self.phases.append(event)
        elif isinstance(event, ev.ModeChanged):
            self.fallback = event.fallback
        elif isinstance(event, ev.Profiled):
            self.profile = event
        elif isinstance(event, ev.StatusChanged):
            self.status = event
            self.changed.set()
        self.host.publish(event)

    def flush(self) -> None:
        self.host.flush()


class EngineRow:
    def __init__(self, name: str, config: Config, device: torch.device) -> None:
        mode = "eager" if name == "cgtop-eager" else "graph"
        self._config = replace(config, mode=mode, compile=name == "cgtop-compile")  # type: ignore[arg-type]
        self._device = device
        self._tap = _Tap(RunHost.create(name, str(config.path)))
        self._driver = launch(self._config, self._tap)
        self._tap.host.on_command = self._driver.send
        self._timed_modes = bytearray()
        self._data_waits: list[float] = []

    def prepare(self) -> Prepared:
        tap = self._tap
        self._driver.start()
        self._wait_for(lambda: len(tap.losses) >= CHECKED_STEPS)
        deadline = time.monotonic() + _MOST_TUNING
        while not self._run_undisturbed(_QUIET) and time.monotonic() < deadline:
            pass
        self._command("pause", "paused")
        cuda = self._device.type == "cuda"
        draws_random = cuda and torch.cuda.default_generators[self._device.index].get_offset() > 0
        return Prepared(tuple(tap.losses[:CHECKED_STEPS]), draws_random, str(tap.folder))

    def time(self, row: str, settle: float, seconds: float) -> float:
        """The slope of arrival time over step, strictly between resume and pause, so neither edge counts."""
        tap = self._tap
        self._command("resume", "running")
        self._run_undisturbed(settle)
        for _ in range(_ATTEMPTS):
            if self._run_undisturbed(seconds):
                break
        arrivals, timings = list(tap.arrivals), list(tap.timings)
        self._command("pause", "paused")
        self._timed_modes += b"".join(steps.modes for _, steps in arrivals)
        self._data_waits += [timing.data_wait for timing in timings if timing.data_wait is not None]
        times, steps = np.array([(at, steps.last) for at, steps in arrivals]).T
        return float(np.polyfit(steps - steps[0], times - times[0], 1)[0])

    def totals(self) -> RowTotals:
        tap = self._tap
        compile_seconds = sum(
            after.time - phase.time
            for phase, after in zip(tap.phases, tap.phases[1:], strict=False)
            if phase.name in ("compiling", "warmup")
        )
        replayed = self._timed_modes.count(ev.StepMode.GRAPH) / len(self._timed_modes)
        return RowTotals(
            capture_seconds=sum(capture.seconds for capture in tap.captures) or None,
            compile_seconds=compile_seconds if self._config.compile else None,
            replayed=replayed,
            data_wait=median(self._data_waits) if self._data_waits else None,
            note=f"replayed {replayed:.0%} of its steps. {tap.fallback}".strip()
            if replayed < 1 and self._config.mode == "graph"
            else "",
        )

    def kernels(self, rows: list[str]) -> dict[str, float]:
        self._command("resume", "running")
        self._driver.send(Command("profile"))
        self._wait_for(lambda: self._tap.profile is not None)
        self._command("pause", "paused")
        assert self._tap.profile is not None
        return dict.fromkeys(rows, self._tap.profile.kernels_per_step)

    def _run_undisturbed(self, seconds: float) -> bool:
        """Collect arrivals afresh for at least `seconds`. False if a capture fell among them."""
        tap, captures = self._tap, len(self._tap.captures)
        tap.arrivals, tap.timings = [], []
        time.sleep(seconds)  # one sleep: polling would take the GIL from the engine
        self._wait_for(lambda: len(tap.arrivals) >= _FEWEST_ARRIVALS)
        return len(tap.captures) == captures

    def _command(self, action: Action, status: ev.Status) -> None:
        self._driver.send(Command(action))
        self._wait_for(lambda: self._tap.status.status == status)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        tap = self._tap
        while not condition():
            if tap.status.bad_config:
                raise ConfigError(Place(), tap.status.cause)
            if tap.status.status in ev.ENDED:
                raise CannotRun(tap.status.cause or f"training ended by itself ({tap.status.status})")
            tap.changed.wait(0.05)
            tap.changed.clear()
