"""Take the tensors out of any nesting of tuples, lists, mappings and dataclasses, and put others back."""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .containers import Form, opened, rebuilt

MAX_DEPTH = 32


class Constant:
    """Never changes, so a graph may be keyed on its identity."""


_BY_VALUE = (int, float, complex, str, bytes)
# Values that a graph may freeze, since they are part of its signature. The doctor guards the last five.
_CONSTANT = (
    *(Constant, NoneType, *_BY_VALUE, range, type, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, FunctionType, torch.nn.Module, torch.optim.Optimizer),
    *(torch.amp.GradScaler, torch.optim.lr_scheduler.LRScheduler),
)


class Foreign:
    """An object that cgtop cannot look into, so no graph may be keyed on it."""

    def __init__(self, value: object) -> None:
        self.value = value


class _NegativeZero:
    """It equals 0.0, and yet gives other results."""


class Node(NamedTuple):
    kind: type
    keys: Hashable = None  # a constant's value, or what `opened` gives
    children: tuple["Node", ...] | None = None


_TENSOR = Node(Tensor)


def flatten(tree: object) -> tuple[list[Tensor], Node]:
    """The tensors, and a hashable description of all the rest."""
    leaves: list[Tensor] = []
    return leaves, _flatten(tree, leaves, MAX_DEPTH)


def _flatten(tree: Any, leaves: list[Tensor], room: int, owners: tuple[object, ...] = ()) -> Node:
    """An attribute may lead anywhere, also back to one of its `owners`."""
    if isinstance(tree, Tensor) and tree.layout == torch.strided and not tree.is_nested:
        leaves.append(tree)
        return _TENSOR
    if isinstance(tree, _CONSTANT) and not _is_more_than_its_value(tree):
        negative_zero = isinstance(tree, float) and tree == 0 and math.copysign(1, tree) < 0
        return Node(_NegativeZero if negative_zero else type(tree), tree)
    if not (room or owners):
        raise ValueError(f"a batch may be nested {MAX_DEPTH} deep at most")
    if not room or (parts := opened(tree)) is None or any(tree is each for each in owners):
        return Node(Foreign, Foreign(tree))
    keys, values = parts
    if type(keys) is Form and keys.names:
        owners = (*owners, tree)
    return Node(type(tree), keys, tuple([_flatten(value, leaves, room - 1, owners) for value in values]))


def _is_more_than_its_value(value: object) -> bool:
    return isinstance(value, _BY_VALUE) and hasattr(value, "__dict__") and not isinstance(value, enum.Enum)


def unflatten(node: Node, leaves: Iterable[Any], foreign: Callable[[Any], Any] = lambda value: value) -> Any:
    return _unflatten(node, iter(leaves), foreign)


def _unflatten(node: Any, leaves: Iterator[Any], foreign: Callable[[Any], Any]) -> Any:
    kind, keys, children = node
    if children is not None:
        return rebuilt(kind, keys, [_unflatten(child, leaves, foreign) for child in children])
    if kind is Tensor:
        return next(leaves)
    return foreign(keys.value) if kind is Foreign else keys


def map_tensors(fn: Callable[[Tensor], Any], tree: object) -> Any:
    leaves, node = flatten(tree)
    return unflatten(node, map(fn, leaves))


def constants(node: Node) -> Iterator[Any]:
    """All that is neither a tensor nor a container."""
    if node.children is None and node.kind is not Tensor:
        yield node.keys
    for child in node.children or ():
        yield from constants(child)


def containers_in(tree: object) -> Iterator[Any]:
    """Those that can be changed, so that their identity matters. Only for a tree with nothing `Foreign`."""
    if parts := None if isinstance(tree, (Tensor, *_CONSTANT)) else opened(tree):
        if not isinstance(tree, tuple) or hasattr(tree, "__dict__"):
            yield tree
        for part in parts[1]:
            yield from containers_in(part)


def own_copy(tree: object) -> Any:
    """With its own tensors and arrays."""
    leaves, node = flatten(tree)
    return unflatten(node, map(Tensor.clone, leaves), lambda x: x.copy() if isinstance(x, np.ndarray) else x)


def first_foreign(node: Node) -> Foreign | None:
    if isinstance(node.keys, Foreign):
        return node.keys
    return next(filter(None, map(first_foreign, node.children or ())), None)
