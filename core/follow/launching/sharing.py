"""Notices where cutting a backward into graphs would change how its sums round, and has that cut made exact.

The first time through, the calls are real. So a cut is marked before it has any graph.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..calls.context import GRAD
from ..calls.recording import RecordedCall
from ..calls.stretch import Stretch

_CAST = "shares autocast's copy of a weight with the calls after it"
_VIEWS = "leaves several views of one tensor, and later calls use them"
SECOND_ORDER = "is differentiated twice"
_MOST_OPEN = 1024


class _Uses(NamedTuple):
    """Of a stretch's tensors from outside, by their places."""

    cast: list[tuple[int, int]]  # with the count of clears at the time
    repeated: list[int]
    learns: bool


def _uses_of(last: RecordedCall) -> _Uses:
    if last.uses is None:
        outside = [like for call in last.path() for like in call.new_outside]
        counts: Counter[int] = Counter()
        cast = {}
        for call in (each for each in last.path() if each.context[GRAD]):
            for at in (~source for source in call.sources if source < 0 and outside[~source].requires_grad):
                counts[at] += 1
                if call.caches_casts and outside[at].is_leaf:
                    cast[at] = call.clears
        last.uses = _Uses(list(cast.items()), [at for at, count in counts.items() if count > 1], bool(counts))
    return last.uses


class Sharing:
    """All by the id of a tensor, which is kept alive until backward."""

    def __init__(self) -> None:
        self._cast: dict[int, tuple[Tensor, RecordedCall | None]] = {}
        self._summed: dict[int, tuple[Tensor, RecordedCall]] = {}
        self._views: dict[int, tuple[Tensor, RecordedCall]] = {}
        self._open: list[RecordedCall] = []

    def used(self, ids: set[int]) -> str | None:
        """These tensors are used with grad mode on. Gives why that must be eager."""
        for key in ids & self._summed.keys() if self._summed else ():
            self._summed[key][1].sums_apart = True
        for key in ids & self._views.keys() if self._views else ():
            self._views[key][1].eager_for = _VIEWS
        earlier = [self._cast[key][1] for key in ids & self._cast.keys()] if self._cast else []
        for call in filter(None, earlier):
            call.eager_for = _CAST
        return _CAST if earlier else None

    def stretch_uses(self, stretch: Stretch) -> str | None:
        watching = self._open or self._cast
        return self.used(stretch.known) if watching and _uses_of(stretch.call).learns else None

    def note_cut(self, stretch: Stretch) -> None:
        last, outside = stretch.call, stretch.outside
        if not (uses := _uses_of(last)).learns:
            return
        if len(self._open) >= _MOST_OPEN:  # grad mode is on, and no backward comes
            self.forget()
        self._open.append(last)
        self._cast |= {
            id(outside[at]): (outside[at], last) for at, clears in uses.cast if clears == stretch.clears
        }
        self._summed |= {id(outside[at]): (outside[at], last) for at in uses.repeated}

    def note_views(self, views: Iterable[Tensor], last: RecordedCall) -> None:
        self._views |= {id(each): (each, last) for each in views}

    def note_cast(self, tensors: Iterable[Tensor]) -> None:
        """By an eager call."""
        self._cast |= {id(each): (each, None) for each in tensors if each.requires_grad and each.is_leaf}

    def casts_cleared(self) -> None:
        self._cast.clear()

    def differentiated_twice(self) -> None:
        for call in self._open:
            call.eager_for = SECOND_ORDER

    def forget(self) -> None:
        self._cast, self._summed, self._views, self._open = {}, {}, {}, []
