"""Flattens a call's arguments. A probe does that for every op, and pytrees would take half its time."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def leaves(items: Iterable[Any]) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, (list, tuple)):
            found += leaves(item)
        elif type(item) is dict:
            found += leaves(item.values())
        else:
            found.append(item)
    return found


def tensors(*items: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(items) if isinstance(leaf, Tensor)]
