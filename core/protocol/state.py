"""The one state that every viewer folds events into, for live, remote and finished runs."""

from collections import deque
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from . import events as ev
from .findings import Finding
from .history import MAX_METRICS, Buckets, History, Series, first_metrics
from .ranking import Criterion, best_of, criterion_of

LOG_LENGTH = 2000
_VALIDATIONS_LIMIT = 4096  # beyond it, the older ones are thinned
_VALIDATIONS_SIZE = 2 << 20  # the same, in about bytes: they all travel in one frame
_BUCKETS_A_FRAME = 512
_SAMPLES, _SAMPLES_SIZE = (6, 32), 200_000  # of the layers: the fewest and the most kept, and their bytes

LinkState = Literal["connecting", "live", "stale", "reconnecting", "read-only", "ended"]


class Reset(ev.Event, frozen=True):
    """Start from an empty state. The history follows, and ends with a Standing."""


class Heartbeat(ev.Event, frozen=True):
    """A relay is there, and this is how it reaches the run."""

    state: LinkState
    detail: str = ""
    folder: str = ""  # so that a reconnection finds the same run
    answers_queries: bool = False  # a relay of version 0.1.0 does not


class Totals(ev.Event, frozen=True):
    """Exact counts and the last step's values. It follows Buckets, which hold neither."""

    step: int = 0
    skipped: int = 0
    graph_steps: int = 0
    last_skip: int = 0  # 0: none yet
    mode: ev.StepMode = ev.StepMode.WARMUP
    latest: dict[str, float] = {}  # noqa: RUF012 (msgspec copies it)
    followed_steps: int = 0  # a part of `graph_steps`; the rest were sealed
    followed: bool = False  # the last step

    @property
    def way(self) -> ev.StepWay:
        """How the last step ran."""
        return "eager" if self.mode != ev.StepMode.GRAPH else "followed" if self.followed else "sealed"

    def after(self, steps: ev.Steps) -> "Totals":
        rows = steps.rows
        skips = np.flatnonzero(rows[:, steps.names.index("skipped")] if "skipped" in steps.names else [])
        earlier = self.latest
        if len(earlier) > MAX_METRICS:
            earlier = {name: earlier[name] for name in first_metrics(earlier)}
        return Totals(
            step=steps.last,
            skipped=self.skipped + len(skips),
            graph_steps=self.graph_steps + steps.modes.count(ev.StepMode.GRAPH),
            last_skip=steps.first + int(skips[-1]) if len(skips) else self.last_skip,
            mode=ev.StepMode(steps.modes[-1]),
            latest=earlier | dict(zip(steps.names, rows[-1].tolist(), strict=True)),
            followed_steps=self.followed_steps + steps.followed.count(1),
            followed=steps.followed.endswith(b"\1"),
            time=steps.time,
        )

    def rewound(self, to: ev.Rewound) -> "Totals":
        last_skip = self.last_skip if self.last_skip <= to.step else 0
        latest = self.latest if self.step == to.step else {}
        return Totals(
            to.step,
            to.skipped,
            to.graph_steps,
            last_skip,
            self.mode,
            latest,
            to.followed_steps,
            self.followed,
            time=to.time,
        )


class Standing(ev.Event, frozen=True):
    """All of a RunState that its log and its buckets cannot rebuild."""

    started: ev.Started | None
    setup: ev.Setup | None
    status: ev.StatusChanged
    phases: list[ev.Phase]
    mode: ev.ModeChanged
    totals: Totals
    timing: dict[str, ev.Timing]
    rank_timing: dict[int, ev.Timing]
    machines: dict[int, ev.Machine]
    graph: ev.Captured | None
    capture_steps: list[int]
    findings: tuple[Finding, ...]
    verified: ev.Verified | None
    profiles: dict[str, ev.Profiled]
    validations: list[ev.Validated]
    checkpoint: ev.Checkpointed | None
    stalled: ev.Stalled | None = None
    gpu_unusable: str = ""
    provenance: ev.Provenance | None = None
    unfinished: ev.Redrawn | None = None
    overflow: ev.Overflow | None = None
    layers: ev.Layers | None = None
    layer_samples: list[ev.LayerSample] = []  # noqa: RUF012 (msgspec copies it)
    memory: ev.MemorySplit | None = None


_STANDING_FIELDS = tuple(name for name in Standing.__struct_fields__ if name not in ("time", "phases"))


