"""Turns epochs of batches into blocks of steps, and knows the position in the data."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graphs.nesting import Node, first_foreign, flatten, unflatten
from ..graphs.pinned import PinnedPool
from ..stepping.failure import TrainingError
from . import randomness
from .blocks import Block, Fetched, Layout, LooseBatch, memory_order
from .gathering import Gatherer
from .overlap import copies_that_overlap, overlap
from .source import Source

_LAYOUTS = 1024
_GATHER_IN_PLACE_BYTES = 1 << 16
_CHANNELS_LAST = (0, 2, 3, 1)
_DREW_EARLY = (
    "The data has begun to draw from the generator that dropout uses, while {} steps were fetched ahead. "
    "If the step draws too, their numbers differ from a plain loop's. Set `graph.unroll: 1` to avoid that."
)
_REARRANGED = (
    "The step has changed a dict, list or other container in its batch, and the data gives that batch again "
    "without the change: the step gets a copy. Write into the batch's tensors, or into a dict of your own."
)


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
        gradient_matters: Callable[[Tensor], bool],
        warn: Callable[[str], None],
    ) -> None:
        self._gradient_matters = gradient_matters
        self._source, self._device, self._warn = source, device, warn
        self._epochs, self._accumulate, self._channels_last = epochs, accumulate, channels_last
        self._stop_at_epochs = stop_at_epochs
        self._layouts: dict[Hashable, Layout] = {}
        self._pinned, self._gatherer = PinnedPool(), Gatherer()
        self._open = False
        self._taken = 0  # batches of this epoch
        self._bookmark: Any = None
        self._failure: Exception | None = None
        self._latest: list[Any] = []  # the last step's batches, as the data gave them
        self._rearranged: list[Any] | None = None  # the first whose copies the step did so to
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
            if not self.in_step and (count := sum(block.count for block in blocks)) > 1:
                self._warn(_DREW_EARLY.format(count))
            self.in_step = True
        return blocks

    def rearranged(self) -> None:
        """The step has changed a container of its batch. That matters only if the data keeps the batch."""
        if self._rearranged is None:
            self._rearranged = self._latest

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
            before = randomness.device_state(self._device)
            self._source.open(self.epoch, self._taken)
            self.in_step = not torch.equal(before, randomness.device_state(self._device))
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
                self._add(blocks, room, batches)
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
            latest, batches = [], []
            for batch in islice(self._source, count):
                latest.append(batch)
                batches.append(batch if count == 1 else self._safe_from_refills(batch))
        if self._rearranged and any(each is self._rearranged[0] for each in latest):
            self._rearranged = []
            self._warn(_REARRANGED)
        self._latest = latest
        return tuple(batches)

    def _safe_from_refills(self, batch: Any) -> Any:
        """A generator may fill the same tensors again for its next batch."""
        if not self._source.runs_user_code:
            return batch
        leaves, node = with_tensors(batch)
        return unflatten(node, self._copies(leaves), lambda x: x.copy() if isinstance(x, np.ndarray) else x)

    def _copies(self, leaves: list[Tensor]) -> list[Tensor]:
        """One that learns stays itself."""
        plain = [leaf for leaf in leaves if not (leaf.requires_grad and self._gradient_matters(leaf))]
        copies = copies_that_overlap(plain) if self._overlap(plain) else list(map(Tensor.clone, plain))
        made = {}
        for leaf, copy in zip(plain, copies, strict=True):
            own = made[id(leaf)] = copy if type(copy) is type(leaf) else copy.as_subclass(type(leaf))
            vars(own).update(vars(leaf) | vars(own))
        return [made.get(id(leaf), leaf) for leaf in leaves]

    def _is_more_than_values(self, leaf: Tensor) -> bool:
        """A packed copy would have neither its class and attributes, nor a way back for its gradient."""
        return (
            type(leaf) is not Tensor
            or bool(vars(leaf))
            or (leaf.requires_grad and self._gradient_matters(leaf))
        )

    def _overlap(self, leaves: list[Tensor]) -> bool:
        """Moving them to the device would part any others, in a plain loop too."""
        return overlap([leaf for leaf in leaves if leaf.device == self._device])

    def _no_batches(self) -> str:
        if self.epoch:
            return f"The data gave no batches in epoch {self.epoch + 1}: it can be read only once."
        return "The data gave no batches. It is empty, or too small for `drop_last` or for this many ranks."

    def _add(self, blocks: list[Fetched], room: int, batches: tuple[Any, ...]) -> None:
        (leaves, node), users = with_tensors(batches), self._source.runs_user_code
        originals = with_tensors(self._latest)[0] if users and self._accumulate > 1 else leaves
        originals = originals if len(originals) == len(leaves) else leaves  # a container was refilled
        layout = self._layout_of(leaves, node, list(map(memory_order, leaves)))
        if layout.edited or any(map(self._is_more_than_values, leaves)) or self._overlap(leaves):
            self.in_step |= users
            if room > 1 or originals is leaves:
                originals = []
            if room > 1 and users:
                leaves = self._copies(leaves)
            with torch.enable_grad():
                blocks.append(LooseBatch(layout, [leaf.to(self._device) for leaf in leaves], originals))
            return
        block = self._block_for(blocks, room, layout)
        for view, leaf in zip(block.views, leaves, strict=True):
            view[block.count].copy_(leaf)
        block.count, block.originals = block.count + 1, originals

    def _gather(self, blocks: list[Fetched], room: int, tensors: Sequence[Tensor], indices: Tensor) -> int:
        steps, accumulate, size = indices.shape
        shaped = [tensor[:1].expand(size, *tensor.shape[1:]) for tensor in tensors]
        leaves, node = flatten((shaped,) * accumulate)
        block = self._block_for(blocks, room, self._layout_of(leaves, node, [()] * len(leaves)), steps)
        for number, view in enumerate(block.views):
            micro, field = divmod(number, len(tensors))
            tensor, target, rows = tensors[field], view[block.count : block.count + steps], indices[:, micro]
            if target[0].nbytes >= _GATHER_IN_PLACE_BYTES and target[0].is_contiguous() and target.is_cpu:
                self._gatherer(tensor, rows, target)
            else:
                target.copy_(tensor.index_select(0, rows.reshape(-1)).view(target.shape))
        block.count, block.picks = block.count + steps, (*block.picks, (tensors, indices))
        return steps

    def _layout_of(self, leaves: list[Tensor], node: Node, orders: list[tuple[int, ...]]) -> Layout:
        if self._channels_last:
            orders = [_CHANNELS_LAST if x.dim() == 4 else own for x, own in zip(leaves, orders, strict=True)]
        key = (
            node,
            *orders,
            *[(leaf.shape, leaf.dtype, leaf.is_cuda, leaf.requires_grad) for leaf in leaves],
        )
        if (layout := self._layouts.get(key)) is None:
            layout = Layout(node, leaves, orders)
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
