"""Static buffers with the strides of the tensors that they stand for, since kernels are chosen by strides."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import call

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


def copyable(tensor: Tensor) -> Tensor:
    """All the memory of one that overlaps itself, since nothing can be copied into that."""
    return tensor.detach().as_strided((span_of(tensor),), (1,)) if overlaps_itself(tensor) else tensor


class StaticBuffer:
    def __init__(self, like: Tensor) -> None:
        self.tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        self.overlaps = overlaps_itself(like)
        self.target = copyable(self.tensor.data)  # with a version counter that autograd does not watch

    def copyable(self, tensor: Tensor) -> Tensor:
        return copyable(tensor) if self.overlaps else tensor


class StaticBuffers:
    def __init__(self, likes: Sequence[Tensor]) -> None:
        self.each = [StaticBuffer(like) for like in likes]
        device = likes[0].device if likes else torch.device("cpu")
        self._copy = Copier([buffer.target for buffer in self.each], device, inward=True)
        self._overlap = any(buffer.overlaps for buffer in self.each)

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """From tensors like those that they were made for."""
        self._copy(list(map(StaticBuffer.copyable, self.each, tensors)) if self._overlap else tensors)


class FreshCopies:
    """Gives copies of a graph's results, with their strides. Most are filled in one launch."""

    def __init__(self, results: Sequence[Tensor], device: torch.device) -> None:
        self._raw = [_is_only_values(each) and each.device == device for each in results]
        self._makers = list(map(_maker_of, results, self._raw))
        self._fill = Copier(list(compress(results, self._raw)), device, inward=False)

    def __call__(self) -> list[Tensor]:
        made: list[Tensor] = list(map(call, self._makers))
        if raw := list(compress(made, self._raw)):
            self._fill(raw)
        return made


def _is_only_values(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_inference()) and is_packed(tensor)
    )


def _maker_of(result: Tensor, raw: bool) -> Callable[[], Tensor]:
    if raw:
        return partial(torch.empty_like, result)
    clone = (
        partial(_with_strides, result) if type(result) is Tensor and not is_packed(result) else result.clone
    )
    return torch.inference_mode()(clone) if result.is_inference() else clone


def _with_strides(tensor: Tensor) -> Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    copyable(copy.data).copy_(copyable(tensor))
    return copy
