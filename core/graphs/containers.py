"""Open one container, and make another like it, without running its `__init__` or `__new__` again."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from types import BuiltinFunctionType
from typing import Any, NamedTuple


class Form(NamedTuple):
    """Of a container that is more than its items. Its values are the items', and then those of `names`."""

    keys: tuple[Hashable, ...] | None = None  # of a dict
    names: tuple[str, ...] = ()
    mirrors: tuple[tuple[str, int], ...] = ()  # attributes that are also items, each with that one's place
    is_own_dict: bool = False  # `self.__dict__ = self`


def opened(thing: Any) -> tuple[Hashable, Sequence[Any]] | None:
    """Its keys, or None for a sequence, or its `Form`; and its values. None if it is no container."""
    kind = type(thing)
    if kind is tuple or kind is list:
        return None, thing
    if kind is dict:
        return tuple(thing), list(thing.values())
    if issubclass(kind, dict):
        table: Any = _table_of(kind)
        return _with_attributes(thing, tuple(table.keys(thing)), list(table.values(thing)))
    if issubclass(kind, tuple | list):
        sequence: Any = tuple if issubclass(kind, tuple) else list
        return _with_attributes(thing, None, list(sequence.__iter__(thing)))
    if not issubclass(kind, Mapping):
        return _with_attributes(thing, None, []) if dataclasses.is_dataclass(kind) else None
    if _allocator(kind) is not object.__new__:  # it keeps its items in C
        return tuple(thing.keys()), list(thing.values())
    # A TensorDict moves itself and keeps a device of its own, and a config's nodes lead to all the others.
    moves_itself = hasattr(kind, "to") and not issubclass(kind, UserDict)
    if moves_itself or kind.__module__.startswith("omegaconf."):
        return None
    return _with_attributes(thing, None, [])


def _with_attributes(thing: Any, keys: Any, values: list[Any]) -> tuple[Form, list[Any]]:
    if type(thing).__dictoffset__ and vars(thing) is thing:
        return Form(keys, is_own_dict=True), values
    state: Any = object.__getstate__(thing) or {}
    attributes = {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state)
    if isinstance(thing, defaultdict):
        attributes["default_factory"] = thing.default_factory
    if not attributes:
        return Form(keys), values
    places = {id(value): at for at, value in enumerate(values)}
    mirrors = tuple((name, places[id(value)]) for name, value in attributes.items() if id(value) in places)
    own = {name: value for name, value in attributes.items() if id(value) not in places}
    return Form(keys, tuple(own), mirrors), [*values, *own.values()]


def rebuilt(kind: Any, form: Any, values: list[Any]) -> Any:
    """From what `opened` gave, or other values."""
    if form is None:
        return kind(values)
    if type(form) is not Form:
        items = dict(zip(form, values, strict=True))
        try:
            return items if kind is dict else kind(items)
        except TypeError:
            return items
    count = len(values) - len(form.names)
    made = _allocator(kind)(kind, values[:count]) if issubclass(kind, tuple) else _allocator(kind)(kind)
    if issubclass(kind, list):
        list.extend(made, values[:count])
    for key, value in zip(form.keys or (), values, strict=False):
        _table_of(kind).__setitem__(made, key, value)
    if form.is_own_dict:
        object.__setattr__(made, "__dict__", made)
    for name, at in (*form.mirrors, *zip(form.names, range(count, len(values)), strict=True)):
        object.__setattr__(made, name, values[at])
    return made


def _table_of(kind: type) -> Any:
    return OrderedDict if issubclass(kind, OrderedDict) else dict


@lru_cache(maxsize=256)
def _allocator(kind: type) -> Any:
    """The nearest `__new__` that is written in C."""
    members = (vars(base).get("__new__") for base in kind.__mro__)
    return next(each for each in members if isinstance(each, BuiltinFunctionType))
