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
from ..protocol.events import Kernel, Message, Profiled, StepMode, Timing

STEPS = 8  # at least; a launch is never split
TOP = 20
TRIES = 3  # of each trace: on a busy machine, CUDA's tracer now and then gives no kernels
_TEARDOWN = "TEARDOWN_CUPTI"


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


def _stop(profiler: torch.profiler.profile, device: torch.device, last: bool = True) -> None:
    """CUDA's tracer stays unless this is the `last` trace: it leaves late, and would end the next one."""
    wanted = None if last else os.environ.get(_TEARDOWN)
    if wanted is not None:
        os.environ[_TEARDOWN] = "0"
    try:
        with warnings.catch_warnings(action="ignore"):
            profiler.stop()
    finally:
        if wanted is not None:
            os.environ[_TEARDOWN] = wanted
    # The tracer leaves during some later CUDA call. That must not be one in a capture, and the
    # process cannot end before it.
    for _ in range(10 if last and device.type == "cuda" else 0):
        time.sleep(0.01)
        _wait(device)


class KernelProfile:
    """Profiles from its making until `finish`, on the thread that trains. On the CPU it lists ops."""

    def __init__(self, device: torch.device, step: int, usual: Timing | None = None) -> None:
        """`usual` is the latest timing. Tracing slows launches, so the idle share is taken from that."""
        self.usual = usual
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
        if device.type == "cuda" and _cuda_version() >= (12, 6):  # earlier ones crash on graphs after it
            os.environ.setdefault(_TEARDOWN, "1")  # or the tracer would slow the rest of the run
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

    def finish(self, step: int, folder: Path | None, last: bool = True) -> Profiled:
        """Unless it is the `last`, another trace must follow."""
        _wait(self.device)
        seconds = time.perf_counter() - self._start
        _stop(self._profiler, self.device, last)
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
            usual = self.usual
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

    @property
    def is_empty(self) -> bool:
        events = self._profiler.events()
        return not (any(each.kernels for each in events) if self._device.type == "cuda" else events)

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
        self._wanted = self._marks_again = False
        self._tries = 0  # of the trace that is under way
        self.active = False  # one is wanted or running

    def ask(self) -> None:
        self._wanted = self.active = True

    @property
    def waiting(self) -> bool:
        return self._wanted and self._running is None and self._unsent is None

    def start(self, device: torch.device, step: int, usual: Timing | None) -> None:
        with self._phase("profiling"):
            self._wanted, self._running = False, KernelProfile(device, step, usual)
        self._tries = 1
        self._layers.resting = True

    def finish_if_due(self, step: int, mode: StepMode, done: int) -> None:
        """Call after each launch, with how it ran. `done` takes in a step whose row is still open."""
        if self._running is not None and self._running.due(step, mode):
            self._finish(self._running, step, done)
        elif self._marks_again:
            self._mark(done)
        if self._marked is None:
            self._send()

    def abandon(self) -> None:
        profile, self._running = self._running, None
        if profile is not None:
            profile.abandon()
        if self._marked is not None:
            self._layers.holder.leave(None)
        self._send()

    def _finish(self, profile: KernelProfile, step: int, done: int) -> None:
        self._running = None
        with self._phase("profiling"):
            obstacle = self._obstacle(profile.device)
            profiled = profile.finish(step, self._sink.folder if self._sink else None, last=bool(obstacle))
            if not profile.kernels and self._tries < TRIES:
                self._running, self._tries = (
                    KernelProfile(profile.device, step, profile.usual),
                    self._tries + 1,
                )
                return
        self._unsent, self._tries, self._layers.resting = (profiled, profile), 0, False
        self._mark(done, obstacle)

    def _obstacle(self, device: torch.device) -> str:
        """To a marked step."""
        if not self._layers.on:
            return "no model's layers are being watched"
        if self._layers.holder.wanted:
            return "a step was being looked at for another reason. Profile again"
        return "" if eager_step_fits(device) else "an eager step would not fit beside the graphs"

    def _mark(self, done: int, obstacle: str | None = None) -> None:
        assert self._unsent is not None
        device, holder = self._unsent[1].device, self._layers.holder
        self._marks_again, self._tries = False, self._tries + 1
        if obstacle := self._obstacle(device) if obstacle is None else obstacle:
            self._no_modules(obstacle)
            return
        self._marked = MarkedStep(device)
        holder.visit(done, self._marked.marks.around, partial(self._marked_step_ended, done))
        holder.apply()

    def _marked_step_ended(self, before: int, step: int, seconds: float) -> None:
        marked, self._marked = self._marked, None
        assert marked is not None and self._unsent is not None
        with self._phase("profiling") if step > before else nullcontext():
            marked.stop()
            if step <= before:
                self._no_modules("the run ended first")
                return
            profiled, profile = self._unsent
            if profile.kernels and not marked.is_empty:
                self._unsent = marked.explain(profiled, profile.kernels, self._layers.tree), profile
                if not self._unsent[0].modules:
                    self._no_modules("no module's call launched any of its kernels")
            elif profile.kernels and self._tries < TRIES:
                self._marks_again = True
            else:
                self._no_modules("the tracer gave no kernels. Another profiler may be using it")

    def _no_modules(self, why: str) -> None:
        if self._sink is not None:
            self._sink.publish(Message(f"The profile has no time by module: {why}.", "warning"))

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, None
        if self._marks_again:
            self._marks_again = False
            self._no_modules("the run ended first")
        self.active = self._wanted or self._running is not None
        if unsent is not None and self._sink is not None:
            self._sink.publish(unsent[0])
