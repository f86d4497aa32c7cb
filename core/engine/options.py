"""How the engine trains: the config's plain values, with the same names and defaults."""

from dataclasses import dataclass, fields
from typing import Literal

import torch

from ..config.schema import Checkpoint, Config, Graph, LossScale, Precision

AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int | None = None
    epochs: int | None = None
    mode: Literal["graph", "eager"] = "graph"
    precision: Precision = "fp32"
    loss_scale: LossScale | None = None
    graph: Graph = Graph()  # noqa: RUF009 (frozen)
    checkpoint: Checkpoint = Checkpoint()  # noqa: RUF009 (frozen)
    clip_grad_norm: float | None = None
    accumulate: int = 1
    channels_last: bool = False

    def __post_init__(self) -> None:
        if self.mode not in ("graph", "eager"):
            raise ValueError(f"mode is graph or eager, not {self.mode!r}")
        if self.precision not in AUTOCAST_DTYPES:
            raise ValueError(f"precision is fp32, bf16 or fp16, not {self.precision!r}")

    @classmethod
    def of(cls, config: Config) -> "Options":
        return cls(**{field.name: getattr(config, field.name) for field in fields(cls)})

    def autocast(self, device: torch.device) -> torch.autocast:
        # A cached cast would be made once, in the capture, and then go stale.
        dtype = AUTOCAST_DTYPES[self.precision]
        return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
