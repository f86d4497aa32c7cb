"""Steps packed into blocks of bytes, one row a step, so that many reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs._torch import version
from ..graphs.buffers import overlaps_itself
from ..graphs.nesting import Constant, Node, first_foreign, unflatten
from ..graphs.pinned import PinnedPool

# Kernels are chosen by alignment. Every tensor gets the same in every row, so results match bit for bit.
ALIGNMENT = 256
_KEPT_VIEWS = 128


class _Field(NamedTuple):
    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]  # as stored
    order: tuple[int, ...]  # which dimension of the tensor each of those is; empty if they are in order
    requires_grad: bool


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions as they lie in a copy, outermost first. Views, and where a draw lands, depend on it."""
    if tensor.is_contiguous():
        return ()
    strides = torch.empty_like(tensor, device="meta").stride()
    order = sorted(range(len(strides)), key=lambda at: -strides[at])
    return () if order == sorted(order) else tuple(order)


class Layout(Constant):
    """Where each tensor of a step's micro-batches lies in a row."""

    def __init__(self, node: Node, leaves: Sequence[Tensor], orders: Sequence[tuple[int, ...]]) -> None:
        self.node, self.foreign = node, first_foreign(node) is not None
        self.on_device = any(leaf.is_cuda for leaf in leaves)
        self._fields, start = [], 0
        for leaf, order in zip(leaves, orders, strict=True):
            shape = tuple([leaf.shape[at] for at in order] or leaf.shape)
            self._fields.append(
                _Field(start, start + leaf.nbytes, leaf.dtype, shape, order, leaf.requires_grad)
            )
            start += -(-leaf.nbytes // ALIGNMENT) * ALIGNMENT
        self.row_bytes = max(start, ALIGNMENT)
        self._cut: dict[tuple[int, int], tuple[Tensor, list[Tensor]]] = {}
        self.edited = False  # the step changes such a batch in place, and the data may keep it

    def cut_up(self, flat: Tensor, pinned: bool) -> tuple[Tensor, list[Tensor]]:
        """As rows, and their tensors. Pinned memory comes round again, so its views are kept."""
        key = flat.data_ptr(), flat.numel()
        if (found := self._cut.get(key)) is None:
            rows = flat.view(-1, self.row_bytes)
            found = rows, self.views(rows)
            if pinned and len(self._cut) < _KEPT_VIEWS:
                self._cut[key] = found
        return found

    def views(self, rows: Tensor) -> list[Tensor]:
        """The tensors inside one row, or inside [steps, row_bytes] with steps as their first dimension."""
        views = []
        for field in self._fields:
            view = rows[..., field.start : field.end].view(field.dtype).view((*rows.shape[:-1], *field.shape))
            if count := len(field.order):
                view = view.movedim(list(range(-count, 0)), [at - count for at in field.order])
            views.append(view)
        return views

    def leaves(self, row: Tensor) -> list[Tensor]:
        # `.data` gives each its own version counter: changing one in place must not invalidate the others.
        leaves = [view.data for view in self.views(row)]
        for leaf, each in zip(leaves, self._fields, strict=True):
            leaf.requires_grad = each.requires_grad
        return leaves

    def batches(self, leaves: Sequence[Tensor], device: torch.device) -> Any:
        return unflatten(self.node, leaves, lambda thing: moved(thing, device))


def moved(thing: Any, device: torch.device) -> Any:
    return thing.to(device) if hasattr(thing, "to") else thing


@dataclass
class Block:
    layout: Layout
    buffer: Tensor  # uint8 [capacity, row_bytes]
    views: list[Tensor]
    copied: torch.cuda.Event | None  # for a pinned buffer, which is on loan until the next fetch
    count: int = 0
    originals: Sequence[Tensor] = ()  # what its last row is a copy of
    picks: tuple[tuple[Sequence[Tensor], Tensor], ...] = ()  # a dataset's tensors, and indices into them

    @classmethod
    def empty(cls, layout: Layout, capacity: int, device: torch.device, pinned: PinnedPool) -> "Block":
        nbytes, copied = capacity * layout.row_bytes, None
        if device.type == "cuda" and not layout.on_device:
            flat, copied = pinned.take(nbytes)
        else:
            flat = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return cls(layout, *layout.cut_up(flat, copied is not None), copied)

    def write_back(self, row: Tensor) -> None:
        self.layout.edited |= _write_back(self.originals, self.layout.views(row))


@dataclass
class LooseBatch:
    """One step's own tensors, which a row could not stand for: they are more than their values, or what the
    step writes to them must show."""

    layout: Layout
    leaves: list[Tensor]
    originals: Sequence[Tensor] = ()  # if those are copies
    count: int = 1

    def __post_init__(self) -> None:
        self._versions = list(map(version, self.leaves)) if self.originals else []

    def write_back(self) -> None:
        if self.originals and list(map(version, self.leaves)) != self._versions:
            _write_back(self.originals, self.leaves)


@torch.no_grad()
def _write_back(originals: Sequence[Tensor], copies: Sequence[Tensor]) -> bool:
    """The step has changed the copies, where a plain loop would have changed the tensors on the device."""
    pairs = zip(originals, copies, strict=False)
    own = [(one, copy) for one, copy in pairs if one.device == copy.device and not overlaps_itself(one)]
    for original, copy in own:
        if original is not copy and original.shape == copy.shape:
            original.data.copy_(copy)
    return bool(own)


Fetched = Block | LooseBatch


class Stage:
    """Two device buffers that take turns, filled on a second stream while the block before still trains."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            # Another priority means another pool of streams, so this is never the one being captured.
            self._stream = torch.cuda.Stream(device, priority=-1)
            self._buffers = [torch.empty(0, dtype=torch.uint8, device=device) for _ in range(2)]
            self._consumed = [torch.cuda.Event() for _ in range(2)]
            self._turn = 0

    def upload(self, block: Block) -> Tensor:
        """Rows that came from a pinned buffer are overwritten two uploads later."""
        rows = block.buffer[: block.count]
        if block.copied is None:
            return rows
        main = torch.cuda.current_stream(self._device.index)
        self._consumed[self._turn].record(main)
        turn = self._turn = 1 - self._turn
        if len(self._buffers[turn]) < rows.numel():
            self._buffers[turn] = torch.empty(rows.numel(), dtype=torch.uint8, device=self._device)
            self._consumed[turn].record(main)  # queued kernels may still use the memory it was given
        staged = self._buffers[turn][: rows.numel()].view(rows.shape)
        self._stream.wait_event(self._consumed[turn])
        torch.cuda.set_stream(self._stream)
        try:
            staged.copy_(rows, non_blocking=True)
        finally:
            torch.cuda.set_stream(main)
        block.copied.record(self._stream)
        main.wait_event(block.copied)
        return staged
