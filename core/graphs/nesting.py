"""Take the tensors out of any nesting of tuples, lists, mappings and dataclasses, and put others back."""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_DEPTH = 32


class Constant:
    """Never changes, so a graph may be keyed on its identity."""


# Values that a graph may freeze, since they are part of its signature. The doctor guards the last five.
_CONSTANT = (
    *(Constant, NoneType, bool, int, float, complex, str, bytes, range, type, enum.Enum, np.generic),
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
    keys: Hashable = None  # a constant's value; a mapping's or dataclass's names
    children: tuple["Node", ...] | None = None


_TENSOR = Node(Tensor)


def flatten(tree: object) -> tuple[list[Tensor], Node]:
    """The tensors, and a hashable description of all the rest."""
    leaves: list[Tensor] = []
    return leaves, _flatten(tree, leaves, MAX_DEPTH)


def _flatten(tree: Any, leaves: list[Tensor], room: int) -> Node:
    if isinstance(tree, Tensor) and tree.layout == torch.strided and not tree.is_nested:
        leaves.append(tree)
        return _TENSOR
    if isinstance(tree, _CONSTANT):
        negative_zero = isinstance(tree, float) and tree == 0 and math.copysign(1, tree) < 0
        return Node(_NegativeZero if negative_zero else type(tree), tree)
    if not room:
        raise ValueError(f"a batch may be nested {MAX_DEPTH} deep at most")
    keys: Hashable = None
    if isinstance(tree, tuple | list):
        values: Iterable[object] = tree
    elif isinstance(tree, Mapping):
        keys, values = tuple(tree.keys()), tree.values()
    elif dataclasses.is_dataclass(tree):
        fields = (field.name for field in dataclasses.fields(tree))
        names = tuple(dict.fromkeys((*fields, *getattr(tree, "__dict__", ()))))  # more may have been set
        keys, values = names, [getattr(tree, name) for name in names]
    else:
        return Node(Foreign, Foreign(tree))
    return Node(type(tree), keys, tuple([_flatten(value, leaves, room - 1) for value in values]))


def unflatten(node: Node, leaves: Iterable[Any], foreign: Callable[[Any], Any] = lambda value: value) -> Any:
    return _unflatten(node, iter(leaves), foreign)


def _unflatten(node: Any, leaves: Iterator[Any], foreign: Callable[[Any], Any]) -> Any:
    if node.children is None:
        if node.kind is Tensor:
            return next(leaves)
        return foreign(node.keys.value) if node.kind is Foreign else node.keys
    values = [_unflatten(child, leaves, foreign) for child in node.children]
    if node.keys is None:
        return node.kind(*values) if hasattr(node.kind, "_fields") else node.kind(values)
    items = dict(zip(node.keys, values, strict=True))
    if not issubclass(node.kind, Mapping):
        instance = object.__new__(node.kind)  # `__post_init__` has run once already
        for name, value in items.items():
            object.__setattr__(instance, name, value)
        return instance
    try:
        return node.kind(items)
    except TypeError:  # defaultdict, for one
        return items


def map_tensors(fn: Callable[[Tensor], Any], tree: object) -> Any:
    leaves, node = flatten(tree)
    return unflatten(node, map(fn, leaves))


def constants(node: Node) -> Iterator[Any]:
    """All that is neither a tensor nor a container."""
    if node.children is None and node.kind is not Tensor:
        yield node.keys
    for child in node.children or ():
        yield from constants(child)


def own_copy(tree: object) -> Any:
    """With its own tensors and arrays."""
    leaves, node = flatten(tree)
    return unflatten(node, map(Tensor.clone, leaves), lambda x: x.copy() if isinstance(x, np.ndarray) else x)


def first_foreign(node: Node) -> Foreign | None:
    if isinstance(node.keys, Foreign):
        return node.keys
    return next(filter(None, map(first_foreign, node.children or ())), None)
