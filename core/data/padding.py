"""`data.pad`: round lengths up, so that a few graphs serve batches of any length."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..config.schema import Pad

IGNORED_LABEL = -100  # what cross entropy skips


def _value(pad: Pad, key: str) -> float:
    if isinstance(pad.value, Mapping) and key in pad.value:
        return pad.value[key]
    if key == "labels":
        return IGNORED_LABEL
    return 0 if isinstance(pad.value, Mapping) or key.endswith("mask") else pad.value


def _extended(tensor: Tensor, dim: int, length: int, value: float) -> Tensor:
    after = (0, 0) * (tensor.dim() - dim - 1)
    return functional.pad(tensor, (*after, 0, length - tensor.shape[dim]), value=value)


def _rebuilt(like: Any, part: Callable[[Any], Any]) -> Any:
    if isinstance(like, Mapping):
        return {key: part(key) for key in like}
    values = [part(index) for index in range(len(like))]
    return type(like)(*values) if hasattr(like, "_fields") else type(like)(values)


def padded(batch: Any, pad: Pad, key: str = "") -> Any:
    if isinstance(batch, Tensor) and batch.dim() > pad.dim:
        length = -(-batch.shape[pad.dim] // pad.multiple) * pad.multiple
        return _extended(batch, pad.dim, length, _value(pad, key))
    if isinstance(batch, Mapping | tuple | list):
        return _rebuilt(batch, lambda name: padded(batch[name], pad, str(name)))
    return batch


def collate_ragged(samples: Sequence[Any], pad: Pad, key: str = "") -> Any:
    """Like torch's default, for samples of unequal length. A list of numbers counts as a tensor."""
    first = samples[0]
    numbers = isinstance(first, list) and all(isinstance(item, int | float) for item in first)
    if isinstance(first, Mapping | tuple | list) and not numbers:
        return _rebuilt(first, lambda name: collate_ragged([each[name] for each in samples], pad, str(name)))
    if isinstance(first, str | bytes):
        return list(samples)
    tensors, dim = [torch.as_tensor(sample) for sample in samples], pad.dim - 1
    if 0 <= dim < tensors[0].dim():
        longest = max(tensor.shape[dim] for tensor in tensors)
        tensors = [_extended(tensor, dim, longest, _value(pad, key)) for tensor in tensors]
    return torch.stack(tensors)
