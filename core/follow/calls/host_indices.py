"""`x[order]`, with the order in an array or a host tensor. torch would upload it, and so can the follower."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch import no_subclasses
from .matching import PLAIN


def with_device_indices(
    args: tuple[Any, ...], device: torch.device, upload: Callable[[Tensor], Tensor]
) -> tuple[Any, ...] | None:
    """The arguments of `__getitem__`. None if it has no such index."""
    base, index = args
    parts = index if type(index) is tuple else (index,)
    found = [_is_on_host(part, device) for part in parts]
    if not any(found):
        return None
    with no_subclasses():
        # On the CPU, backward would read the array again.
        if base.device != device or (base.is_cpu and base.requires_grad and torch.is_grad_enabled()):
            return None
    moved = [upload(_as_tensor(part)) if is_it else part for part, is_it in zip(parts, found, strict=True)]
    return base, tuple(moved) if type(index) is tuple else moved[0]


def _is_on_host(part: Any, device: torch.device) -> bool:
    """One with no dimensions counts as a number."""
    if type(part) is np.ndarray:
        return part.dtype == np.int64 and part.ndim > 0 and part.size > 0 and part.flags.c_contiguous
    if device.type == "cpu" or type(part) not in PLAIN:
        return False
    return part.is_cpu and part.dtype is torch.int64 and part.dim() > 0 and part.layout is torch.strided


def _as_tensor(part: Any) -> Tensor:
    return part if isinstance(part, Tensor) else torch.tensor(part, device="cpu")
