"""The calls since the last launch, and running them one by one when no graph can."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import or_, truth
from typing import Any

import torch
from torch import Tensor

from .arguments import tensors_of
from .context import ContextSetter
from .draws import Draws
from .handles import TensorLayout, become, new_handle
from .recording import RecordedCall, Source
from .wrappers import clear_autocast_cache

ViewCall = tuple[Any, Any, Any, Any]  # function, args, kwargs, result


def _references(handles: dict[int, Any]) -> Iterable[int]:
    return map(sys.getrefcount, handles.values())


_UNHELD = next(iter(_references({0: object()}))) + 1  # its recorded call holds a handle too


def _drops(path: list[RecordedCall], kept: tuple[int, ...]) -> list[list[int]]:
    """For each call, the results that nothing uses after it."""
    last_use: dict[Source, int] = {}
    for at, call in enumerate(path):
        last_use |= dict.fromkeys((*call.sources, *call.results), at)
    drops: list[list[int]] = [[] for _ in path]
    for slot in last_use.keys() - set(kept):
        drops[last_use[slot]] += [slot] if slot >= 0 else []
    return drops


def run_calls(
    last: RecordedCall,
    clears: int,
    kept: tuple[int, ...],
    device: torch.device,
    outside: Callable[[int], Tensor],
    run: Callable[[RecordedCall, list[Tensor]], Any],
    made: Callable[[int, TensorLayout, Tensor], Tensor],
) -> dict[int, Tensor]:
    """Each call up to `last`, in its own context. Gives the `kept` results, and drops each other one after
    its last use, as Python did. `made` sees each new result, and gives what to go on with."""
    values: dict[int, Tensor] = {}
    drops = last.drops.get(kept) or last.drops.setdefault(kept, _drops(last.path(), kept))
    with ContextSetter(device, clear_autocast_cache) as contexts:
        for call, unneeded in zip(last.path(), drops, strict=True):
            contexts.set(call.context, call.clears)
            tensors = [values[each] if each >= 0 else outside(~each) for each in call.sources]
            first = call.made - len(call.layouts)
            results = dict(zip(call.results, tensors_of(run(call, tensors)), strict=True))
            for slot, layout in enumerate(call.layouts, first):
                values[slot] = made(slot, layout, results.pop(slot))
            del tensors, results
            for slot in unneeded:
                del values[slot]
        contexts.clear_to(clears)
    return values


class Stretch:
    """While `real`, the calls have run, and are being recorded. Otherwise Python holds handles."""

    def __init__(self, root: RecordedCall, device: torch.device) -> None:
        self.device, self.draws = device, Draws(device)
        self.views: list[ViewCall] | None = None  # those that ran at once, while someone wants to know
        self.start(root)

    def start(self, root: RecordedCall) -> None:
        self.root = self.call = root
        self.handles: dict[int, Tensor] = {}
        self.outside: list[Tensor] = []
        self.known: set[int] = set()  # their ids
        self.numbers: list[Any] = []
        self.clears = 0
        self.disturbed = True  # since this was reset, Python has done more than make views and recorded calls
        self.real = False
        self.shadow: RecordedCall | None = None  # an older recording of the same calls with other numbers
        self._results: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # real ones, by id
        self.draws.first = None

    def live(self) -> tuple[int, ...]:
        """The handles that Python still holds, even weakly, or has given an attribute."""
        handles = self.handles
        values = handles.values()
        marks = map(or_, map(truth, map(vars, values)), map(weakref.getweakrefcount, values))
        return tuple(compress(handles, map(or_, list(map(_UNHELD.__lt__, _references(handles))), marks)))

    def slot_of(self, tensor: Tensor) -> int | None:
        if self.real:
            reference, slot = self._results.get(id(tensor), (None, None))
            return slot if reference is not None and reference() is tensor else None
        return next((slot for slot, handle in self.handles.items() if handle is tensor), None)

    def note_result(self, tensor: Tensor, slot: int) -> None:
        self._results[id(tensor)] = weakref.ref(tensor), slot

    def real_results(self) -> dict[int, Tensor]:
        """By slot, those that are still alive."""
        held = ((slot, reference()) for reference, slot in self._results.values())
        return {slot: tensor for slot, tensor in held if tensor is not None}

    def fill(self, slot: int, real: Tensor, call: RecordedCall, index: int) -> Tensor:
        """Give a live handle its value, and its recorded call another handle. Gives the real tensor."""
        filled, emptied = become(self.handles.pop(slot), real)
        call.handles[index] = new_handle(call.layouts[index], self.device) if emptied is None else emptied
        return filled

    def abandon(self, live: Sequence[int]) -> None:
        """Python keeps these handles though they never got a value, so no later call may answer with them."""
        for slot in (each for each in live if each in self.handles):
            call, index = self.call.place_of(slot)
            call.handles[index] = new_handle(call.layouts[index], self.device)

    def run_eagerly(self, live: tuple[int, ...]) -> dict[int, Tensor]:
        """Launch each pending call, with autograd as in plain PyTorch. Gives what the live handles became."""
        numbers, wanted = iter(self.numbers), set(live)

        def run(call: RecordedCall, tensors: list[Tensor]) -> Any:
            args, kwargs = call.arguments(tensors, next(numbers) if call.formula else None, self.device)
            return call.func(*args, **kwargs)

        def made(slot: int, layout: TensorLayout, real: Tensor) -> Tensor:
            return self.fill(slot, real, *self.call.place_of(slot)) if slot in wanted else real

        after = self.draws.rewind()
        try:
            return run_calls(self.call, self.clears, live, self.device, self.outside.__getitem__, run, made)
        finally:
            if after is not None:
                self.draws.restore(after)
