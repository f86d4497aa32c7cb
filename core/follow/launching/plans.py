"""Chooses, for a stretch that has to run now, between a graph that it has, a new one, and eager calls."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from ...graphs.copier import Copier
from ..calls.context import INFERENCE
from ..calls.recording import RecordedCall
from ..calls.stretch import Stretch
from .delivery import Unfit
from .segment import Segment
from .store import MOST_GRAPHS, GraphStore

MOST_SEGMENTS = 4  # of one plan: for launches that wait for their backward, or weights that take turns
MOST_CAPTURES = 12  # of one plan, in a row with few launches between them
FEW_LAUNCHES = 50
MOST_SCALARS = 16  # of one plan, that can be read early
FEWEST_OPS = 2  # a graph of fewer costs more than it saves

_NO_ROOM = (
    f"would need a graph beyond the budget: {MOST_GRAPHS} graphs, and enough memory left for an eager step"
)
_BUSY = f"runs over {MOST_SEGMENTS} times before its backward, or its results are kept with their history"
_MOVING = "reads tensors that keep moving in memory"
_ALIASED = "writes to a tensor that shares its memory with another of its inputs"


def remember_memory(last: RecordedCall, outside: Sequence[Tensor]) -> None:
    last.memory_seen = [(weakref.ref(each.untyped_storage()), each.data_ptr()) for each in outside]


class Plan:
    """For one stretch and one set of results that Python still holds."""

    def __init__(self, last: RecordedCall, live: tuple[int, ...]) -> None:
        self._last, self._live = last, live
        self._segments: list[Segment] = []
        self._captures = self._launches = self._moves = 0
        self.ops = sum(call.ops for call in last.path())
        self.waits = 2 if len(last.plans) >= 2 or _has_many_shapes(last) else 0  # visits before a capture
        self.unfit: str | Exception | None = None
        self.written = last.written_outside
        self.scalars: list[int] = []  # slots
        self.reads_early: dict[int, Tensor] = {}  # by slot, the copies on the host of those that get read
        self.copy_early: Copier | None = None  # into those
        counts_versions = not any(call.context[INFERENCE] for call in last.path())
        learning = defaultdict(list)
        for slot in live:
            maker = last.maker(slot)
            layout = maker.layouts[slot - maker.made]
            is_own = last.memory_of(slot) >= 0 and counts_versions
            if not layout.shape and is_own and len(self.scalars) < MOST_SCALARS:
                self.scalars.append(slot)
            if layout.requires_grad or last.hides_requires_grad:
                learning[last.memory_of(slot)].append(slot)
        self.views = [slot for memory, slots in learning.items() if memory < 0 or slots[1:] for slot in slots]
        self.views_tried = not self.views

    def ready(self, outside: list[Tensor]) -> Segment | None:
        for segment in self._segments:
            if not segment.busy and segment.fits(outside) and segment.usable:
                self._launches += 1
                return segment
        return None

    def segment(self, stretch: Stretch, store: GraphStore) -> Segment | str | Exception | None:
        """Else why there is none, or None if it is only too early or too small for one."""
        outside, last = stretch.outside, self._last
        if (segment := self.ready(outside)) is not None:
            return _ALIASED if segment.loses_a_write(outside) else segment
        if self.unfit is not None or self.ops < FEWEST_OPS:
            return self.unfit
        try:
            if self.waits:
                self.waits -= 1
                return None
            return self._make_room(stretch, store) or self._capture(stretch, store)
        finally:
            remember_memory(last, outside)

    def release(self) -> None:
        self._captures -= min(self._captures, len(self._segments))
        self._segments = []

    def _make_room(self, stretch: Stretch, store: GraphStore) -> str | None:
        self._segments = [each for each in self._segments if each.usable]
        if self._launches >= FEW_LAUNCHES * self._captures:
            self._captures = self._launches = 0
        if self._captures >= MOST_CAPTURES:
            self.unfit = _MOVING
            return _MOVING
        moved = [each for each in self._segments if not each.fits(stretch.outside)]
        if len(self._segments) >= MOST_SEGMENTS:
            if not moved:
                return _BUSY
            self._segments.remove(moved[0])
            store.unused += 1
        self._moves += bool(moved)
        return None if store.has_room() else _NO_ROOM

    def _capture(self, stretch: Stretch, store: GraphStore) -> Segment | str | Exception:
        seen = self._last.memory_seen or [(lambda: None, 0)] * len(stretch.outside)
        fixed = [
            (storage() is tensor.untyped_storage() and address == tensor.data_ptr())
            or (type(tensor) is nn.Parameter and self._moves < MOST_SEGMENTS)
            for tensor, (storage, address) in zip(stretch.outside, seen, strict=True)
        ]
        self._captures += 1
        try:
            segment = Segment(stretch, self._live, fixed, store)
        except Exception as error:
            store.unused += 1
            self.unfit = str(error) if isinstance(error, Unfit) else error
            return self.unfit
        self._segments.append(segment)
        return _ALIASED if segment.loses_a_write(stretch.outside) else segment


def _has_many_shapes(last: RecordedCall) -> bool:
    return any(
        call.parent is not None and len(call.parent.children.get(call.func, ())) > 4 for call in last.path()
    )
