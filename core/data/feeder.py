"""Turns epochs of batches into blocks of steps, and knows the position in the data."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graphs.nesting import Node, first_foreign, flatten, own_copy, unflatten
from ..graphs.pinned import PinnedPool
from ..stepping.failure import TrainingError
from . import randomness
from .blocks import Block, Fetched, Layout, LooseBatch
from .gathering import Gatherer
from .overlap import copies_that_overlap, overlap
from .source import Source

_LAYOUTS = 1024
_GATHER_IN_PLACE_BYTES = 1 << 16


def with_tensors(batch: Any) -> tuple[list[Tensor], Node]:
    """`flatten`, with numpy's numeric arrays as tensors."""

    def convert(thing: Any) -> Any:
        numeric = isinstance(thing, np.ndarray) and thing.dtype.kind in "biufc"
        return torch.from_numpy(thing.copy()) if numeric else thing

    leaves, node = flatten(batch)
    return flatten(unflatten(node, leaves, convert)) if first_foreign(node) else (leaves, node)


class Feeder:
    """Runs on the engine's thread, while the device works through earlier launches.

    All that is fetched is trained before the next fetch, so this position is the consumed one, and the
    data never races the model for a global generator.
    """

    def __init__(
        self,
        source: Source,
        device: torch.device,
        stop_at_epochs: bool,
        *,
        epochs: int | None,
        accumulate: int,
        channels_last: bool,
    ) -> None:
        self._source, self._device = source, device
        self._epochs, self._accumulate, self._channels_last = epochs, accumulate, channels_last
        self._stop_at_epochs = stop_at_epochs
        self._layouts: dict[Hashable, Layout] = {}
        self._pinned, self._gatherer = PinnedPool(), Gatherer()
        self._open = False
        self._taken = 0  # batches of this epoch
        self._bookmark: Any = None
        self._failure: Exception | None = None
        self.epoch = 0  # finished ones
        self.steps_between_stops: int | None = None
        self.in_step = False  # the data shares a generator or memory with the step: do not fetch it ahead

    @property
    def exhausted(self) -> bool:
        epochs = self._epochs
        return (epochs is not None and self.epoch >= epochs) or (self.epoch > 0 and not self._source.repeats)

    def fetch(self, steps: int) -> list[Fetched]:
        """Up to `steps` steps; fewer, or none, at the end of an epoch that matters."""
        if self._failure is not None:
            raise self._failure
        blocks: list[Fetched] = []
        self._pinned.recycle()
        before = randomness.device_state(self._device) if self._source.runs_user_code else None
        try:
            self._fill(blocks, steps)
        except Exception as error:
            if not blocks:
                raise
            self._failure = error  # the batches before it train first
        if before is not None and not torch.equal(before, randomness.device_state(self._device)):
            self.in_step = True
        return blocks

    def state_dict(self) -> dict[str, Any]:
        bookmark = self._bookmark if self._open else self._source.bookmark(self._device)
        return {
            "epoch": self.epoch,
            "taken": self._taken,
            "batches": self._source.batches,
            "bookmark": bookmark,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """False if the data has changed, so the epoch starts over. It may draw from the global generators."""
        same = state["batches"] == self._source.batches
        self.epoch, self._taken = state["epoch"], state["taken"] if same else 0
        self._bookmark = state["bookmark"] if same else None
        if self._bookmark is not None:
            self._source.rewind(self._bookmark, self.epoch, self._device)
        if self._taken:
            self._source.open(self.epoch, self._taken)
            self._open = True
        return same

    def close(self) -> None:
        self._source.close()
        self._gatherer.close()

    @torch.no_grad()
    def _fill(self, blocks: list[Fetched], room: int) -> None:
        accumulate = self._accumulate
        while room and not self.exhausted:
            if not self._open:
                self._bookmark = self._source.bookmark(self._device)
                self._source.open(self.epoch)
                self._open = True
            if bulk := self._source.indices(room * accumulate, accumulate):
                tensors, indices = bulk
                self._taken += len(indices)
                room -= self._gather(blocks, room, tensors, indices.view(-1, accumulate, indices.shape[1]))
            elif batches := self._next_batches(accumulate):
                self._taken += len(batches)
                self._add(blocks, room, *with_tensors(batches))
                room -= 1
            elif not self._taken:
                raise TrainingError(self._no_batches())
            else:
                full = self._source.full_batches or self._taken - 1  # the last may be short
                self.epoch, self._taken, self._open = self.epoch + 1, 0, False
                if self._stop_at_epochs:
                    self.steps_between_stops = max(1, full // accumulate)
                    return

    def _next_batches(self, count: int) -> tuple[Any, ...]:
        with torch.enable_grad():  # the user's code runs as it would in a plain loop
            batches = islice(self._source, count)
            return tuple(batches if count == 1 else map(self._safe_from_refills, batches))

    def _safe_from_refills(self, batch: Any) -> Any:
        """A generator may fill the same tensors again for its next batch."""
        if not self._source.runs_user_code:
            return batch
        leaves, node = flatten(batch)
        return unflatten(node, copies_that_overlap(leaves)) if self._overlap(leaves) else own_copy(batch)

    def _overlap(self, leaves: list[Tensor]) -> bool:
        """Moving them to the device would part any others, in a plain loop too."""
        return overlap([leaf for leaf in leaves if leaf.device == self._device])

    def _no_batches(self) -> str:
        if self.epoch:
            return f"The data gave no batches in epoch {self.epoch + 1}: it can be read only once."
        return "The data gave no batches. It is empty, or too small for `drop_last` or for this many ranks."

    def _add(self, blocks: list[Fetched], room: int, leaves: list[Tensor], node: Node) -> None:
        layout = self._layout_of(leaves, node)
        if layout.edited or self._overlap(leaves):
            self.in_step |= self._source.runs_user_code
            if room > 1 and self._source.runs_user_code:
                leaves = copies_that_overlap(leaves)
            with torch.enable_grad():
                blocks.append(LooseBatch(layout, [leaf.to(self._device) for leaf in leaves]))
            return
        block = self._block_for(blocks, room, layout)
        for view, leaf in zip(block.views, leaves, strict=True):
            view[block.count].copy_(leaf)
        block.count, block.originals = block.count + 1, leaves

    def _gather(self, blocks: list[Fetched], room: int, tensors: Sequence[Tensor], indices: Tensor) -> int:
        steps, accumulate, size = indices.shape
        shaped = [tensor[:1].expand(size, *tensor.shape[1:]) for tensor in tensors]
        block = self._block_for(blocks, room, self._layout_of(*flatten((shaped,) * accumulate)), steps)
        for number, view in enumerate(block.views):
            micro, field = divmod(number, len(tensors))
            tensor, target, rows = tensors[field], view[block.count : block.count + steps], indices[:, micro]
            if target[0].nbytes >= _GATHER_IN_PLACE_BYTES and target[0].is_contiguous() and target.is_cpu:
                self._gatherer(tensor, rows, target)
            else:
                target.copy_(tensor.index_select(0, rows.reshape(-1)).view(target.shape))
        block.count, block.picks = block.count + steps, (*block.picks, (tensors, indices))
        return steps

    def _layout_of(self, leaves: list[Tensor], node: Node) -> Layout:
        key = (node, tuple([(leaf.shape, leaf.dtype, leaf.is_cuda, leaf.requires_grad) for leaf in leaves]))
        if (layout := self._layouts.get(key)) is None:
            layout = Layout(node, leaves, self._channels_last)
            if not layout.foreign and len(self._layouts) < _LAYOUTS:
                self._layouts[key] = layout
        return layout

    def _block_for(self, blocks: list[Fetched], room: int, layout: Layout, steps: int = 1) -> Block:
        last = blocks[-1] if blocks else None
        if isinstance(last, Block) and last.layout is layout:
            if last.count + steps <= len(last.buffer):
                return last
        elif len(blocks) >= 3:  # where shapes keep changing, room for the whole fetch would be wasted
            room = steps
        blocks.append(block := Block.empty(layout, room, self._device, self._pinned))
        return block
