"""The kernel profile of a few live steps."""

import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from msgspec.structs import replace
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from ..layers.kernel_owners import ModuleMarks
from ..layers.memory import eager_step_fits
from ..layers.tree import ModuleTree
from ..layers.watching import LayerWatch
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


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _stop(profiler: torch.profiler.profile, device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profiler.stop()
    # The tracer leaves during some later CUDA call. That must not be one in a capture, and the
    # process cannot end before it.
    for _ in range(10 if device.type == "cuda" else 0):
        time.sleep(0.01)
        _wait(device)


class KernelProfile:
    """Profiles from its making until `finish`, on the thread that trains. On the CPU it lists ops."""

    def __init__(self, device: torch.device, step: int, usual: Timing | None = None) -> None:
        """`usual` is the latest timing. Tracing slows launches, so the idle share is taken from that."""
        self._usual = usual
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
        if device.type == "cuda" and _cuda_version() >= (12, 6):  # earlier ones crash on graphs after it
            os.environ.setdefault("TEARDOWN_CUPTI", "1")  # or the tracer would slow the rest of the run
        self.device, self._first, self._replayed = device, step, False
        # Tracing host ops as well would slow an eager step, and overstate how long the GPU idles.
        activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
        self._profiler = torch.profiler.profile(activities=[activity], acc_events=True)
        _wait(self.device)
        self._profiler.start()
        self._start = time.perf_counter()

    def due(self, step: int, mode: StepMode) -> bool:
        """Call after each launch, with how it ran."""
        self._replayed = mode == StepMode.GRAPH
        return step - self._first >= STEPS

    def abandon(self) -> None:
        _stop(self._profiler, self.device)

    def finish(self, step: int, folder: Path | None) -> Profiled:
        _wait(self.device)
        seconds = time.perf_counter() - self._start
        _stop(self._profiler, self.device)
        cuda, steps = self.device.type == "cuda", step - self._first
        events = [
            event
            for event in self._profiler.events()
            if (event.device_type == DeviceType.CUDA if cuda else event.name.startswith("aten::"))
            and not event.is_user_annotation
        ]
        by_name = defaultdict(list)
        for event in events:
            by_name[event.name].append(event.time_range.elapsed_us() if cuda else event.self_cpu_time_total)
        self.kernels = kernels = [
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


class MarkedStep:
    """Traces one eager step, the host's side too, to learn which module launches which kernel."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.marks = device, ModuleMarks()
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
        self._profiler = torch.profiler.profile(activities=activities, acc_events=True)
        self._profiler.start()

    def stop(self) -> None:
        _wait(self._device)
        _stop(self._profiler, self._device)

    def explain(self, profiled: Profiled, kernels: list[Kernel], tree: ModuleTree) -> Profiled:
        tree = tree.with_models(self.marks.outermost, ())
        modules, rest = self.marks.times(self._profiler.events(), kernels, tree, self._device.type == "cuda")
        return replace(profiled, modules=modules, elsewhere=rest)


class Profiler:
    """A run's profiles: one at a time, each after an `ask`."""

    def __init__(
        self, phase: Callable[[str], AbstractContextManager[None]], sink: Sink | None, layers: LayerWatch
    ) -> None:
        self._phase, self._sink, self._layers = phase, sink, layers
        self._running: KernelProfile | None = None
        self._unsent: tuple[Profiled, KernelProfile] | None = None  # until its marked step has run
        self._marked: MarkedStep | None = None
        self._wanted = False
        self.active = False  # one is wanted or running

    def ask(self) -> None:
        self._wanted = self.active = True

    @property
    def waiting(self) -> bool:
        return self._wanted and self._running is None and self._unsent is None

    def start(self, device: torch.device, step: int, usual: Timing | None) -> None:
        with self._phase("profiling"):
            self._wanted, self._running = False, KernelProfile(device, step, usual)
        self._layers.resting = True

    def finish_if_due(self, step: int, mode: StepMode, done: int) -> None:
        """Call after each launch, with how it ran. `done` takes in a step whose row is still open."""
        if self._running is not None and self._running.due(step, mode):
            profile, self._running, self._layers.resting = self._running, None, False
            with self._phase("profiling"):
                self._unsent = profile.finish(step, self._sink.folder if self._sink else None), profile
            layers = self._layers
            if layers.on and not layers.holder.wanted and eager_step_fits(profile.device):
                self._marked = MarkedStep(profile.device)
                layers.holder.visit(done, self._marked.marks.around, partial(self._marked_step_ended, done))
                layers.holder.apply()
        if self._marked is None:
            self._send()

    def abandon(self) -> None:
        profile, self._running = self._running, None
        if profile is not None:
            profile.abandon()
        if self._marked is not None:
            self._layers.holder.leave(None)
        self._send()

    def _marked_step_ended(self, before: int, step: int, seconds: float) -> None:
        marked, self._marked = self._marked, None
        assert marked is not None and self._unsent is not None
        with self._phase("profiling") if step > before else nullcontext():
            marked.stop()
            if step > before:
                profiled, profile = self._unsent
                self._unsent = marked.explain(profiled, profile.kernels, self._layers.tree), profile

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, None
        self.active = self._wanted or self._running is not None
        if unsent is not None and self._sink is not None:
            self._sink.publish(unsent[0])
