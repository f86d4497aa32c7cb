"""The kernel profile of a few live steps."""

import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from ..protocol.driver import Sink
from ..protocol.events import Kernel, Profiled, StepMode, Timing

STEPS = 8  # at least; a launch is never split
TOP = 20


def _busy(spans: list[tuple[float, float]]) -> float:
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0").split(".")))


class KernelProfile:
    """Profiles from its making until `finish`, on the thread that trains. On the CPU it lists ops."""

    def __init__(self, device: torch.device, step: int, usual: Timing | None = None) -> None:
        """`usual` is the latest timing. Tracing slows launches, so the idle share is taken from that."""
        self._usual = usual
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
        if device.type == "cuda" and _cuda_version() >= (12, 6):  # earlier ones crash on graphs after it
            os.environ.setdefault("TEARDOWN_CUPTI", "1")  # or the tracer would slow the rest of the run
        self._device, self._first, self._replayed = device, step, False
        # Tracing host ops as well would slow an eager step, and overstate how long the GPU idles.
        activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
        self._profiler = torch.profiler.profile(activities=[activity], acc_events=True)
        self._wait()
        self._profiler.start()
        self._start = time.perf_counter()

    def due(self, step: int, mode: StepMode) -> bool:
        """Call after each launch, with how it ran."""
        self._replayed = mode == StepMode.GRAPH
        return step - self._first >= STEPS

    def abandon(self) -> None:
        self._stop()

    def finish(self, step: int, folder: Path | None) -> Profiled:
        self._wait()
        seconds = time.perf_counter() - self._start
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._stop()
        cuda, steps = self._device.type == "cuda", step - self._first
        events = [
            event
            for event in self._profiler.events()
            if (event.device_type == DeviceType.CUDA if cuda else event.name.startswith("aten::"))
            and not event.is_user_annotation
        ]
        by_name = defaultdict(list)
        for event in events:
            by_name[event.name].append(event.time_range.elapsed_us() if cuda else event.self_cpu_time_total)
        kernels = [
            Kernel(name, sum(times) / 1e6 / steps, len(times) / steps) for name, times in by_name.items()
        ]
        label: Literal["graph", "eager"] = "graph" if self._replayed else "eager"
        idle = None
        if cuda and events:
            spans = [(event.time_range.start, event.time_range.end) for event in events]
            whole = max(end for _, end in spans) - min(start for start, _ in spans)
            usual = self._usual
            seconds = usual.wall * steps if usual and usual.mode == label else whole / 1e6
            idle = max(0.0, 1 - _busy(spans) / 1e6 / seconds)
        top = tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)[:TOP])
        trace = self._save(folder, f"trace-{label}-{step}.json")
        return Profiled(step, label, steps, seconds / steps, len(events) / steps, idle, top, trace)

    def _save(self, folder: Path | None, name: str) -> str:
        if folder is None:
            return ""
        try:
            self._profiler.export_chrome_trace(str(folder / name))
        except (OSError, RuntimeError):
            return ""
        return str(folder / name)

    def _stop(self) -> None:
        self._profiler.stop()
        # The tracer leaves during some later CUDA call. That must not be one in a capture, and the
        # process cannot end before it.
        for _ in range(10 if self._device.type == "cuda" else 0):
            time.sleep(0.01)
            self._wait()

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


class Profiler:
    """A run's profiles: one at a time, each after an `ask`."""

    def __init__(self, phase: Callable[[str], AbstractContextManager[None]], sink: Sink | None) -> None:
        self._phase, self._sink = phase, sink
        self._running: KernelProfile | None = None
        self._wanted = False
        self.active = False  # one is wanted or running

    def ask(self) -> None:
        self._wanted = self.active = True

    @property
    def waiting(self) -> bool:
        return self._wanted and self._running is None

    def start(self, device: torch.device, step: int, usual: Timing | None) -> None:
        with self._phase("profiling"):
            self._wanted, self._running = False, KernelProfile(device, step, usual)

    def finish_if_due(self, step: int, mode: StepMode) -> None:
        """Call after each launch, with how it ran."""
        if self._running is None or not self._running.due(step, mode):
            return
        profile, self._running, self.active = self._running, None, self._wanted
        with self._phase("profiling"):
            profiled = profile.finish(step, self._sink.folder if self._sink else None)
            if self._sink is not None:
                self._sink.publish(profiled)

    def abandon(self) -> None:
        profile, self._running = self._running, None
        if profile is not None:
            profile.abandon()
