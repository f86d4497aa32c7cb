"""Single things that were true of Python's state, each able to say how it differs now."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import is_
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from .impurity import Path

ABSENT: Any = type("Absent", (), {})()
_BY_VALUE = (int, str, bytes, range, torch.device, torch.Size)


class Change(NamedTuple):
    path: Path
    how: str

    def __str__(self) -> str:
        return f"`{self.path}` {self.how}"


def same(old: Any, new: Any) -> bool:
    """Whether no Python could tell them apart, short of `is`."""
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    if kind in _BY_VALUE:
        return old == new
    if kind in (float, complex):
        return repr(old) == repr(new)
    if kind is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    if kind is MethodType:
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    return issubclass(kind, np.number | np.bool_) and old.tobytes() == new.tobytes()


def _shown(value: Any) -> str:
    plain = (int, str, torch.device, torch.Size, float, complex, bool, type(None), torch.dtype, type)
    if type(value) in (tuple, list) and len(value) < 9 and all(type(one) in plain for one in value):
        return repr(value)
    return (
        text
        if (type(value) in plain or issubclass(type(value), np.number)) and len(text := repr(value)) < 60
        else ""
    )


def _how(old: object, new: object) -> str:
    if old is ABSENT or new is ABSENT:
        return "was added" if old is ABSENT else "was removed"
    before, after = _shown(old), _shown(new)
    return f"changed from {before} to {after}" if before and after else "was replaced"


class Binding:
    """One name in a large namespace, such as a global. It may be absent."""

    def __init__(self, members: dict[str, Any], name: str, path: Path) -> None:
        self.members, self.name, self.path = members, name, path
        self.value = members.get(name, ABSENT)

    def change(self) -> Change | None:
        now = self.members.get(self.name, ABSENT)
        return None if same(self.value, now) else Change(self.path, _how(self.value, now))


class Probe:
    """The result of `read(subject)`. If `exact` it is compared as an object, and else with `==`."""

    def __init__(
        self, read: Callable[[Any], Any], subject: object, path: Path, *, exact: bool, what: str
    ) -> None:
        self.read, self.subject, self.path, self.exact, self.what = read, subject, path, exact, what
        self.value = read(subject)

    def change(self) -> Change | None:
        now = self.read(self.subject)
        if same(self.value, now) if self.exact else self.value == now:
            return None
        how = _how(self.value, now)
        if self.what:
            how = f"has another {self.what}" + (f": it {how}" if how.startswith("changed") else "")
        return Change(self.path, how)


class TensorForm:
    """A dense tensor's class, dtype, shape, strides and need for a gradient."""

    _WHAT = ("class", "dtype", "requires_grad", "shape", "stride")

    def __init__(self, tensor: torch.Tensor, path: Path) -> None:
        self.tensor, self.path = tensor, path
        self._value = self._now()

    def _now(self) -> tuple[object, ...]:
        tensor = self.tensor
        return type(tensor), tensor.dtype, tensor.requires_grad, tensor.shape, tensor.stride()

    def change(self) -> Change | None:
        for what, old, new in zip(self._WHAT, self._value, self._now(), strict=True):
            if old != new:
                return Change(self.path, f"has another {what}: it {_how(old, new)}")
        return None


class CollectionFact:
    """A fact about a collection. It holds for as long as the collection is left alone."""

    collection: Any
    path: Path

    def change(self) -> Change | None:
        raise NotImplementedError


class Attributes(CollectionFact):
    """Those of an object's attributes that the call names. Others may come, go and change."""

    def __init__(self, members: dict[str, Any], named: Callable[[str], bool], path: Path) -> None:
        self.collection, self.named, self.path = members, named, path
        items = dict(list(dict.items(members)))
        self.values = self._named(items)
        self._keys = list(items)  # none of them is named, unless it is in `values`

    def _named(self, items: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in items.items() if self.named(name)}

    def _is_untouched(self) -> bool:
        members, values = self.collection, self.values
        now = map(dict.get, repeat(members), values, repeat(ABSENT))
        return list(dict.keys(members)) == self._keys and all(map(is_, now, values.values()))

    def change(self) -> Change | None:
        if self._is_untouched():
            return None
        items = dict(list(dict.items(self.collection)))
        now = self._named(items)
        for name in self.values | now:
            if not same(old := self.values.get(name, ABSENT), new := now.get(name, ABSENT)):
                return Change(self.path.attribute(name), _how(old, new))
        self._keys = list(items)
        return None


class Names(CollectionFact):
    """A class gains no attribute that could matter. Those that it has are `Binding` facts."""

    def __init__(self, members: dict[str, Any], path: Path) -> None:
        self.collection, self.path = members, path
        self.named: list[Callable[[str], bool]] = []  # one for each subclass
        self._keys = set(members)

    def change(self) -> Change | None:
        if self._keys.issuperset(self.collection):
            return None
        for name in self.collection.keys() - self._keys:
            special = name.startswith("__") and callable(self.collection.get(name))
            if special or any(named(name) for named in self.named):
                return Change(self.path.attribute(name), "was added")
        return None


class Pairs(CollectionFact):
    """A dict's keys and values, in order."""

    def __init__(self, mapping: dict[Any, Any], path: Path) -> None:
        base: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict
        self.collection = mapping
        self.views, self.path = (base.keys(mapping), base.values(mapping)), path
        self.keys, self.values = map(list, self.views)

    def change(self) -> Change | None:
        keys, values = map(list, self.views)
        if len(keys) != len(self.keys):
            return Change(self.path, _resized(self.keys, keys))
        if not all(map(same, self.keys, keys)):
            return Change(self.path, "has other keys")
        for key, old, new in zip(keys, self.values, values, strict=False):
            if not same(old, new):
                return Change(self.path.item(key), _how(old, new))
        return None


class Items(CollectionFact):
    """A list's, deque's or set's items, in order."""

    def __init__(self, items: Any, path: Path) -> None:
        self._base: Any = next(base for base in (list, deque, set) if issubclass(type(items), base))
        self.collection, self.path = items, path
        self.values = list(self._now())

    def _now(self) -> Iterable[Any]:
        return self._base.__iter__(self.collection)

    def change(self) -> Change | None:
        now = list(self._now())
        if len(now) != len(self.values):
            return Change(self.path, _resized(self.values, now))
        for index, (old, new) in enumerate(zip(self.values, now, strict=True)):
            if not same(old, new):
                return Change(self.path.item(index), _how(old, new))
        return None


def _resized(old: list[Any], new: list[Any]) -> str:
    return f"{'grew' if len(new) > len(old) else 'shrank'} from {len(old)} to {len(new)} items"


Fact = Binding | Probe | TensorForm | CollectionFact
