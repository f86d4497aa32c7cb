"""`clip_grad_norm_` as a graph, for as long as it meets the same gradients in the same memory."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..follow.launching.store import GraphStore
from ..graphs.backend import Replayable

MOST_CLIPS = 8  # graphs
MOST_TRACKED = 64  # sets of gradients that have no graph yet
STEADY = 2  # eager calls on the same memory, before a capture

_FORM = attrgetter("shape", "dtype", "device")
_CONSTANTS = frozenset((int, float, str, type(None)))


class Clips:
    """Only for CUDA. Call it aside from the follower."""

    def __init__(self, store: GraphStore) -> None:
        self._store, self._generation = store, store.generation
        self._seen: dict[object, int] = {}
        self._graphs: dict[object, tuple[Replayable, Tensor] | None] = {}

    def __call__(
        self, clip: Callable[..., Tensor], weights: list[Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        run = partial(clip, weights, *args, **kwargs)
        grads = [grad for each in weights if (grad := each.grad) is not None]
        if (key := self._key(grads, args, kwargs)) is None:
            return run()
        if self._generation != self._store.generation:
            self._generation, self._graphs = self._store.generation, {}
        made = self._graphs.get(key) or self._capture_if_due(key, run)
        if made is None or made[0].closed:
            return run()
        made[0].replay()
        torch.autograd.graph.increment_version(grads)
        return made[1].clone()

    def _key(self, grads: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        settings = [
            each for each in (*args, *kwargs.values()) if each is not False
        ]  # True may ask for a read
        if set(map(type, grads)) != {Tensor} or not _CONSTANTS.issuperset(map(type, settings)):
            return None
        try:
            memory = tuple(map(Tensor.data_ptr, grads)), tuple(map(Tensor.stride, grads))
        except RuntimeError:  # a sparse gradient
            return None
        return memory, tuple(map(_FORM, grads)), args, tuple(kwargs.items())

    def _capture_if_due(self, key: Any, run: Callable[[], Tensor]) -> tuple[Replayable, Tensor] | None:
        if key in self._graphs or len(self._graphs) >= MOST_CLIPS:
            return None
        if len(self._seen) >= MOST_TRACKED:
            self._seen.clear()
        seen = self._seen[key] = self._seen.get(key, 0) + 1
        if seen <= STEADY:
            return None
        self._graphs[key] = None
        if all(device == self._store.device for _, _, device in key[1]) and self._store.has_room():
            try:
                self._graphs[key] = self._store.capture(run)
            except RuntimeError:
                self._store.unused += 1
        return self._graphs[key]
