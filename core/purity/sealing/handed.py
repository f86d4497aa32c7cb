"""What ignored code, such as a framework's loop, passed to watched code."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor

from .facts import same
from .trust import is_torch


class Handed:
    """Keeps nothing alive after the call: a graph kept by a hook's arguments would spoil a capture."""

    def __init__(self) -> None:
        self._weak: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._strong: dict[int, tuple[str, object]] = {}
        self._numbers: dict[tuple[CodeType, str], list[object]] = defaultdict(list)

    def add(self, code: CodeType, name: str, value: Any) -> None:
        if type(value) in (bool, int, float, str):
            if not is_torch(code.co_filename):  # which only gets what watched code gave to ignored code
                self._numbers[code, name].append(value)
        elif type(value) is tuple:
            for item in value:
                self.add(code, name, item)
        elif not issubclass(type(value), Tensor):
            try:
                self._weak[id(value)] = name, weakref.ref(value)
            except TypeError:
                self._strong[id(value)] = name, value

    def drop_temporaries(self) -> None:
        # One reference is the pair's, and one is getrefcount's argument.
        while unowned := [key for key, pair in self._strong.items() if sys.getrefcount(pair[1]) <= 2]:
            for key in unowned:
                del self._strong[key]

    def objects(self) -> list[tuple[str, object]]:
        alive = [(name, value) for name, ref in self._weak.values() if (value := ref()) is not None]
        return [*alive, *self._strong.values()]

    def also_in(self, earlier: "Handed") -> list[tuple[str, object]]:
        """What was handed over in two calls outlives a call, and so is state."""
        known = earlier.objects()
        ids = {id(value) for _, value in known}
        return [(name, value) for name, value in self.objects() if id(value) in ids]

    def varying(self, earlier: "Handed") -> Iterator[tuple[CodeType, str]]:
        """Parameters that were given other numbers than before, as a batch's index is."""
        for key, values in self._numbers.items():
            if key in earlier._numbers and not same(tuple(values), tuple(earlier._numbers[key])):
                yield key
