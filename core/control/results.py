"""What one call of a step leaves for the host: results, metrics, and calls put off until after it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import combinations
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs.backend import capturing
from ..graphs.buffers import FreshCopies
from ..graphs.copier import span_of
from ..graphs.nesting import Constant, Node, constants, flatten, unflatten
from ..graphs.undo import storage_id
from ..stepping.replay import is_marked


class Deferred(NamedTuple):
    """Host work that a step asks for, and that is done after each call of it, replayed or not."""

    fn: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class StepResult(Constant):
    """A replay gives the same object each time, with new values in its tensors."""

    def __init__(
        self,
        device: torch.device,
        result: object,
        deferred: list[Deferred],
        metrics: Mapping[str, Tensor],
        updated: frozenset[int],
        switches: tuple[bool, ...],
        lasting: set[int],
        is_judged: bool,
    ) -> None:
        """`node` and `leaves` are only for a call that is captured, or that `is_judged` or compared."""
        self.updated, self.switches, self._device = updated, switches, device
        returned, self._result_node = flatten(result)
        self.learns = any(leaf.requires_grad for leaf in returned)
        self._own = not capturing(device)  # the step's Python has made this very result, for one call
        if self._own:
            detached = {id(each): _detached(each) for each in returned if _has_history(each)}
            self._result = _with(detached, result) if detached else result
            self._deferred, self._metrics = deferred, dict(metrics)
            if not is_judged:
                self.leaves = []
                return
        self._fns, self._names = [each.fn for each in deferred], tuple(metrics)
        leaves, self._calls_node = flatten([(each.args, each.kwargs) for each in deferred])
        self.node = Node(tuple, None, (self._result_node, self._calls_node))
        self.leaves = [leaf.detach() for leaf in (*returned, *leaves, *metrics.values())]
        if self._own:
            return
        self._lasting = [(at, leaf) for at, leaf in enumerate(returned) if id(leaf) in lasting]
        places = [_place_of(leaf) for leaf in returned]
        self._twins = [(at, places.index(each)) for at, each in enumerate(places) if places.index(each) < at]

    def deliver(self) -> tuple[Any, dict[str, Tensor]]:
        """Make the deferred calls. Gives the result and the metrics, which no replay will overwrite."""
        if self._own:
            for fn, args, kwargs in self._deferred:
                fn(*args, **kwargs)
            return self._result, self._metrics
        rest = iter(self._copies())
        result = unflatten(self._result_node, rest)
        if self._fns:
            for fn, (args, kwargs) in zip(self._fns, unflatten(self._calls_node, rest), strict=True):
                fn(*args, **kwargs)
        return result, dict(zip(self._names, rest, strict=True)) if self._names else {}

    @cached_property
    def _fresh_copies(self) -> FreshCopies:
        """It cannot be made inside the capture."""
        return FreshCopies(self.leaves, self._device)

    def _copies(self) -> list[Tensor]:
        copies = self._fresh_copies()
        for at, first in self._twins:
            copies[at] = copies[first]
        for at, leaf in self._lasting:
            copies[at] = leaf
        return copies


def uncopyable(result: object) -> str:
    """What in a result a replay cannot make anew, in words; empty if it can make all of it."""
    leaves, node = flatten(result)
    for value in constants(node):
        if isinstance(value, FunctionType | torch.nn.Module):  # it may have been made in the call
            return f"a {type(value).__name__}"
    if not _can_be_rebuilt(leaves, node):
        return "a container that is more than its items"
    if any(map(is_marked, leaves)):
        return "a tensor with attributes of its own"
    places = {_place_of(leaf): leaf for leaf in leaves if type(leaf) is Tensor and leaf.numel()}
    if any(_overlap(*pair) for pair in combinations(places.values(), 2)):
        return "two views of the same memory"
    return ""


def _detached(tensor: Tensor) -> Tensor:
    vars(detached := tensor.detach()).update(vars(tensor))
    return detached


def _has_history(tensor: Tensor) -> bool:
    return tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)


def _with(others: Mapping[int, Tensor], tree: Any) -> Any:
    """Swaps them for the tensors with those ids. What holds none, or cannot be rebuilt, is kept."""
    if isinstance(tree, Tensor):
        return others.get(id(tree), tree)
    leaves, node = flatten(tree)
    if others.keys().isdisjoint(map(id, leaves)):
        return tree
    if type(tree) in (tuple, list):
        return type(tree)(_with(others, each) for each in tree)
    if type(tree) is dict:
        return {key: _with(others, each) for key, each in tree.items()}
    return unflatten(node, _with(others, leaves)) if _can_be_rebuilt(leaves, node) else tree


def _can_be_rebuilt(leaves: list[Tensor], node: Node) -> bool:
    try:
        return _kinds(flatten(unflatten(node, leaves))[1]) == _kinds(node)
    except Exception:  # the class is the user's, and may take anything
        return False


def _kinds(node: Node) -> object:
    return node.kind, node.children and [_kinds(child) for child in node.children]


def _place_of(tensor: Tensor) -> object:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _overlap(one: Tensor, other: Tensor) -> bool:
    first, second = sorted((one, other), key=Tensor.data_ptr)
    end = first.data_ptr() + span_of(first) * first.element_size()
    return storage_id(one) == storage_id(other) and second.data_ptr() < end
