"""The private torch names that a script's run needs. Checked against torch 2.11, 2.13, 2.14 and 2.16."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler

from ..graphs._torch import private

# Every optimizer calls it when it is made or unpickled, to wrap its class's `step`.
OPTIMIZER_MADE = "_patch_step_function"
UNSCALE_GRADS = "_unscale_grads_"
LOADER_ITERATOR = private("torch.utils.data.dataloader", "_BaseDataLoaderIter")

# As `torch.compiler.disable`, which would import Dynamo at once.
never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = private(
    "torch._compile", "_disable_dynamo"
)


def overflows_of(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """One flag for each device, between the scaler's `step` and its `update`."""
    return list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


def loss_scale(scaler: GradScaler) -> Tensor | None:
    return scaler._scale


def default_store() -> "dist.Store":
    return private("torch.distributed.distributed_c10d", "_get_default_store")()


def is_built(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)
