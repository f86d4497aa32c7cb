"""`clip_grad_norm_` as a graph, for as long as it meets the same gradients in the same memory."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..follow.launching.store import GraphStore
from ..graphs.backend import Replayable
from ..purity._torch import forms_check

MOST_CLIPS = 8  # graphs
MOST_TRACKED = 64  # sets of gradients that have no graph yet
STEADY = 2  # eager calls on the same memory, before a capture

_GRAD = attrgetter("grad")
_CONSTANTS = frozenset((int, float, str, type(None)))


class _Clip(NamedTuple):
    graph: Replayable
    norm: Tensor
    fits: Callable[..., bool]


class Clips:
    """Only for CUDA. Call it aside from the follower."""

    def __init__(self, store: GraphStore) -> None:
        self._store, self._generation = store, store.generation
        self._seen: dict[object, int] = {}
        self._graphs: dict[object, _Clip | None] = {}

    def __call__(
        self, clip: Callable[..., Tensor], weights: list[Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        run = partial(clip, weights, *args, **kwargs)
        grads = [grad for grad in map(_GRAD, weights) if grad is not None]
        if (key := _key(grads, args, kwargs)) is None:
            return run()
        if self._generation != self._store.generation:
            self._generation, self._graphs = self._store.generation, {}
        made = self._graphs.get(key) or self._capture_if_due(key, run, grads)
        if made is None or made.graph.closed or not made.fits(*grads):
            return run()
        made.graph.replay()
        torch.autograd.graph.increment_version(grads)
        return made.norm.clone()

    def _capture_if_due(self, key: object, run: Callable[[], Tensor], grads: list[Tensor]) -> _Clip | None:
        if key in self._graphs or len(self._graphs) >= MOST_CLIPS:
            return None
        if len(self._seen) >= MOST_TRACKED:
            self._seen.clear()
        seen = self._seen[key] = self._seen.get(key, 0) + 1
        if seen <= STEADY:
            return None
        self._graphs[key] = None
        if all(each.device == self._store.device for each in grads) and self._store.has_room():
            try:
                self._graphs[key] = _Clip(*self._store.capture(run), forms_check(grads))
            except RuntimeError:
                self._store.unused += 1
        return self._graphs[key]


def _key(grads: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    settings = (each for each in (*args, *kwargs.values()) if each is not False)  # True may ask for a read
    if set(map(type, grads)) != {Tensor} or not _CONSTANTS.issuperset(map(type, settings)):
        return None
    try:
        return tuple(map(Tensor.data_ptr, grads)), args, tuple(kwargs.items())
    except RuntimeError:  # a sparse gradient
        return None
