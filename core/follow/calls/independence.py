"""Which calls may run at once, ahead of the pending ones."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...graphs.undo import storage_id
from .._torch import default_device
from .arguments import SEQUENCES
from .kinds import DETACHING, VIEWS, CallKind, is_slicing
from .matching import PLAIN
from .observing import is_dense
from .stretch import Stretch

_ATOMS = frozenset((int, float, bool, type(None), type(...), torch.dtype))
_IS_CPU = attrgetter("is_cpu")


def needs_no_launch(
    stretch: Stretch, func: Any, kind: CallKind | None, args: Any, kwargs: Any, tensors: list[Tensor]
) -> bool:
    """For a call on real tensors only."""
    if kind is CallKind.READ:
        return is_independent(stretch, tensors)
    if func in VIEWS or is_slicing(func, args):
        # A size or an index may be a tensor, which the call reads.
        return is_plain_view(func, args[0]) and is_independent(stretch, tensors[1:])
    if stretch.device.type == "cpu" or not all(map(_IS_CPU, tensors)):
        return False
    target = kwargs.get("device") or default_device()
    return bool(tensors) or target is None or torch.device(target).type == "cpu"


def is_host_call(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """The quick test for most host calls. It leaves out all that could name a device."""
    if kwargs and ("device" in kwargs or not _are_on_host(kwargs.values())):
        return False
    return bool(args) and _are_on_host(args) and (type(args[0]) is Tensor or default_device() is None)


def _are_on_host(values: Iterable[Any]) -> bool:
    for each in values:
        if (kind := type(each)) is Tensor:
            if not each.is_cpu:
                return False
        elif kind is slice:
            if not _are_on_host((each.start, each.stop, each.step)):
                return False
        elif kind not in _ATOMS and not (kind in SEQUENCES and _are_on_host(each)):
            return False
    return True


def is_plain_view(func: Any, base: Tensor) -> bool:
    """It gets no history."""
    return func in DETACHING or not (base.requires_grad and torch.is_grad_enabled())


def is_independent(stretch: Stretch, tensors: list[Tensor]) -> bool:
    """For a call that only reads these."""
    if not stretch.call.depth:
        return True
    if not all(type(each) in PLAIN and is_dense(each) for each in tensors):
        return False
    written = {storage_id(stretch.outside[at]) for at in stretch.call.written_outside}
    return written.isdisjoint(map(storage_id, tensors))


def is_used(stretch: Stretch, tensor: Tensor) -> bool:
    """By a pending call, or through another view of its memory."""
    slot = stretch.slot_of(tensor)
    return slot is not None and any(slot in call.sources for call in stretch.call.path())
