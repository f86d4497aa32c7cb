"""The typed config: one class for each mapping of the YAML file.

A field annotated with `Key` is a key of that mapping. The loader's checks and the JSON Schema both
come from these annotations.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

Branches = bool | Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]

# A loss scale is a normal float32 on the device.
_FLOAT32: dict[str, Any] = {"least": 2.0**-126, "most": 2.0**127}


@dataclass(frozen=True)
class Key:
    """What a key means, and the range of a number given for it."""

    meaning: str
    least: float | None = None
    above: float | None = None
    most: float | None = None


@dataclass(frozen=True)
class Place:
    """Where a value was written: a file and a line, or an override (line 0)."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Remark:
    """An argument is written in another tool's way, and is passed on as it is."""

    place: Place
    cause: str
    argument: str
    is_mapping: bool = False


@dataclass(frozen=True)
class Ref:
    """Names an object without calling it."""

    ref: str
    folder: Path = Path()
    place: Place = Place()
    gives_function: bool = False  # what is built will be called for each batch, so a class is instantiated


@dataclass(frozen=True)
class Spec:
    """A callable and its arguments, which may hold further Specs and Refs at any depth."""

    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()
    place: Place = Place()
    arg_places: dict[str, Place] = field(default_factory=dict)
    args: tuple[Any, ...] = ()  # `init_args` written as a list
    arg_texts: dict[str, str] = field(default_factory=dict)  # as typed, in case the parameter wants text
    gives_function: bool = False  # what is built will be called for each batch, so a function may be bound
    remarks: tuple[Remark, ...] = ()


@dataclass(frozen=True)
class Pad:
    """Pad dimension `dim` of every batch tensor up to a multiple, so that few shapes remain."""

    multiple: Annotated[int, Key("Lengths are rounded up to a multiple of this.", least=1)]
    dim: Annotated[int, Key("The dimension to pad, counted from the batch's 0.", least=0)] = 1
    value: Annotated[
        float | dict[str, float],
        Key("The filler, or fillers by key or position; others get 0, and `labels` -100."),
    ] = 0


@dataclass(frozen=True)
class Data:
    source: Spec
    batch_size: Annotated[
        int | None, Key("Batch a Dataset of samples. Left out, the data yields ready batches.", least=1)
    ] = None
    shuffle: Annotated[bool, Key("Take the samples in a new order each epoch.")] = False
    num_workers: Annotated[int, Key("Loader processes.", least=0, most=1024)] = 0
    collate_fn: Annotated[Spec | Ref | None, Key("Makes a batch from a list of samples.")] = None
    drop_last: Annotated[bool, Key("Leave out an epoch's short last batch.")] = False
    pad: Annotated[Pad | None, Key("Bucket variable lengths, so that few graphs cover them.")] = None


@dataclass(frozen=True)
class Scheduler:
    source: Spec
    interval: Annotated[Literal["step", "epoch"], Key("When the scheduler advances.")] = "step"


@dataclass(frozen=True)
class LossScale:
    init: Annotated[float, Key("The first scale.", **_FLOAT32)] = 65536.0
    growth: Annotated[float, Key("Factor after `growth_interval` steps with no overflow.", least=1)] = 2.0
    backoff: Annotated[float, Key("Factor after an overflow.", above=0, most=1)] = 0.5
    growth_interval: Annotated[int, Key("Good steps before the scale grows.", least=1, most=2**31 - 1)] = 2000
    min: Annotated[float, Key("The floor; it widens to take in `init`.", **_FLOAT32)] = 2.0**-14
    max: Annotated[float, Key("The ceiling; it widens to take in `init`.", **_FLOAT32)] = 2.0**32


@dataclass(frozen=True)
class Graph:
    warmup: Annotated[int, Key("Eager steps before the first capture.", least=0)] = 3
    unroll: Annotated[int | Literal["auto"], Key("Steps in one graph launch.", least=1, most=1024)] = "auto"
    max_graphs: Annotated[int, Key("Batch signatures that get a graph; others run eagerly.", least=1)] = 8
    force: Annotated[bool, Key("Replay even when the doctor finds that unfaithful.")] = False
    nsight: Annotated[bool, Key("NVTX ranges, and cudaProfilerStart after the first capture.")] = False
    timeout: Annotated[
        float | None,
        Key("Seconds with no replay finishing, after which the run fails; null: never.", above=0),
    ] = 600.0
    branches: Annotated[
        Branches, Key("Run independent kernels side by side; auto: if that proves faster.")
    ] = "auto"


