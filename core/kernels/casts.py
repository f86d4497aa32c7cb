"""Autocast's casts of the weights, and of their gradients, without a kernel for each.

This acts only in a capture, and changes no bit. A cast is handed a copy that another kernel has made earlier
in the same launch, if nothing can have written to the weight since. Each copy is handed out once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ..graphs._torch import TorchDispatchMode
from ..graphs.branching._ops import CAST
from ..graphs.branching.spreading import Spreader, Stamp
from .launching import DeclaredKernel
from .slots import SOURCE, THREADS, WeightSlot, fits_a_slot, laid_out_like, launches

MOST_ELEMENTS = 64 << 20  # their copies and their half-precision gradients take 256 MB


class _Copy(NamedTuple):
    weight: Tensor
    tensor: Tensor
    stamp: Stamp  # of the weight


class _Widened(NamedTuple):
    """A float32 tensor is the cast of `source`."""

    source: Tensor
    source_stamp: Stamp
    stamp: Stamp
    nodes: tuple[int, ...]


class _CastLog(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.weights: dict[int, Tensor] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is CAST and type(args[0]) is torch.nn.Parameter and kwargs.get("dtype") == self._dtype:
            self.weights[id(args[0])] = args[0]
        return func(*args, **kwargs)


class WeightCopies:
    """Raises DriverError where its kernel cannot be built."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._kernel = DeclaredKernel(SOURCE, "cast_weights", device)
        self._weights: dict[int, Tensor] = {}  # by id
        self._shapes: set[torch.Size] = set()
        self._spreader: Spreader | None = None
        self._ready: dict[int, _Copy] = {}  # by the weight's address
        self._next: dict[int, Tensor] = {}  # by the weight's id: for the update to fill
        self._widened: WeakKeyDictionary[UntypedStorage, _Widened] = WeakKeyDictionary()
        self._room = self._steps_left = 0
        self._steps = 1

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Which weights an eager step casts. The smallest gain the most."""
        with _CastLog(self._dtype) as log:
            yield
        self._weights, room = {}, MOST_ELEMENTS
        for weight in sorted(log.weights.values(), key=Tensor.numel):
            if 0 < weight.numel() <= room:
                self._weights[id(weight)], room = weight, room - weight.numel()
        self._shapes = {each.shape for each in self._weights.values()}

    @contextmanager
    def launching(self, steps: int) -> Iterator[None]:
        """A capture inside holds that many steps. A wrong number costs only time."""
        self._steps = steps
        try:
            yield
        finally:
            self._steps = 1

    @contextmanager
    def capturing(self, spreader: Spreader) -> Iterator[None]:
        self._spreader, spreader.on_cast, self._steps_left = spreader, self._cast, self._steps
        try:
            yield
        finally:
            self._spreader, self._ready, self._next = None, {}, {}
            self._widened.clear()

    def begin_step(self) -> None:
        """Cast all that the last update has not left a good copy of."""
        if self._spreader is None:
            return
        self._steps_left, self._room = self._steps_left - 1, MOST_ELEMENTS
        self._widened.clear()
        due = [each for each in self._weights.values() if fits_a_slot(each, self._device)]
        slots = [WeightSlot(each, copy=self._new_copy(each)) for each in due if not self._is_ready(each)]
        for some, blocks, packed in launches(slots):
            self._kernel.launch(blocks, THREADS, packed, [s.weight for s in some], [s.copy for s in some])
        self.made(slots)
        # Memory that was taken after backward could not be written before that had ended.
        learning = [each for each in due if each.requires_grad] if self._steps_left > 0 else []
        self._next = {id(each): self._new_copy(each) for each in learning}

    def narrowed(self, slot: WeightSlot) -> WeightSlot:
        """With the gradient as it was before its cast, and room for the next step's copy."""
        if (spreader := self._spreader) is None or (grad := slot.grad) is None:
            return slot
        if laid_out_like(copy := self._next.pop(id(slot.weight), None), slot.weight, self._dtype):
            slot = slot._replace(copy=copy)
        widened = self._widened.pop(grad.untyped_storage(), None)
        if widened is None or grad.storage_offset() or spreader.stamp(grad) != widened.stamp:
            return slot
        unchanged = spreader.stamp(widened.source)[:2] == widened.source_stamp[:2]
        if not (unchanged and laid_out_like(widened.source, slot.weight, self._dtype)):
            return slot
        spreader.spare(grad, widened.nodes)
        return slot._replace(grad=widened.source)

    def made(self, slots: list[WeightSlot]) -> None:
        """A kernel has just filled their copies."""
        for slot in slots:
            if self._spreader is not None and slot.copy is not None:
                stamp = self._spreader.stamp(slot.weight)
                self._ready[slot.weight.data_ptr()] = _Copy(slot.weight, slot.copy, stamp)

    def _new_copy(self, weight: Tensor) -> Tensor:
        return torch.empty_strided(weight.shape, weight.stride(), dtype=self._dtype, device=self._device)

    def _is_ready(self, weight: Tensor) -> bool:
        copy = self._ready.get(weight.data_ptr())
        if copy is None or self._spreader is None or copy.weight is not weight:
            return False
        same = copy.tensor.shape == weight.shape and copy.tensor.stride() == weight.stride()
        return same and self._spreader.stamp(weight)[:2] == copy.stamp[:2]

    def _cast(self, source: Tensor, dtype: torch.dtype, cast: Callable[[], Tensor]) -> Tensor:
        if dtype == self._dtype and id(source) in self._weights and self._is_ready(source):
            return self._ready.pop(source.data_ptr()).tensor
        result, spreader = cast(), self._spreader
        widens = (source.dtype, dtype) == (self._dtype, torch.float32) and source.shape in self._shapes
        if widens and spreader is not None and spreader.last_nodes and source.numel() <= self._room:
            self._room, nodes = self._room - source.numel(), spreader.last_nodes
            if laid_out_like(source, result, self._dtype):
                stamps = spreader.stamp(source), spreader.stamp(result)
                self._widened[result.untyped_storage()] = _Widened(source.detach(), *stamps, nodes)
        return result
