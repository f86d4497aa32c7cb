"""A backward with no autograd in it: the graph is launched, and its results go straight into `.grad`.

That is the same only if every input is a leaf that nothing listens to, which is the usual training step.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ...graphs.buffers import is_packed
from .. import _torch
from ..calls.matching import PLAIN
from .backward import BackwardGraph
from .history import Leaf, PartialBackward, SegmentHistory

_GRAD, _SET_GRAD = attrgetter("grad"), Tensor.grad.__set__  # type: ignore[union-attr]


def direct_backward(
    history: SegmentHistory, owner: int, seed: Tensor | None, outside: Sequence[Tensor]
) -> "DirectBackward | None":
    """From one output. None until autograd has run such a backward as a graph, or if it never can be."""
    loss = history.inner[owner]
    if seed is not None and not _fits_as_seed(seed, loss):
        return None
    key = owner, seed is None or seed.stride()
    if key in history.directs:
        return history.directs[key]
    if (
        len(history.groups) == 1
        and (seed is not None or loss.numel() == 1)
        and all(_is_weight(leaf, outside[leaf.place]) for leaf in history.leaves)
        and not torch.is_anomaly_enabled()
    ):
        group, stride = history.groups[0], (loss if seed is None else seed).stride()
        pattern = group.patterns.get(tuple([stride if at == owner else None for at in group.owners]))
        if pattern is None or True not in pattern.graphs:
            return None
        with suppress(Exception):  # autograd can always do it
            history.directs[key] = DirectBackward(history, pattern, outside)
    return history.directs.setdefault(key, None)


class DirectBackward:
    """Use it with function modes off."""

    def __init__(self, history: SegmentHistory, pattern: PartialBackward, outside: Sequence[Tensor]) -> None:
        self.pattern, self._store = pattern, history.store
        graph, leaves = pattern.graphs[True], history.groups[0].leaves
        self._places = [history.leaves[leaves[n]].place for n in graph.places]
        pairs = enumerate(zip(graph.results, self.weights_in(outside), strict=True))
        self._misfits = [at for at, (grad, weight) in pairs if not _has_layout_of(grad, weight)]
        self._dtypes = [each.dtype for each in graph.results]
        self.spends_all = _ends_every_history(history, pattern)

    def weights_in(self, outside: Sequence[Tensor]) -> list[Tensor]:
        return list(map(outside.__getitem__, self._places))

    def graph_for(self, weights: list[Tensor]) -> BackwardGraph | None:
        """None if autograd is needed this time."""
        if _torch.any_hooks(weights) or _torch.grad_dtypes(weights) != self._dtypes:
            return None
        if not all(map(is_, map(_GRAD, weights), repeat(None))) and not _take_sums(weights):
            return None
        graph: BackwardGraph | None = self.pattern.graphs[True]
        if graph is not None and not graph.free:
            graph = self.pattern.graphs.get(False)
        return None if graph is None or graph.graph.closed else graph

    def run(self, graph: BackwardGraph, weights: list[Tensor], seed: Tensor | None) -> None:
        grads = list(map(_GRAD, weights))
        self._store.replayed_ops += self.pattern.ops
        if seed is None and not self._misfits and all(map(is_, grads, repeat(None))):
            graph.replay(None)
            deque(map(_SET_GRAD, weights, graph.own_results()), 0)
            return
        with torch.no_grad():
            graph.replay(None if seed is None else [seed])
            held = [at for at, grad in enumerate(grads) if grad is not None]
            if held:
                _torch.add_all([grads[at] for at in held], [graph.results[at] for at in held])
            own = graph.own_results() if len(held) < len(grads) else ()
            for at, grad in enumerate(own):
                if grads[at] is None:
                    weight = weights[at]
                    weight.grad = torch.empty_like(weight).copy_(grad) if at in self._misfits else grad


def _is_weight(leaf: Leaf, real: Tensor) -> bool:
    """A view that was made without grad mode counts as a leaf, but raises if it is asked after a write."""
    return leaf.stand_in is leaf.tensor and _torch.base_of(real) is real and is_packed(real)


def _fits_as_seed(seed: Any, loss: Tensor) -> bool:
    return (
        type(seed) in PLAIN
        and seed.layout is torch.strided
        and (seed.shape, seed.dtype, seed.device) == (loss.shape, loss.dtype, loss.device)
    )


def _take_sums(weights: list[Tensor]) -> bool:
    """Whether one kernel may add to all their gradients at once."""
    grads = [each for each in map(_GRAD, weights) if each is not None]
    if not PLAIN.issuperset(map(type, grads)) or any(map(attrgetter("is_sparse"), grads)):
        return False
    return len(set(map(Tensor.data_ptr, grads))) == len(grads)


def _has_layout_of(grad: Tensor, weight: Tensor) -> bool:
    """Autograd copies any other before it becomes a `.grad`."""
    sides = zip(grad.shape, grad.stride(), weight.stride(), strict=True)
    return all(own == wanted if size != 1 else own != 0 for size, own, wanted in sides)


def _ends_every_history(history: SegmentHistory, pattern: PartialBackward) -> bool:
    """Whether a later backward from any output would meet a freed tensor on each way to a leaf."""
    freed = {each.node for each in pattern.unpacks}
    waiting: list[Any] = [each.grad_fn for each in history.inner if each.requires_grad]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            return False
        if _torch.number_of(node) not in freed:
            later = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= later
            waiting += later
    return True
