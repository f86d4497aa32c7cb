"""The typed config: one class for each mapping of the YAML file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Place:
    """Where a value was written: a file and a line, or an override (line 0)."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Ref:
    """Names an object without calling it."""

    ref: str
    folder: Path = Path()
    place: Place = Place()


@dataclass(frozen=True)
class Spec:
    """A callable and its arguments, which may hold further Specs and Refs at any depth."""

    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()
    place: Place = Place()
    arg_places: dict[str, Place] = field(default_factory=dict)


@dataclass(frozen=True)
class Pad:
    """Pad dimension `dim` of every batch tensor up to a multiple, so that few shapes remain."""

    multiple: int
    dim: int = 1
    value: float | dict[str, float] = 0  # or by key or position; others get 0, and `labels` -100


@dataclass(frozen=True)
class Data:
    source: Spec
    batch_size: int | None = None
    shuffle: bool = False
    num_workers: int = 0
    collate_fn: Spec | Ref | None = None
    drop_last: bool = False
    pad: Pad | None = None


@dataclass(frozen=True)
class Scheduler:
    source: Spec
    interval: Literal["step", "epoch"] = "step"


@dataclass(frozen=True)
class LossScale:
    init: float = 65536.0
    growth: float = 2.0
    backoff: float = 0.5
    growth_interval: int = 2000
    min: float = 2.0**-14  # both limits widen to take in `init`
    max: float = 2.0**32


@dataclass(frozen=True)
class Graph:
    warmup: int = 3
    unroll: int | Literal["auto"] = "auto"
    max_graphs: int = 8
    force: bool = False
    nsight: bool = False  # NVTX ranges, and cudaProfilerStart after the first capture


@dataclass(frozen=True)
class Validate:
    data: Data
    every: int | None = None  # steps; left out, after each epoch
    batches: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    every: int | None = None  # steps; left out, every ten minutes
    keep: int = 2


@dataclass(frozen=True)
class Journal:
    max_mb: float = 1024


@dataclass(frozen=True)
class Config:
    path: Path
    model: Spec
    data: Data
    optimizer: Spec | None = None  # required, except for a LightningModule
    loss: Spec | Ref | None = None
    step: Ref | None = None
    scheduler: Scheduler | None = None
    loss_scale: LossScale | None = None  # None is off; the loader turns it on for fp16
    steps: int | None = None  # with neither `steps` nor `epochs`, train until stopped
    epochs: int | None = None
    seed: int = 0
    device: str = "auto"
    mode: Literal["graph", "eager"] = "graph"
    precision: Precision = "fp32"
    graph: Graph = Graph()
    validate: Validate | None = None
    checkpoint: Checkpoint = Checkpoint()
    journal: Journal = Journal()
    init_from: Path | None = None
    clip_grad_norm: float | None = None
    accumulate: int = 1
    tf32: bool = False
    channels_last: bool = False
    compile: bool = False
    float8: bool = False
    parallel: Literal["ddp", "fsdp"] | None = None
    devices: int = 1
    places: dict[str, Place] = field(default_factory=dict)  # by dotted key

    def place(self, key: str) -> Place:
        return self.places.get(key, Place(str(self.path)))
