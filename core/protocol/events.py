"""What a run reports. Journals store these: add fields with defaults, never rename or remove one."""

import re
import time
from enum import IntEnum
from typing import Any, Literal, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from .findings import Finding

Status = Literal["starting", "running", "paused", "finished", "stopped", "failed"]
ENDED: tuple[Status, ...] = ("finished", "stopped", "failed")
StepWay = Literal["sealed", "followed", "eager"]  # the first two are mode `graph`
STEP_COLUMNS = ("loss", "loss_scale", "lr", "skipped")


class StepMode(IntEnum):
    """How a step really ran. Warmup steps are eager steps, and are counted as such."""

    WARMUP = 0
    EAGER = 1
    GRAPH = 2


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


class Event(Struct, frozen=True, kw_only=True, tag_field="type", tag=_snake_case):
    time: float = field(default_factory=time.time)


class Started(Event, frozen=True):
    """A process took the run: the first event, and again after each resume."""

    name: str
    host: str
    pid: int
    source: str = ""  # the config or script


class Git(Struct, frozen=True):
    commit: str
    dirty: bool | None = None  # whether tracked files differ from the commit; None until git has said


class Provenance(Event, frozen=True):
    """What was run, and on what. It follows Started, and comes again as the slower facts are found."""

    command: tuple[str, ...] = ()
    directory: str = ""  # where the command was given
    config: dict[str, Any] | None = None  # of JSON's types
    git: Git | None = None
    versions: dict[str, str] = {}
    hardware: dict[str, Any] = {}  # platform, cpu, cores, memory, gpus


class Setup(Event, frozen=True):
    """The driver is built and knows where it trains."""

    device: str  # "cpu", "cuda:0"
    device_name: str
    backend: Literal["cuda", "cpu tape"]
    precision: str
    total_steps: int | None = None
    parameters: int = 0
    gpu_uuid: str = ""  # as NVML spells it
    ranks: int = 1

    @property
    def on_tape(self) -> bool:
        return self.backend == "cpu tape"

    def only_retotals(self, earlier: "Setup | None") -> bool:
        """A script's total is found while it trains. That is worth no line in a log."""
        if earlier is None or earlier.total_steps == self.total_steps:
            return False
        return replace(earlier, total_steps=self.total_steps, time=self.time) == self


class GpuUnusable(Event, frozen=True):
    """The machine has an NVIDIA GPU that torch cannot use, so the run is on the CPU."""

    cause: str


class Stalled(Event, frozen=True):
    """No replay has finished for `seconds`."""

    step: int
    seconds: float
    timeout: float | None = None  # the run fails when `seconds` reaches it
    over: bool = False  # one has finished after all


class Phase(Event, frozen=True):
    """What the run is busy with: importing, building, warmup, compiling, diagnosing, capturing,
    training, validating, checkpointing, verifying or profiling."""

    name: str
    detail: str = ""


class StatusChanged(Event, frozen=True):
    status: Status
    cause: str = ""  # for `failed`: the place and the cause, ready to print
    traceback: str = ""
    bad_config: bool = False  # the failure is the config's: exit status 2
    failed_rank: int | None = None  # if the failure is another rank's, which `cause` names
    exit_status: int | None = None  # a script's own, as a shell would give it


class ModeChanged(Event, frozen=True):
    """The mode asked for and, if graph mode is running eagerly all the same, why."""

    step: int
    wanted: Literal["graph", "eager"]
    fallback: str = ""


class Steps(Event, frozen=True):
    """Consecutive steps, exactly. Steps count from 1. A driver sends the STEP_COLUMNS it has, then others."""

    first: int
    names: tuple[str, ...]
    values: bytes  # little-endian float32, [steps, names]
    modes: bytes  # one StepMode a step
    followed: bytes = b""  # 1 for each GRAPH step whose Python ran, else 0; empty if there is none

    @classmethod
    def of(
        cls, first: int, names: tuple[str, ...], rows: ArrayLike, modes: bytes, followed: bytes = b""
    ) -> Self:
        return cls(first, names, np.asarray(rows, "<f4").tobytes(), modes, followed)

    @property
    def last(self) -> int:
        return self.first + len(self.modes) - 1

    @property
    def rows(self) -> NDArray[np.float32]:
        return np.frombuffer(self.values, "<f4").reshape(len(self.modes), len(self.names))


class Rewound(Event, frozen=True):
    """The run resumed from a checkpoint: whatever was reported after `step` is void.

    The counts are those of steps 1 to `step`.
    """

    step: int
    skipped: int = 0
    graph_steps: int = 0
    followed_steps: int = 0


class Timing(Event, frozen=True):
    """Seconds a step over the last fraction of a second, all in one mode. Pauses are left out."""

    step: int
    mode: Literal["graph", "eager"]
    wall: float
    device: float | None = None  # between CUDA events
    data_wait: float | None = None  # fetching data; the host does that while the GPU works
    host: float | None = None  # launching
    rank: int = 0
    # Seconds a step in both modes, from steps that are alike; empty without such. None in older journals.
    compared: dict[str, float] | None = None


class EditTimed(Event, frozen=True):
    """Seconds a step, and how steps ran, before and after edited code was loaded."""

    step: int
    before: float
    after: float
    way_before: StepWay
    way_after: StepWay


