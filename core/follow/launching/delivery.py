"""From a graph's static results to tensors of Python's own, that share memory just as the originals would."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...graphs.buffers import FreshCopies, is_packed
from ...graphs.copier import span_of
from ...graphs.undo import storage_id
from .._torch import base_of
from ..calls.recording import RecordedCall
from ..calls.stretch import Stretch


class Unfit(Exception):
    """A graph would not give plain PyTorch's result. The text completes a sentence about the stretch."""


class Geometry(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, origin: int) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()) - origin)

    def in_(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.stride, tensor.storage_offset() + self.offset)


class _View(NamedTuple):
    """A live result that is made again, from an owner or from a tensor from outside (~n)."""

    slot: int
    base: int
    place: Geometry
    inner: Tensor


class Marks(Protocol):
    def mark_view(self, inner: Tensor, real: Tensor) -> None: ...


_Copy = tuple[Tensor, list[Geometry] | None]  # with its owners' places in it; None if it is its one owner


class _Copying:
    def __init__(self, copies: list[_Copy], device: torch.device) -> None:
        self._copies = copies
        self._has_parts = any(places is not None for _, places in copies)
        self._make = FreshCopies([static for static, _ in copies], device)

    def __call__(self) -> list[Tensor]:
        made = self._make()
        if not self._has_parts:
            return made
        owners = []
        for copy, (_, places) in zip(made, self._copies, strict=True):
            owners += [copy] if places is None else [place.in_(copy).detach() for place in places]
        return owners


class Delivery:
    """An owner is a result that is no view in autograd's eyes. `inner` has each as the capture made it."""

    def __init__(
        self, last: RecordedCall, results: dict[int, Tensor], inputs: dict[int, Tensor], device: torch.device
    ) -> None:
        self.inner: list[Tensor] = []
        self._copies: list[_Copy] = []
        self._device, self._spent_tried = device, False
        self._spent: _Copying | None = None
        self._slots: list[int | None] = []  # of the owners; None for a base that only its views keep alive
        self._views: list[_View] = []
        by_memory: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for slot, tensor in results.items():
            if tensor.requires_grad and tensor.grad_fn is None:
                raise Unfit("keeps a view that was made without grad mode")
            by_memory[last.memory_of(slot)][slot] = tensor
        for memory, members in by_memory.items():
            dtypes = {each.dtype for each in (*members.values(), *([inputs[~memory]] if memory < 0 else []))}
            if len(dtypes) > 1:
                raise Unfit("keeps views of one memory with different dtypes")
            if memory >= 0:
                self._plan_copy(members)
                continue
            origin = int(inputs[~memory].storage_offset())
            self._views += [
                _View(slot, memory, Geometry.of(each, origin), each) for slot, each in members.items()
            ]
        self._usual = _Copying(self._copies, device)
        self._held = [
            (at, slot, *last.place_of(slot)) for at, slot in enumerate(self._slots) if slot is not None
        ]

    @property
    def views(self) -> list[Tensor]:
        return [each.inner for each in self._views if each.inner.requires_grad]

    def owner_of(self, slot: int) -> int | None:
        return self._slots.index(slot) if slot in self._slots else None

    def prepare_spent(self, with_history: Callable[[Tensor, Tensor], Tensor]) -> bool:
        """Whether `copy_out` can give copies that have such a history, at no cost."""
        if not self._spent_tried:
            self._spent_tried, owners, copies = True, iter(self.inner), list[_Copy]()
            for static, places in self._copies:
                own = [next(owners) for _ in range(len(places) if places else 1)]
                if not any(each.requires_grad for each in own):
                    copies.append((static, places))
                elif not places:
                    copies.append((with_history(static, own[0]), None))
            self._spent = _Copying(copies, self._device) if len(copies) == len(self._copies) else None
        return self._spent is not None

    def copy_out(self, spent: bool) -> list[Tensor]:
        """With grad mode on."""
        return ((spent and self._spent) or self._usual)()

    def hand_over(self, stretch: Stretch, owners: list[Tensor], marks: Marks) -> dict[int, Tensor]:
        """With grad mode on. Views come last, since they hold on to their base."""
        filled = {}
        for at, slot, maker, index in self._held:
            owners[at] = filled[slot] = stretch.fill(slot, owners[at], maker, index)
        for slot, at, place, inner in self._views:
            base = owners[at] if at >= 0 else stretch.outside[~at]
            view = place.in_(base if inner.requires_grad else base.detach())
            filled[slot] = stretch.fill(slot, view, *stretch.call.place_of(slot))
            if inner.requires_grad:
                marks.mark_view(inner, filled[slot])
        return filled

    def _plan_copy(self, members: dict[int, Tensor]) -> None:
        families: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for slot, tensor in members.items():
            families[id(base_of(tensor)) if tensor.requires_grad else ~slot][slot] = tensor
        owners: list[Tensor] = []
        for family in families.values():
            first = next(iter(family.values()))
            owner = first if len(family) == 1 else base_of(first)
            self._slots.append(next((slot for slot, each in family.items() if each is owner), None))
            at, origin = len(self.inner) + len(owners), int(owner.storage_offset())
            others = ((slot, each) for slot, each in family.items() if each is not owner)
            self._views += [_View(slot, at, Geometry.of(each, origin), each) for slot, each in others]
            owners.append(owner)
        self.inner += owners
        self._copies.append(_copy_for(owners))


def _copy_for(owners: Sequence[Tensor]) -> tuple[Tensor, Any]:
    if len({storage_id(each) for each in owners}) > 1:
        raise Unfit("shares memory in another way in a capture")
    with torch.inference_mode(owners[0].is_inference()):
        if len(owners) == 1 and is_packed(owners[0]):
            return owners[0].detach(), None
        start = min(int(each.storage_offset()) for each in owners)
        end = max(int(each.storage_offset()) + span_of(each) for each in owners)
        return owners[0].detach().as_strided((end - start,), (1,), start), [
            Geometry.of(each, start) for each in owners
        ]
