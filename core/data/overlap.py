"""Batches whose parts share memory, so that a write to one part shows in another."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from ..graphs.copier import span_of
from ..graphs.undo import storage_id

_WIDEST = 16  # bytes in an element


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + span_of(tensor) * tensor.element_size()


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two may have elements in common."""
    if len(set(map(storage_id, tensors))) == len(tensors):
        return False
    places = [(storage_id(each), *_extent(each)) for each in tensors]
    return any(a[0] == b[0] and max(a[1], b[1]) < min(a[2], b[2]) for a, b in combinations(places, 2))


@torch.no_grad()
def copies_that_overlap(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that share memory with each other as the originals do."""
    copies = {}
    for storage in set(map(storage_id, tensors)):
        group = [each for each in tensors if storage_id(each) == storage]
        starts, ends = zip(*map(_extent, group), strict=True)
        first = min(starts) // _WIDEST * _WIDEST
        whole = group[0].new_empty(0, dtype=torch.uint8).set_(group[0].untyped_storage())
        memory = whole[first : max(ends)].clone().untyped_storage()
        for each, start in zip(group, starts, strict=True):
            offset = (start - first) // each.element_size()
            copy = each.new_empty(0).set_(memory, offset, each.shape, each.stride())
            copies[id(each)] = copy.requires_grad_(each.requires_grad)
    return [copies[id(each)] for each in tensors]
