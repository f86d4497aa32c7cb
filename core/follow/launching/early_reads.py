"""`loss.item()` after the update waits only for the loss's graph, so the next step's Python overlaps."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .plans import Plan
from .store import GraphStore

_MOST = 8


class EarlyReads:
    def __init__(self, store: GraphStore) -> None:
        self._store, self._events = store, -1
        self._plan: Plan | None = None
        self._results: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._copied: dict[int, Tensor] = {}  # by slot
        self._pinned: dict[tuple[int, torch.dtype], Tensor] = {}
        self._done = torch.Event(store.device) if store.device.type == "cuda" else None

    def launched(self, plan: Plan, results: dict[int, Tensor]) -> None:
        if self._done is None:
            return
        self._plan, self._events, self._copied = plan, self._store.events, {}
        self._results = {
            id(each): (weakref.ref(each), slot) for slot, each in results.items() if not each.dim()
        }
        for at, slot in enumerate(plan.reads_early):
            if (key := (at, results[slot].dtype)) not in self._pinned:
                with torch.inference_mode(False):
                    self._pinned[key] = torch.empty((), dtype=key[1], device="cpu", pin_memory=True)
            self._copied[slot] = self._pinned[key].copy_(results[slot].detach(), non_blocking=True)
        if self._copied:
            self._done.record()

    def on_host(self, tensor: Any) -> Any:
        """A copy that is there already, if nothing can have changed the tensor since. Else the tensor."""
        reference, slot = self._results.get(id(tensor), (None, 0))
        if reference is None or reference() is not tensor or self._events != self._store.events:
            return tensor
        assert self._plan is not None and self._done is not None
        if slot not in self._copied:
            self._plan.reads_early |= {slot} if len(self._plan.reads_early) < _MOST else set()
            return tensor
        self._done.synchronize()
        return self._copied[slot]
