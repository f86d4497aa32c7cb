"""`loss.item()` after the update waits only for the loss's graph, so the next step's Python overlaps."""

import weakref
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graphs._torch import version
from ...graphs.copier import Copier
from .plans import Plan
from .store import GraphStore

_MOST = 32
_PINNED: list[Tensor] = []  # never freed: torch does not know that a queued kernel may still write to one


class _Scalar(NamedTuple):
    tensor: "weakref.ref[Tensor]"  # while it lives, its address is its own
    plan: Plan
    slot: int
    version: int
    copy: Tensor | None


class EarlyReads:
    """Knows the scalars that graphs have made, for as long as only graphs have run and none wrote to them."""

    def __init__(self, store: GraphStore) -> None:
        self._store, self._events, self._stream = store, -1, 0
        self._scalars: dict[int, _Scalar] = {}  # by address
        self._cuda = store.device.type == "cuda"
        self._done: Any = torch.Event(store.device) if self._cuda else None

    def launched(self, plan: Plan, results: dict[int, Tensor], outside: list[Tensor]) -> None:
        scalars, stream = self._scalars, self._store.current_stream()
        if self._events + 1 != self._store.events or stream != self._stream or len(scalars) > _MOST:
            scalars.clear()
        elif scalars:
            self.passed({outside[at].data_ptr() for at in plan.written})
            for address in [address for address, each in scalars.items() if each.plan is plan]:
                del scalars[address]
        self._events, self._stream = self._store.events, stream
        for slot in plan.scalars:
            tensor, copy = results[slot], plan.reads_early.get(slot)
            scalars[tensor.data_ptr()] = _Scalar(weakref.ref(tensor), plan, slot, version(tensor), copy)
        if plan.copy_early is not None:
            plan.copy_early(list(map(results.__getitem__, plan.reads_early)))
            if self._cuda:
                self._done.record()

    def passed(self, written: Container[int]) -> None:
        """The latest event was a graph that wrote only to tensors at these addresses."""
        if self._events + 1 == self._store.events:
            self._events += 1
            for address in list(filter(written.__contains__, self._scalars)):
                del self._scalars[address]

    def after_autograd(self, root: Any) -> None:
        """Hooks have run unseen, and may have gathered something in any scalar but the loss."""
        self._scalars = {address: each for address, each in self._scalars.items() if each.tensor() is root}

    def on_host(self, tensor: Any) -> Any:
        """A copy that is there already, if nothing can have changed the tensor since. Else the tensor."""
        if (
            self._events != self._store.events
            or type(tensor) is not Tensor
            or tensor.layout is not torch.strided
        ):
            return tensor
        known = None if tensor.is_nested else self._scalars.get(tensor.data_ptr())
        made = known and known.tensor()
        if known is None or made is None or (made is not tensor and not _same_value(made, tensor)):
            return tensor
        if version(made) != known.version:
            return tensor
        if known.copy is not None:
            if self._cuda:
                self._done.synchronize()
            return known.copy
        plan, alone = known.plan, tensor.untyped_storage().nbytes() == tensor.itemsize
        if alone and known.slot not in plan.reads_early:  # so any write to it is at its address
            with torch.inference_mode(False):
                copy = torch.empty((), dtype=tensor.dtype, device="cpu", pin_memory=self._cuda)
            _PINNED.extend([copy] * self._cuda)
            plan.reads_early[known.slot] = copy
            plan.copy_early = Copier(list(plan.reads_early.values()), self._store.device, inward=True)
        return tensor


def _same_value(made: Tensor, alias: Tensor) -> bool:
    return (
        alias.dtype is made.dtype
        and alias.numel() == 1
        and alias.device == made.device
        and not alias.is_neg()
    )
