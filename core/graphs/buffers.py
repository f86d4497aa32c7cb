"""Static buffers with the strides of the tensors that they stand for, since kernels are chosen by strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._torch import copy_all


def span_of(tensor: Tensor) -> int:
    """Elements from its first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def is_packed(tensor: Tensor) -> bool:
    return not overlaps_itself(tensor) and span_of(tensor) == tensor.numel()


class StaticBuffer:
    def __init__(self, like: Tensor) -> None:
        self.tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        self._span = span_of(like) if like.numel() and overlaps_itself(like) else None
        self.target = self.copyable(self.tensor.data)  # with a version counter that autograd does not watch

    def copyable(self, tensor: Tensor) -> Tensor:
        return tensor if self._span is None else tensor.detach().as_strided((self._span,), (1,))


def copy_in(buffers: Sequence[StaticBuffer], tensors: Sequence[Tensor]) -> None:
    """With grad mode off."""
    if len(buffers) > 2:
        sources = [buffer.copyable(tensor) for buffer, tensor in zip(buffers, tensors, strict=True)]
        copy_all([buffer.target for buffer in buffers], sources)
        return
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.target.copy_(buffer.copyable(tensor))
