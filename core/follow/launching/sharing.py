"""Notices where cutting a backward into graphs would change how its sums round, and has that cut made exact.

A cut that must be eager is mostly marked before it has any graph, since the first time its calls are real.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls.arguments import tensors_of
from ..calls.context import GRAD
from ..calls.recording import RecordedCall
from ..calls.stretch import Stretch
from .bridge import Launch

_CAST = "shares autocast's copy of a weight with the calls after it"
_VIEWS = "leaves several views of one tensor, and later calls use them"
DATA_REPLACED = "makes a tensor whose `.data` is then replaced"
SECOND_ORDER = "is differentiated twice"
_MOST_OPEN = 1024


class _Uses(NamedTuple):
    """Of a stretch's tensors from outside, by their places."""

    cast: list[tuple[int, int]]  # with the count of clears at the time
    learns: bool


def _uses_of(last: RecordedCall) -> _Uses:
    if last.uses is None:
        outside = [like for call in last.path() for like in call.new_outside]
        cast, learns = {}, False
        for call in (each for each in last.path() if each.context[GRAD]):
            for at in (~source for source in call.sources if source < 0 and outside[~source].requires_grad):
                learns = True
                if ~at in call.cast and outside[at].is_leaf:
                    cast[at] = call.clears
        last.uses = _Uses(list(cast.items()), learns)
    return last.uses


class Sharing:
    """All by the id of a tensor, which is kept alive until backward."""

    def __init__(self) -> None:
        self._cast: dict[int, tuple[Tensor, RecordedCall | None]] = {}
        self._summed: dict[int, weakref.ref[Launch]] = {}  # that has used it more than once
        self._views: dict[int, tuple[Tensor, RecordedCall]] = {}
        self._open: list[RecordedCall] = []
        self._results: dict[int, tuple[RecordedCall, int]] = {}  # of those, with their slots; not kept alive

    @property
    def watching(self) -> bool:
        return bool(self._open or self._cast or self._summed)

    def used(self, ids: set[int]) -> str | None:
        """These tensors are used with grad mode on. Gives why that must be eager."""
        for key in ids & self._summed.keys() if self._summed else ():
            if (launch := self._summed.pop(key)()) is not None:
                launch.sums_apart = True
        for key in ids & self._views.keys() if self._views else ():
            self._views[key][1].eager_for = _VIEWS
        earlier = [self._cast[key][1] for key in ids & self._cast.keys()] if self._cast else []
        for call in filter(None, earlier):
            call.eager_for = _CAST
        return _CAST if earlier else None

    def stretch_uses(self, stretch: Stretch) -> str | None:
        return self.used(stretch.known) if self.watching and _uses_of(stretch.call).learns else None

    def note_cut(self, stretch: Stretch, results: Mapping[int, Tensor]) -> None:
        last, outside = stretch.call, stretch.outside
        if not (uses := _uses_of(last)).learns:
            return
        if len(self._open) >= _MOST_OPEN:  # grad mode is on, and no backward comes
            self.forget()
        self._open.append(last)
        self._results |= {id(each): (last, slot) for slot, each in results.items()}
        self._cast |= {
            id(outside[at]): (outside[at], last) for at, clears in uses.cast if clears == stretch.clears
        }

    def note_launch(self, launch: Launch) -> None:
        places = launch.history.repeated
        self._summed |= dict.fromkeys([id(launch.outside[at]) for at in places], weakref.ref(launch))

    def used_unseen(self, given: object) -> None:
        """Any tensor may be. Of views, only those that the call is `given` count, if that is known."""
        views = set(self._views) if torch.is_grad_enabled() else set()
        if views and given is not None:
            views.intersection_update(map(id, tensors_of(given)))
        self.used(views.union(self._summed))

    def note_views(self, views: Iterable[Tensor], last: RecordedCall) -> None:
        self._views |= {id(each): (each, last) for each in views}

    def note_cast(self, tensors: Iterable[Tensor]) -> None:
        """By an eager call."""
        self._cast |= {id(each): (each, None) for each in tensors if each.requires_grad and each.is_leaf}

    @property
    def has_casts(self) -> bool:
        return bool(self._cast)

    def shares_a_cast(self, stretch: Stretch) -> bool:
        """Whether the stretch has used a weight whose cast an earlier one has left in autocast's cache."""
        return bool(self._cast) and not stretch.known.isdisjoint(self._cast)

    def casts_cleared(self) -> None:
        self._cast.clear()

    def data_replaced(self, tensor: Tensor) -> None:
        """Autograd reads the new memory of a tensor that it has saved, and a graph would not."""
        last, slot = self._results.get(id(tensor), (None, 0))
        if last is not None and any(slot in call.sources for call in last.path()):
            last.eager_for = DATA_REPLACED

    def differentiated_twice(self) -> None:
        for call in self._open:
            call.eager_for = SECOND_ORDER

    def forget(self) -> None:
        self._cast, self._views, self._open, self._results = {}, {}, [], {}
        if self._summed:  # the rest is learnt once, and this for each launch that still awaits its backward
            self._summed = {
                key: each for key, each in self._summed.items() if (one := each()) and one.unspent
            }