class Captured(Event, frozen=True):
    """A graph was captured after `step` steps."""

    step: int
    nodes: int  # a step
    memory: int  # bytes held by all graphs of this step function
    seconds: float
    graphs: int = 1  # batch signatures that now have a graph
    unroll: int = 1  # above 1: the several-step form of an existing graph, not counted as a capture


class Findings(Event, frozen=True):
    """All current findings; replaces the ones before."""

    step: int
    findings: tuple[Finding, ...]
    repeated: tuple[int, ...] = ()  # indices of those that the event before had too; the host fills this in
    remeasured: bool = False  # only their costs have changed; the host fills this in too

    def after(self, known: tuple[Finding, ...]) -> "Findings":
        before, now = [each.unmeasured for each in known], [each.unmeasured for each in self.findings]
        repeated = tuple(index for index, each in enumerate(now) if each in before)
        remeasured = 0 < len(repeated) == len(now) == len(before)
        return Findings(self.step, self.findings, repeated, remeasured, time=self.time)

    @property
    def new(self) -> list[Finding]:
        return [each for index, each in enumerate(self.findings) if index not in self.repeated]


class Verified(Event, frozen=True):
    step: int
    same: bool
    message: str
    compared: bool = True  # False: it could not be run, and `message` says why


class Kernel(Struct, frozen=True):
    name: str
    seconds: float  # a step
    count: float  # a step


class ModuleTime(Struct, frozen=True):
    """Seconds and kernels a step in a module's own code, without its parts."""

    path: str
    forward: float
    backward: float
    kernels: float


class Profiled(Event, frozen=True):
    step: int
    mode: Literal["graph", "eager"]
    steps: int
    seconds: float  # a step
    kernels_per_step: float
    idle: float | None  # share of the step in which the GPU ran nothing; None on the CPU
    top: tuple[Kernel, ...]
    trace: str = ""  # path of the Chrome trace
    modules: tuple[ModuleTime, ...] = ()
    elsewhere: float = 0.0  # seconds a step in the kernels of no module: the loss, the update, copies


class Overflow(Event, frozen=True):
    """Where values stopped being finite."""

    step: int
    module: str  # its dotted path; empty for the model's own code, the loss or a batch
    phase: Literal["forward", "backward", "gradient"]
    message: str
    fix: str = ""
    cause: Literal["overflow", "batch", "weights"] = "overflow"
    since: int = 0  # the first step that was lost to it
    file: str = ""
    line: int = 0
    dtype: str = ""
    largest_in: float | None = None  # magnitudes
    largest_out: float | None = None


class Layers(Event, frozen=True):
    """The module tree, each parent before its parts. It voids the samples before it."""

    names: tuple[str, ...]  # the last part of each path
    parents: tuple[int, ...]  # -1 for a model
    kinds: tuple[str, ...]  # class names
    parameters: tuple[int, ...]  # elements, without those of its parts


# NaN stands for unknown, and inf for a norm that is not finite.
LAYER_FIGURES = np.dtype(
    [
        ("weight", "<f4"),  # norm
        ("gradient", "<f4"),  # norm, without the loss scale
        ("peak", "<f2"),  # the largest scaled gradient, as a share of fp16's largest number
        ("underflow", "<f2"),  # share of the nonzero scaled gradients that are below fp16's normal range
        ("overflows", "<u2"),  # samples so far in which the gradient was not finite
    ]
)


class LayerSample(Event, frozen=True):
    step: int
    values: bytes  # LAYER_FIGURES for each module that has parameters of its own, in the order of Layers
    gradient_samples: int = 0  # so far

    @property
    def figures(self) -> NDArray[np.void]:
        return np.frombuffer(self.values, LAYER_FIGURES)


class MemorySplit(Event, frozen=True):
    """Bytes of the first rank's GPU, or of its process if it has no GPU."""

    step: int
    parts: dict[str, int]  # by the keys of `memory.PARTS`
    used: int  # as NVML, or the system, counts it
    total: int
    exhausted: bool = False  # the run has just run out of memory
    advice: str = ""  # what to lower, then


class Validated(Event, frozen=True):
    step: int
    metrics: dict[str, float]  # `loss` first


class Checkpointed(Event, frozen=True):
    step: int
    path: str


class Message(Event, frozen=True):
    text: str
    level: Literal["info", "warning", "error"] = "info"


class Output(Event, frozen=True):
    """One line that the user's code printed."""

    text: str
    stream: Literal["stdout", "stderr"] = "stdout"


class Redrawn(Event, frozen=True):
    """What a script has printed of a line that it has not ended: a progress bar, or a prompt."""

    text: str  # empty when there is none


class Gpu(Struct, frozen=True):
    """One reading. Any field that the driver does not support is None."""

    index: int
    uuid: str = ""
    name: str = ""
    utilization: float | None = None  # 0 to 100
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: float | None = None
    power: float | None = None  # watts
    power_limit: float | None = None


class Machine(Event, frozen=True):
    """The GPUs that one rank trains on, and its process."""

    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str = ""  # why there is no reading
    cpu: float | None = None  # percent of one core
    rss: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    rank: int = 0
