"""Many weights in one launch: the `Slots` of update.cu."""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..graphs.buffers import is_packed
from .launching import address

SOURCE = Path(__file__).with_name("update.cu")
TENSORS, THREADS, _PER_THREAD = 56, 256, 4
_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_SLOT, _ENDS = struct.Struct("7Pi2h"), struct.Struct(f"{TENSORS}i")
_MOST_ELEMENTS, _LEAST_PART = 2**31 - 1, 1 << 20


class WeightSlot(NamedTuple):
    weight: Tensor
    grad: Tensor | None = None
    first: Tensor | None = None
    second: Tensor | None = None
    peak: Tensor | None = None
    updates: Tensor | None = None
    copy: Tensor | None = None

    @property
    def blocks(self) -> int:
        return -(-self.weight.numel() // (THREADS * _PER_THREAD))


def fits_a_slot(weight: Tensor, device: torch.device) -> bool:
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.layout != torch.strided or weight.is_nested:
        return False
    plain = weight.dtype == torch.float32 and weight.device == device and weight.numel() <= _MOST_ELEMENTS
    return plain and (weight.is_contiguous() or is_packed(weight))


def laid_out_like(tensor: object, weight: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.dtype != dtype:
        return False
    if tensor.shape != weight.shape or tensor.device != weight.device or tensor.is_neg():
        return False
    strides = zip(weight.shape, tensor.stride(), weight.stride(), strict=True)
    return tensor.stride() == weight.stride() or all(size < 2 or one == other for size, one, other in strides)


def launches(slots: Sequence[WeightSlot]) -> Iterator[tuple[Sequence[WeightSlot], int, bytes]]:
    """As many as fit in a kernel's arguments, with their number of blocks and their bytes."""
    for start in range(0, len(slots), TENSORS):
        some = slots[start : start + TENSORS]
        ends = list(accumulate(each.blocks for each in some))
        packed = b"".join(
            _SLOT.pack(*map(address, each), each.weight.numel(), _kind(each.grad), _kind(each.copy))
            for each in some
        )
        padding = ends[-1:] * (TENSORS - len(some))
        yield some, ends[-1], packed.ljust(TENSORS * _SLOT.size, b"\0") + _ENDS.pack(*ends, *padding)


def last_first(slots: Sequence[WeightSlot]) -> Iterator[list[WeightSlot]]:
    """In ever smaller parts, as backward finishes them, so that little of the update is left at its end."""
    left, part, size = sum(each.weight.numel() for each in slots), [], 0
    for slot in reversed(slots):
        part.append(slot)
        size += slot.weight.numel()
        if size >= max(_LEAST_PART, left * 2 // 3):
            yield part
            left, part, size = left - size, [], 0
    yield part


def _kind(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _KINDS[tensor.dtype]
