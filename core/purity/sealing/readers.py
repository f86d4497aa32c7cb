"""Reads what a cell, a slot, an array or a tensor holds, with no op and none of the user's code."""

import ctypes
import threading
import types
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor

from .facts import ABSENT

MOST_BYTES = 65_536


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """A backward through it gives these a gradient, though no line names them."""
    waiting: list[Any] = [tensor.grad_fn]
    nodes: set[Any] = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (child for child, _ in node.next_functions)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def held(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def slot(where: tuple[types.MemberDescriptorType, object]) -> Any:
    try:
        return where[0].__get__(where[1])
    except AttributeError:
        return ABSENT


def thread_dict(local: threading.local) -> dict[str, Any]:
    return threading.local.__getattribute__(local, "__dict__")


def context_value(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def array_value(value: Any) -> tuple[object, ...]:
    array = np.asarray(value)
    return array.dtype, array.shape, array.strides, array.tobytes()


def span(tensor: Tensor) -> int:
    if not tensor.numel() or not tensor.data_ptr():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def host_value(tensor: Tensor) -> bytes | None:
    """Read from memory, since an op would show up in the caller's dispatch mode."""
    size = span(tensor)
    fits = tensor.is_cpu and size <= min(MOST_BYTES, tensor.untyped_storage().nbytes())
    return ctypes.string_at(tensor.data_ptr(), size) if fits else None