@dataclass(frozen=True)
class Validate:
    data: Annotated[Data, Key("The validation data, written like `data`.")]
    every: Annotated[int | None, Key("Steps between validations. Left out, each epoch.", least=1)] = None
    batches: Annotated[int | None, Key("The most batches in one validation.", least=1)] = None


@dataclass(frozen=True)
class Checkpoint:
    every: Annotated[int | None, Key("Steps between checkpoints. Left out, ten minutes.", least=1)] = None
    keep: Annotated[int, Key("The newest that stay, beside the last sound one.", least=1)] = 2
    best: Annotated[
        str | None, Key("Also keep best.pt, where this validation metric is lowest; max:METRIC for highest.")
    ] = None


@dataclass(frozen=True)
class Journal:
    max_mb: Annotated[float, Key("The journal's size limit, in megabytes.", above=0)] = 1024


@dataclass(frozen=True)
class Config:
    path: Path
    model: Annotated[Spec, Key("Builds the model.")]
    data: Annotated[Data, Key("Ready batches or, with `batch_size`, a Dataset of samples.")]
    optimizer: Annotated[
        Spec | None,
        Key("Gets the parameters, or the model as `model`. Required, except for a LightningModule."),
    ] = None
    loss: Annotated[Spec | Ref | None, Key("loss(model(x), y). Left out, the model returns the loss.")] = None
    step: Annotated[
        Ref | None, Key("fn(model, batch) gives the loss, or a dict whose other scalars are metrics.")
    ] = None
    scheduler: Annotated[Scheduler | None, Key("A learning-rate scheduler; gets the optimizer.")] = None
    loss_scale: Annotated[
        LossScale | None, Key("Dynamic loss scaling: settings, true or false. On by default for fp16.")
    ] = None  # None is off
    steps: Annotated[
        int | None, Key("Steps to train. With neither this nor `epochs`, train until stopped.", least=1)
    ] = None
    epochs: Annotated[int | None, Key("Passes over the data.", least=1)] = None
    seed: Annotated[int, Key("Seeds torch, numpy and random.", least=0, most=2**32 - 1)] = 0
    device: Annotated[str, Key("auto, cpu, cuda or cuda:N.")] = "auto"
    mode: Annotated[Literal["graph", "eager"], Key("The mode to start in.")] = "graph"
    precision: Annotated[Precision, Key("bf16 and fp16 use autocast; weights stay fp32.")] = "fp32"
    graph: Annotated[Graph, Key("Capture and replay.")] = Graph()
    validate: Annotated[Validate | None, Key("Validation during training.")] = None
    checkpoint: Annotated[Checkpoint, Key("Periodic checkpoints.")] = Checkpoint()
    journal: Annotated[Journal, Key("The run's record on disk.")] = Journal()
    init_from: Annotated[Path | None, Key("Weights to start from.")] = None
    clip_grad_norm: Annotated[float | None, Key("Clip the total gradient norm to this.", above=0)] = None
    accumulate: Annotated[int, Key("Batches in one step.", least=1)] = 1
    tf32: Annotated[bool, Key("Allow TensorFloat-32 in float32 matrix products.")] = False
    channels_last: Annotated[bool, Key("Keep images and convolution weights channels-last.")] = False
    compile: Annotated[bool, Key("Fuse the model with torch.compile, inside the graph.")] = False
    float8: Annotated[bool, Key("Train eligible Linear layers in float8, with torchao.")] = False
    parallel: Annotated[Literal["ddp", "fsdp"] | None, Key("How ranks share the model.")] = None
    devices: Annotated[int, Key("Ranks to start on this machine.", least=1, most=1024)] = 1
    places: dict[str, Place] = field(default_factory=dict)  # by dotted key

    def place(self, key: str) -> Place:
        return self.places.get(key, Place(str(self.path)))
