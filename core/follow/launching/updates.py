"""A stock optimizer's update as a graph, for as long as it meets the same settings and the same memory."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...graphs.backend import Replayable
from ...graphs.nesting import flatten
from ...purity._torch import forms_check
from ...stepping._torch import increment_versions
from ...stepping.optimizers import GraphedOptimizer
from ...stepping.overrides import overriding
from .store import GraphStore

MOST_UPDATES = 4  # graphs of one optimizer
STEADY = 3  # eager updates that left the same memory in use, before a capture
PATIENCE, LOOKS_EVERY = 16, 128  # after that many misses in a row, it looks only now and then

_SCALER_INPUTS = ("found_inf", "grad_scale")
_GRAD, _FORM = attrgetter("grad"), attrgetter("nbytes", "dtype")


def _never(inputs: dict[str, Any]) -> bool:
    return False


@dataclass
class _Update:
    key: object
    seen: int = 0
    look_ups: int = 0
    graph: Replayable | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    weights: list[Tensor] = field(default_factory=list)
    written: Set[int] = frozenset()
    holds: Callable[[dict[str, Any]], bool] = field(
        default_factory=lambda: _never
    )  # if so, its key is today's


@dataclass
class _Known:
    updates: list[_Update] = field(default_factory=list)
    misses: int = 0


class Updates:
    def __init__(self, store: GraphStore) -> None:
        self._store = store
        self.as_graphs = store.device.type == "cuda"  # the tape would run the optimizer's own Python anyway
        self._known: WeakKeyDictionary[GraphedOptimizer, _Known] = WeakKeyDictionary()

    def run(self, optimizer: GraphedOptimizer, attempt: Callable[[], None]) -> Set[int] | None:
        """If a graph has done it, gives the addresses of all the tensors that it may have written to."""
        known = self._known.get(optimizer) or self._known.setdefault(optimizer, _Known())
        attributes = vars(optimizer.optimizer)
        inputs = {name: attributes[name] for name in _SCALER_INPUTS if attributes.get(name) is not None}
        update: _Update | None
        for update in known.updates:
            if update.graph is not None and not update.graph.closed and update.holds(inputs):
                break
        else:
            update = self._look_up(known, optimizer, attempt, inputs)
        if update is None or update.graph is None:
            return None
        known.misses = 0
        optimizer.push_lrs()
        for name, static in update.inputs.items():
            static.copy_(inputs[name])
        with self._store.around_launch:
            update.graph.replay()
        increment_versions(update.weights)
        return update.written

    def _look_up(
        self, known: _Known, optimizer: GraphedOptimizer, attempt: Callable[[], None], inputs: dict[str, Any]
    ) -> _Update | None:
        """One that has a graph. Without one, the update is made here."""
        known.misses += 1
        if known.misses > PATIENCE and known.misses % LOOKS_EVERY > 2 * STEADY:
            attempt()
            return None
        key, weights = _key(optimizer, inputs)
        update = next((each for each in known.updates if each.key == key), None)
        if update is not None and update.seen >= STEADY and (update.graph is None or update.graph.closed):
            self._capture(update, optimizer, attempt, inputs)
        if update is not None and update.graph is not None:
            update.weights, update.written = weights, frozenset(key[0][0])
            update.look_ups += 1
            if update.look_ups <= PATIENCE or update.look_ups % LOOKS_EVERY == 0:  # making one takes a while
                update.holds = _quick_check(optimizer, weights, inputs)
            return update
        for each in known.updates if update is None else ():
            each.holds = _never  # it would keep a replaced state alive
        attempt()
        if key is not None and optimizer.is_primed(weights) and _key(optimizer, inputs)[0] == key:
            self._note(known, update or _Update(key))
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
        except Exception:  # a capture runs nothing, and the eager update will raise what is the user's
            self._store.unused += 1


def _quick_check(
    optimizer: GraphedOptimizer, weights: list[Tensor], inputs: dict[str, Any]
) -> Callable[[dict[str, Any]], bool]:
    """Tells that `_key` would give what it does now. It holds no gradient."""
    untouched, learning, names = optimizer.untouched_check(), set(map(id, weights)), list(inputs)
    groups = optimizer.optimizer.param_groups
    idle = [each for group in groups for each in group["params"] if id(each) not in learning]
    tensors = [*weights, *map(_GRAD, weights)]
    forms, addresses = forms_check([*tensors, *inputs.values()]), list(map(Tensor.data_ptr, tensors))

    def holds(inputs: dict[str, Any]) -> bool:
        first = weights[0].grad  # mostly enough to tell one graph's gradients from another's
        if (
            type(first) is not Tensor
            or first.layout is not torch.strided
            or first.data_ptr() != addresses[len(weights)]
        ):
            return False
        if list(inputs) != names or not untouched() or any(map(is_not, map(_GRAD, idle), repeat(None))):
            return False
        tensors = [*weights, *map(_GRAD, weights)]
        return forms(*tensors, *inputs.values()) and list(map(Tensor.data_ptr, tensors)) == addresses

    return holds


def _key(optimizer: GraphedOptimizer, inputs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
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
