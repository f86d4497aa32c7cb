"""The live objects of a run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..data.source import Source
from .objective import Objective


@dataclass(frozen=True)
class Validation:
    source: Source
    every: int | None = None  # steps; None: after each epoch
    batches: int | None = None


@dataclass(frozen=True)
class Parts:
    device: torch.device
    objective: Objective
    trained: nn.Module  # the objective, or DDP around it
    optimizer: Optimizer
    source: Source
    scheduler: Any = None
    per_step: bool = True
    validation: Validation | None = None
    distributed: bool = False
    sharded: bool = False


def placed(objective: Objective, device: torch.device, channels_last: bool) -> Objective:
    objective.to(device)
    if channels_last:
        objective.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    # Pretrained models load in eval mode. One that is in training mode keeps the parts that it froze.
    frozen = [each for each in objective.modules() if objective.model.training and not each.training]
    objective.train()
    for module in frozen:
        module.training = False
    return objective
