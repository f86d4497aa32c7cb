"""Whether any of many facts has been disturbed, arranged so that C loops do all the work."""

import ctypes
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain, compress, repeat
from operator import is_not, ne
from typing import Any

from .._torch import dict_version, forms_check
from ..places import author_of_file
from .facts import ABSENT, Attributes, Binding, Change, CollectionFact, Fact, Items, Pairs, Probe, TensorForm

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_HEADER = tuple.__basicsize__
_PLAIN = (dict, OrderedDict, list, set, deque)  # a subclass may iterate or count by its own Python


class QuickCheck:
    """If it passes, each fact is as true as when this was made. If not, some may still be."""

    def __init__(self, facts: list[Fact]) -> None:
        self._marks = [(fact, _mark(fact)) for fact in facts]
        self._empty: list[Collection[Any]] = []
        self._views: list[Collection[Any]] = []
        self._scopes: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._layouts: list[TensorForm] = []
        exact: dict[Callable[[Any], Any], list[object]] = defaultdict(list)
        equal: dict[Callable[[Any], Any], list[object]] = defaultdict(list)
        versioned: dict[int, object] = {}
        for fact in facts:
            if isinstance(fact, Binding) and _is_quiet(fact.members):
                versioned[id(fact.members)] = fact.members
            elif isinstance(fact, Binding):
                self._scopes.append(fact.members)
                self._names.append(fact.name)
            elif isinstance(fact, Probe):
                (exact if fact.exact else equal)[fact.read].append(fact.subject)
            elif isinstance(fact, TensorForm):
                self._layouts.append(fact)
            elif type(held := fact.collection) in _PLAIN and not held:
                self._empty.append(held)
            elif type(held) in (list, set, deque):
                self._views.append(held)
                equal[len].append(held)
            elif isinstance(fact, Pairs) and (type(held) is not dict):
                self._views += fact.views
                equal[len].append(fact.views[0])
            elif isinstance(fact, Items) or type(held) is not dict:
                equal[type(fact).change].append(fact)
            else:
                versioned[id(held)] = held
        equal[dict_version] += versioned.values()
        self._exact, self._equal = list(exact.items()), list(equal.items())
        self._tensors_pass = self._check_of_tensors()
        # Held, so that an equal address can only be the same object.
        self._objects = self._objects_now()
        self._addresses, self._values = _addresses(self._objects), self._values_now()

    def passes(self) -> bool:
        if any(self._empty) or self._values_now() != self._values:
            return False
        if _addresses(self._objects_now()) != self._addresses:
            return False
        if self._tensors_pass():
            return True
        # It also fails when the dispatch state differs, as it does under autocast or a mode.
        if any(fact.change() for fact in self._layouts):
            return False
        self._tensors_pass = self._check_of_tensors()
        return True

    def disturbed(self) -> list[Fact]:
        return [fact for fact, mark in self._marks if _mark(fact) != mark]

    def _check_of_tensors(self) -> Callable[[], bool]:
        tensors = [fact.tensor for fact in self._layouts]
        return partial(forms_check(tensors), *tensors)

    def _objects_now(self) -> tuple[object, ...]:
        objects = list(map(dict.get, self._scopes, self._names, repeat(ABSENT)))
        objects += chain.from_iterable(self._views)
        for read, subjects in self._exact:
            objects += map(read, subjects)
        return tuple(objects)

    def _values_now(self) -> list[object]:
        values: list[object] = []
        for read, subjects in self._equal:
            values += map(read, subjects)
        return values


class RestlessCheck:
    """For facts that are often disturbed, if not at each step: `train()` writes to every module."""

    def __init__(self, facts: list[Fact]) -> None:
        self._versioned: list[Attributes] = []
        self._bindings: list[Binding] = []
        self._others: list[Fact] = []
        for fact in facts:
            if isinstance(fact, Attributes) and type(fact.collection) is dict:
                self._versioned.append(fact)
            elif isinstance(fact, Binding):
                self._bindings.append(fact)
            else:
                self._others.append(fact)
        self._scopes = [fact.members for fact in self._bindings]
        self._names, self._values = (
            [fact.name for fact in self._bindings],
            [fact.value for fact in self._bindings],
        )
        self._dicts = [fact.collection for fact in self._versioned]
        self._versions: list[object] = [None] * len(self._dicts)  # at which each fact last held

    def change(self) -> Change | None:
        versions = list(map(dict_version, self._dicts))
        moved = list(compress(self._versioned, map(ne, versions, self._versions)))
        if not all(self._dicts):  # an empty dict can be filled with no new version
            versions = [each if held else None for each, held in zip(versions, self._dicts, strict=True)]
        bound = map(dict.get, self._scopes, self._names, repeat(ABSENT))
        rebound = compress(self._bindings, map(is_not, bound, self._values))
        if change := first_change([*moved, *rebound, *self._others]):
            return change
        self._versions = versions
        return None


def first_change(facts: list[Fact]) -> Change | None:
    for fact in facts:
        if change := fact.change():
            return change
    return None


def _addresses(objects: tuple[object, ...]) -> bytes:
    """A tuple's memory is its items' addresses, and comparing those calls nobody's `__eq__`."""
    return ctypes.string_at(id(objects) + _HEADER, len(objects) * _POINTER)


def _is_quiet(members: dict[str, Any]) -> bool:
    """A class or a library's module, unlike a script's globals, seldom changes at all."""
    if "__builtins__" not in members:
        return bool(members)
    return author_of_file(members.get("__file__") or "<stdin>") == "library"


def _mark(fact: Fact) -> object:
    if isinstance(fact, Binding):
        return dict_version(fact.members) if _is_quiet(fact.members) else id(fact.members.get(fact.name))
    if isinstance(fact, Probe):
        return id(fact.read(fact.subject)) if fact.exact else None
    if not isinstance(fact, CollectionFact):
        return None
    held = fact.collection
    if issubclass(type(held), dict):
        return dict_version(held) if dict.__len__(held) else None
    return list(map(id, held)) if type(held) in _PLAIN else None
