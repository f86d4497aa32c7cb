"""Static buffers with the strides of the tensors that they stand for, since kernels are chosen by strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .copier import Copier, span_of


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
        self.span = span_of(like) if like.numel() and overlaps_itself(like) else None
        self.target = self.copyable(self.tensor.data)  # with a version counter that autograd does not watch

    def copyable(self, tensor: Tensor) -> Tensor:
        return tensor if self.span is None else tensor.detach().as_strided((self.span,), (1,))


class StaticBuffers:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self.each = [StaticBuffer(like) for like in likes]
        device = likes[0].device if likes else torch.device("cpu")
        self._copy = Copier([buffer.target for buffer in self.each], device, inward=True)
        self._overlap = any(buffer.span is not None for buffer in self.each)

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """From tensors like those that they were made for."""
        self._copy(list(map(StaticBuffer.copyable, self.each, tensors)) if self._overlap else tensors)
