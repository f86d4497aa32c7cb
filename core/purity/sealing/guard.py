"""The check before each launch: facts, flattened so that C loops do the work."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from itertools import chain, repeat
from operator import call
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch
from .facts import ABSENT, Change, Contents, Entry, Fact, Probe
from .reach import Reach

_POINTER = ctypes.sizeof(ctypes.c_void_p)


class Settings:
    """Torch's ambient settings."""

    def __init__(self, readers: dict[str, Callable[[], object]]) -> None:
        self._names, self._readers = list(readers), list(readers.values())
        self._values = list(map(call, self._readers))

    def changed(self) -> str:
        now = list(map(call, self._readers))
        if now == self._values:
            return ""
        name, old, new = next(
            row for row in zip(self._names, self._values, now, strict=True) if row[1] != row[2]
        )
        return f"torch's {name} changed from {old} to {new}"


class Guard:
    """All that a pure call could read, and the torch objects among it."""

    def __init__(self, reach: Reach, settings: Settings) -> None:
        self.tensors: list[Tensor] = reach.tensors
        self.modules: list[nn.Module] = reach.modules
        self.optimizers: list[torch.optim.Optimizer] = reach.optimizers
        self.scalers: list[torch.amp.GradScaler] = reach.scalers
        self.generators: list[torch.Generator] = reach.generators
        self._settings = settings
        self._facts = reach.facts
        self._restless: list[Fact] = []
        self._flatten()

    def changed(self) -> str:
        """What differs from the watched call, or "" if nothing does."""
        if setting := self._settings.changed():
            return setting
        with _torch.without_function_modes():
            try:
                still = self._is_still()
            except (AttributeError, ValueError, RuntimeError):  # the facts will say what is gone
                still = False
            if not still:
                if change := _first_change(self._facts):
                    return str(change)
                self._flatten()
            return str(_first_change(self._restless) or "") if self._restless else ""

    def _flatten(self) -> None:
        """Facts that hold though their objects moved, as when an unread attribute changes, are checked singly."""
        with _torch.without_function_modes():
            steady: list[Fact] = []
            for fact in self._facts:
                (steady if _is_untouched(fact) else self._restless).append(fact)
            self._facts = steady
            held = [fact.views for fact in steady if isinstance(fact, Contents)]
            self._empty = [views[0] for views in held if not views[0]]
            self._sized = [views[0] for views in held if views[0]]
            self._views = [view for views in held if views[0] for view in views]
            entries = [fact for fact in steady if isinstance(fact, Entry)]
            self._scopes, self._names = [one.members for one in entries], [one.name for one in entries]
            groups: dict[tuple[bool, Any], list[object]] = defaultdict(list)
            for fact in steady:
                if isinstance(fact, Probe):
                    groups[fact.exact, fact.read].append(fact.subject)
            self._exact = [(read, subjects) for (exact, read), subjects in groups.items() if exact]
            self._equal = [(read, subjects) for (exact, read), subjects in groups.items() if not exact]
            self._state = self._read()

    def _is_still(self) -> bool:
        return not any(self._empty) and self._read() == self._state

    def _read(self) -> tuple[bytes, list[object]]:
        objects = list(chain.from_iterable(self._views))
        objects += map(dict.get, self._scopes, self._names, repeat(ABSENT))
        for read, subjects in self._exact:
            objects += map(read, subjects)
        values: list[object] = list(map(len, self._sized))
        for read, subjects in self._equal:
            values += map(read, subjects)
        # A tuple's memory is its items' addresses, and comparing those calls nobody's __eq__. The facts keep
        # the objects that matter alive, so an equal address is the same object.
        row = tuple(objects)
        return ctypes.string_at(id(row) + tuple.__basicsize__, len(row) * _POINTER), values


def _is_untouched(fact: Fact) -> bool:
    if isinstance(fact, Contents):
        return fact.untouched()
    if isinstance(fact, Entry):
        return fact.members.get(fact.name, ABSENT) is fact.value
    return fact.read(fact.subject) is fact.value if fact.exact else fact.change() is None


def _first_change(facts: list[Fact]) -> Change | None:
    return next(filter(None, (fact.change() for fact in facts)), None)