@dataclass
class RunState:
    started: ev.Started | None = None
    setup: ev.Setup | None = None
    status: ev.StatusChanged = field(default_factory=lambda: ev.StatusChanged("starting"))
    phases: deque[ev.Phase] = field(default_factory=lambda: deque(maxlen=16))  # the last is current
    mode: ev.ModeChanged = field(default_factory=lambda: ev.ModeChanged(0, "graph"))
    totals: Totals = field(default_factory=Totals)
    history: History = field(default_factory=History)
    timing: dict[str, ev.Timing] = field(default_factory=dict)  # rank 0's latest, by mode
    rank_timing: dict[int, ev.Timing] = field(default_factory=dict)
    machines: dict[int, ev.Machine] = field(default_factory=dict)  # by rank
    graph: ev.Captured | None = None
    capture_steps: list[int] = field(default_factory=list)
    findings: tuple[Finding, ...] = ()
    verified: ev.Verified | None = None
    profiles: dict[str, ev.Profiled] = field(default_factory=dict)  # by mode
    validations: list[ev.Validated] = field(default_factory=list)
    checkpoint: ev.Checkpointed | None = None
    stalled: ev.Stalled | None = None  # while it lasts
    gpu_unusable: str = ""  # the cause
    provenance: ev.Provenance | None = None  # None for a run of version 0.1.0
    unfinished: ev.Redrawn | None = None  # the output's last line
    overflow: ev.Overflow | None = None  # the latest
    layers: ev.Layers | None = None
    layer_samples: list[ev.LayerSample] = field(default_factory=list)  # the latest ones
    memory: ev.MemorySplit | None = None
    log: deque[ev.Event] = field(default_factory=lambda: deque(maxlen=LOG_LENGTH))  # events worth a line
    updated: float = 0.0  # time of the newest event

    @property
    def ended(self) -> bool:
        return self.status.status in ev.ENDED

    @property
    def on_tape(self) -> bool:
        return self.setup is not None and self.setup.on_tape

    @property
    def ran_as(self) -> Literal["graph", "eager"]:
        """The mode in which the last step really ran."""
        return "graph" if self.totals.mode == ev.StepMode.GRAPH else "eager"

    @property
    def config(self) -> dict[str, Any] | None:
        return self.provenance.config if self.provenance else None

    @property
    def criterion(self) -> Criterion:
        return criterion_of(self.config, self.validations)

    @property
    def best_validation(self) -> ev.Validated | None:
        return best_of(self.validations, self.criterion)

    @property
    def steps_per_second(self) -> float | None:
        """The latest reading in the last step's mode."""
        timing = self.timing.get(self.ran_as) or next(iter(self.timing.values()), None)
        if timing and timing.wall > 0:
            return 1 / timing.wall
        # Too short a run to have been timed.
        seconds = self.totals.time - self.setup.time if self.setup else 0
        return self.totals.step / seconds if seconds > 0 and self.totals.step else None

    @property
    def shown_log(self) -> list[ev.Event]:
        """With the line that is still being written."""
        line = self.unfinished
        return [*self.log, *([ev.Output(line.text, time=line.time)] if line else ())]

    def replay(self) -> list[ev.Event]:
        """Events that turn any state into this one."""
        whole = self.history.series()
        buckets = [
            Buckets(whole.names, whole.records[start : start + _BUCKETS_A_FRAME].tobytes(), time=self.updated)
            for start in range(0, len(whole), _BUCKETS_A_FRAME)
        ]
        fields = {name: copy(getattr(self, name)) for name in _STANDING_FIELDS}
        standing = Standing(phases=list(self.phases), time=self.updated, **fields)
        return [Reset(time=self.updated), *self.log, *buckets, standing]

    def apply(self, event: ev.Event) -> None:
        self.updated = max(self.updated, event.time)
        match event:
            case Reset():
                vars(self).update(vars(RunState()))
            case Standing():
                vars(self).update({name: copy(getattr(event, name)) for name in _STANDING_FIELDS})
                self.phases = deque(event.phases, self.phases.maxlen)
            case ev.Steps():
                self.history.add(Series.of(event))
                self.totals = self.totals.after(event)
            case Buckets():
                self.history.add(Series.of(event))
            case Totals():
                self.totals = event
            case ev.Timing():
                self.rank_timing[event.rank] = event
                if event.rank == 0:
                    self.timing[event.mode] = event
            case ev.Machine():
                self.machines[event.rank] = event
            case ev.Phase():
                self.phases.append(event)
            case ev.Redrawn():
                self.unfinished = event if event.text else None
            case ev.Provenance():
                self.provenance = event
            case ev.Layers():
                self.layers, self.layer_samples = event, []
            case ev.LayerSample():
                kept = min(max(_SAMPLES_SIZE // (len(event.values) + 1), _SAMPLES[0]), _SAMPLES[1])
                self.layer_samples = [*self.layer_samples, event][-kept:]
            case ev.MemorySplit(exhausted=False):
                self.memory = event
            case ev.Setup() if event.only_retotals(self.setup):
                self.setup = event
            case ev.Findings(remeasured=True):
                self.findings = event.findings
            case _:
                self._apply_notable(event)
                self.log.append(event)

    def _apply_notable(self, event: ev.Event) -> None:
        match event:
            case ev.Started():
                self.started, self.status = event, ev.StatusChanged("starting", time=event.time)
                self.phases.clear()
                self.findings, self.verified = (), None  # the code may have been edited since
                self.stalled, self.gpu_unusable, self.overflow, self.memory = None, "", None, None
            case ev.Overflow():
                self.overflow = event
            case ev.MemorySplit():
                self.memory = event
            case ev.Setup():
                self.setup = event
            case ev.GpuUnusable():
                self.gpu_unusable = event.cause
            case ev.Stalled():
                self.stalled = None if event.over else event
            case ev.StatusChanged():
                self.status = event
            case ev.ModeChanged():
                self.mode = event
            case ev.Captured():
                self.graph = event
                if event.unroll == 1:
                    self.capture_steps.append(event.step)
            case ev.Findings():
                self.findings = event.findings
            case ev.Verified():
                self.verified = event
            case ev.Profiled():
                self.profiles[event.mode] = event
            case ev.Validated():
                self.validations.append(event)
                size = sum(len(name) + 12 for name in event.metrics) + 1
                limit = max(4, min(_VALIDATIONS_LIMIT, _VALIDATIONS_SIZE // size))
                if len(self.validations) > limit:
                    best = self.best_validation
                    thinned = range(1, max(limit // 2, 4), 2)
                    self.validations = [
                        each for at, each in enumerate(self.validations) if at not in thinned or each is best
                    ]
            case ev.Checkpointed():
                self.checkpoint = event
            case ev.Rewound():
                self._rewind(event)

    def _rewind(self, to: ev.Rewound) -> None:
        self.history.rewind(to.step)
        self.capture_steps = [step for step in self.capture_steps if step < to.step]
        self.validations = [each for each in self.validations if each.step <= to.step]
        self.totals = self.totals.rewound(to)
