"""Single pieces of host state, each of which can be read, compared and put back."""

import random
import reprlib
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graphs.undo import set_generator_state, storage_id
from .places import shape_of

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "unset"})()
NUMBERS = (int, float, np.number)
_BY_VALUE = (*NUMBERS, np.bool_, complex, str, bytes, torch.dtype, torch.device)


def same_value(one: Any, other: Any) -> bool:
    """Numbers, text and tuples of them by value, everything else by identity."""
    if one is other:
        return True
    if isinstance(one, _BY_VALUE) and isinstance(other, _BY_VALUE):
        return bool(one == other or (one != one and other != other))
    return isinstance(one, tuple) and isinstance(other, tuple) and _same_items(one, other)


def _same_items(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(same_value, one, other))


def show(value: Any) -> str:
    if isinstance(value, Tensor):
        return show(value.item()) if value.numel() == 1 and value.is_cpu else shape_of(value)
    if isinstance(value, np.ndarray):
        return show(value.item()) if value.size == 1 else reprlib.repr(value.ravel()[:4].round(4).tolist())
    if isinstance(value, (float, np.floating)):
        return f"{value:.6g}"
    if isinstance(value, (list, deque, set, dict)):
        return f"{len(value):,} items"
    if value is None or value is MISSING or isinstance(value, (*_BY_VALUE, tuple)):
        return reprlib.repr(value.item() if isinstance(value, np.generic) else value)
    return getattr(value, "__name__", None) or f"a {type(value).__name__}"


class Variable:
    """Two variables are equal when they stand for the same piece of state."""

    __slots__ = ("holder", "key", "label")

    def __init__(self, holder: Any, key: Any, label: str) -> None:
        self.holder, self.key, self.label = holder, key, label

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.holder is self.holder and other.key == self.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def get(self) -> Any:
        raise NotImplementedError

    def put(self, value: Any) -> None:
        raise NotImplementedError

    def same(self, one: Any, other: Any) -> bool:
        return same_value(one, other)

    def show(self, value: Any) -> str:
        return show(value)


class Entry(Variable):
    """An item of a dict or a list. Attributes and globals are items of a `__dict__`."""

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        return self.holder[self.key] if self.key < len(self.holder) else MISSING

    def put(self, value: Any) -> None:
        if value is not MISSING:
            self.holder[self.key] = value
        elif isinstance(self.holder, dict):
            self.holder.pop(self.key, None)


class Attribute(Variable):
    """An attribute that lives in no dict: of a class, a slot, a closure's cell or a tensor."""

    def get(self) -> Any:
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, MISSING)
        try:
            return getattr(self.holder, self.key)
        except (AttributeError, ValueError):  # an empty cell raises ValueError
            return MISSING

    def put(self, value: Any) -> None:
        if value is MISSING:
            with suppress(AttributeError):
                delattr(self.holder, self.key)
        elif isinstance(self.holder, (type, Tensor)):
            setattr(self.holder, self.key, value)
        else:
            object.__setattr__(self.holder, self.key, value)  # a frozen dataclass too


class Contents(Variable):
    """All that is in a list, deque, set or dict."""

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict(self.holder.items())
        return set(self.holder) if isinstance(self.holder, set) else list(self.holder)

    def put(self, value: Any) -> None:
        self.holder.clear()
        if isinstance(self.holder, dict):
            for key, item in value.items():  # Counter.update would add
                self.holder[key] = item
        elif isinstance(self.holder, set):
            self.holder.update(value)
        else:
            self.holder.extend(value)

    def same(self, one: Any, other: Any) -> bool:
        if isinstance(one, dict):
            return _same_items(one, other) and _same_items(one.values(), other.values())
        return one == other if isinstance(one, set) else _same_items(one, other)


class ArrayValues(Variable):
    def get(self) -> Any:
        return self.holder.copy()

    def put(self, value: Any) -> None:
        self.holder[...] = value

    def same(self, one: Any, other: Any) -> bool:
        return one.tobytes() == other.tobytes()


class BufferValues(Variable):
    """Of an `array.array` or a bytearray."""

    def get(self) -> Any:
        return self.holder[:]

    def put(self, value: Any) -> None:
        self.holder[:] = value

    def same(self, one: Any, other: Any) -> bool:
        return bytes(one) == bytes(other)


class HostValues(Variable):
    """What is in a tensor that lives on the host."""

    def get(self) -> Any:
        return self.holder.detach().clone()

    def put(self, value: Any) -> None:
        self.holder.data.copy_(value)

    def same(self, one: Any, other: Any) -> bool:
        return one.shape == other.shape and bool(((one == other) | (one != one) & (other != other)).all())


class Memory(Variable):
    """The memory that a tensor points at, which `tensor.data = ...` and `set_` replace."""

    def get(self) -> Any:
        return self.holder.data

    def put(self, value: Any) -> None:
        self.holder.data = value

    def same(self, one: Any, other: Any) -> bool:
        first, second = ((storage_id(t), t.storage_offset(), t.shape, t.stride()) for t in (one, other))
        return first == second


class RandomState(Variable):
    """Of a generator of Python's, numpy's or torch's."""

    def get(self) -> Any:
        rng = self.holder
        if isinstance(rng, random.Random):
            return rng.getstate()
        if isinstance(rng, np.random.RandomState):
            return rng.get_state(legacy=False)
        return rng.get_state() if isinstance(rng, torch.Generator) else rng.state

    def put(self, value: Any) -> None:
        rng = self.holder
        if isinstance(rng, random.Random):
            rng.setstate(value)
        elif isinstance(rng, torch.Generator):
            set_generator_state(rng, value)
        elif isinstance(rng, np.random.RandomState):
            rng.set_state(value)
        else:
            rng.state = value

    def same(self, one: Any, other: Any) -> bool:
        if isinstance(one, dict):
            return all(self.same(one[key], other.get(key)) for key in one)
        if isinstance(one, Tensor):
            return torch.equal(one, other)
        return np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other
