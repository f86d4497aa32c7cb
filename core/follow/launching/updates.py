"""A stock optimizer's update as a graph, for as long as it meets the same settings and the same memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...graphs.backend import Replayable
from ...graphs.nesting import flatten
from ...stepping.optimizers import GraphedOptimizer
from ...stepping.overrides import overriding
from .store import GraphStore

MOST_UPDATES = 4  # graphs of one optimizer
STEADY = 3  # eager updates that left the same memory in use, before a capture
PATIENCE, LOOKS_EVERY = 16, 128  # after that many misses in a row, it looks only now and then

_SCALER_INPUTS = ("found_inf", "grad_scale")
_GRAD, _FORM = attrgetter("grad"), attrgetter("nbytes", "dtype")


@dataclass
class _Update:
    key: object
    seen: int = 0
    graph: Replayable | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class _Known:
    updates: list[_Update] = field(default_factory=list)
    misses: int = 0


class Updates:
    """Only for CUDA: the tape would run the optimizer's own Python anyway."""

    def __init__(self, store: GraphStore) -> None:
        self._store = store
        self._known: WeakKeyDictionary[GraphedOptimizer, _Known] = WeakKeyDictionary()

    def run(self, optimizer: GraphedOptimizer, attempt: Callable[[], None]) -> None:
        known = self._known.get(optimizer) or self._known.setdefault(optimizer, _Known())
        known.misses += 1
        if known.misses > PATIENCE and known.misses % LOOKS_EVERY > 2 * STEADY:
            return attempt()
        attributes = vars(optimizer.optimizer)
        inputs = {name: attributes[name] for name in _SCALER_INPUTS if attributes.get(name) is not None}
        key, weights = _key(optimizer, inputs)
        update = next((each for each in known.updates if each.key == key), None)
        if update is not None and update.seen >= STEADY and (update.graph is None or update.graph.closed):
            self._capture(update, optimizer, attempt, inputs)
        if update is None or update.graph is None:
            attempt()
            if key is not None and optimizer.is_primed(weights) and _key(optimizer, inputs)[0] == key:
                self._note(known, update or _Update(key))
            return None
        known.misses = 0
        optimizer.push_lrs()
        for name, static in update.inputs.items():
            static.copy_(inputs[name])
        with self._store.around_launch:
            update.graph.replay()
        torch.autograd.graph.increment_version(weights)
        return None

    def _note(self, known: _Known, update: _Update) -> None:
        update.seen += 1
        if all(each is not update for each in known.updates):
            if len(known.updates) >= MOST_UPDATES:
                known.updates.sort(key=lambda each: each.graph is not None)
                self._store.unused += known.updates.pop(0).graph is not None
            known.updates.append(update)

    def _capture(
        self,
        update: _Update,
        optimizer: GraphedOptimizer,
        attempt: Callable[[], None],
        inputs: dict[str, Tensor],
    ) -> None:
        update.graph, update.seen = None, -1000  # if it fails, it is not tried again soon
        groups = optimizer.optimizer.param_groups
        if flatten([[each for name, each in group.items() if name != "params"] for group in groups])[0]:
            return  # a setting in a tensor
        if not self._store.has_room():
            return
        optimizer.push_lrs()
        update.inputs = {name: each.clone() for name, each in inputs.items()}
        try:
            with overriding(vars(optimizer.optimizer), **update.inputs):
                update.graph, update.seen = self._store.capture(attempt)[0], STEADY
        except RuntimeError:
            self._store.unused += 1


def _key(optimizer: GraphedOptimizer, inputs: dict[str, Any]) -> tuple[object, list[Tensor]]:
    """All that the update's kernels are given, or None; and the weights that have a gradient."""
    groups = [group["params"] for group in optimizer.optimizer.param_groups]
    weights = list(chain.from_iterable(groups))
    grads: list[Any] = list(map(_GRAD, weights))
    learning = list(map(is_not, grads, repeat(None)))
    if not all(learning):
        weights, grads = list(compress(weights, learning)), list(compress(grads, learning))
    state = optimizer.optimizer.state
    tensors = [*weights, *grads, *chain.from_iterable(map(dict.values, map(state.get, weights, repeat({}))))]
    if not weights or not {Tensor, torch.nn.Parameter}.issuperset(map(type, [*tensors, *inputs.values()])):
        return None, weights
    try:
        memory = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, grads))
    except RuntimeError:  # a sparse gradient
        return None, weights
    forms = list(map(_FORM, [*weights, *inputs.values()]))
    return (memory, forms, list(map(len, groups)), learning, list(inputs), optimizer.frozen()), weights
