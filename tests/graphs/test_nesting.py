"""A container that is taken apart and put together again has lost nothing."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
import torch

from cgtop.core.graphs.nesting import first_foreign, flatten, map_tensors
from cgtop.core.stepping.recognizer import Recognizer

X, Y = torch.ones(2), torch.zeros(3)


class Weighted(dict):
    def __init__(self, *, weight, **items):
        super().__init__(items)
        self.weight = weight


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Halved(namedtuple("Halved", "x y")):
    def __new__(cls, x, y):
        return super().__new__(cls, x / 2, y)


class Slotted(list):
    __slots__ = ("mask",)


class Encoded(UserDict):
    def __init__(self, items, sequences):
        super().__init__(items)
        self.sequences = sequences


class Scaled(Mapping):
    def __init__(self, scale, **items):
        self.scale, self.held = scale, items

    def __getitem__(self, key):
        return self.held[key] * self.scale

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)

    def __repr__(self):
        return repr(dict(self))


class Dotted(dict):
    __slots__ = ()
    __getattr__ = dict.__getitem__


@dataclass(repr=False)
class Unfinished:
    x: torch.Tensor
    y: torch.Tensor
    later: int = field(init=False)

    def __repr__(self):
        return "Unfinished"


@dataclass(frozen=True, slots=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def slotted(x, y):
    made = Slotted([x])
    made.mask = y
    return made


MAKERS = {
    "attribute": lambda x, y: Weighted(weight=y, x=x),
    "own dict": lambda x, y: OwnDict(x=x, y=y),
    "mirrored": lambda x, y: Mirrored(y=y, x=x),
    "namedtuple": lambda x, y: tuple.__new__(Halved, (x, y)),
    "slots": slotted,
    "user dict": lambda x, y: Encoded({"x": x, "y": y}, 2),
    "defaultdict": lambda x, y: defaultdict(list, x=x, y=y),
    "mapping": lambda x, y: Scaled(2, x=x, y=y),
    "read-only mapping": lambda x, y: MappingProxyType({"x": x, "y": y}),
    "unset field": Unfinished,
    "dataclass": Pair,
    "torch's": lambda x, y: torch.return_types.max((x, y)),
}


def described(thing):
    return (
        type(thing),
        repr(thing),
        repr(getattr(thing, "__dict__", None)),
        repr(getattr(thing, "mask", None)),
    )


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_container_comes_back_whole_with_other_tensors(make):
    assert sorted(map(id, flatten(make(X, Y))[0])) == sorted(map(id, (X, Y)))
    assert described(map_tensors(lambda each: each + 1, make(X, Y))) == described(make(X + 1, Y + 1))


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_known_container_is_taken_apart_as_a_new_one_is(make):
    recognize = Recognizer(lambda leaves, node: node)
    for _ in range(4):
        batch = make(X.clone(), Y.clone())
        (leaves, node), (expected, same) = recognize((batch,), {}), flatten(((batch,), {}))
        assert (list(map(id, leaves)), node) == (list(map(id, expected)), same)


def test_an_attribute_that_leads_back_is_kept_as_it_is():
    batch = Weighted(weight=None, x=X)
    batch.weight = {"parent": batch, "again": batch}
    assert first_foreign(flatten(batch)[1]).value is batch
    assert map_tensors(torch.neg, batch).weight["parent"] is batch


def test_a_dict_that_answers_for_any_attribute_is_not_asked():
    assert map_tensors(torch.neg, Dotted(x=X)).x.tolist() == [-1, -1]


def test_a_mapping_that_moves_itself_is_kept_as_it_is():
    batch = type("Movable", (Scaled,), {"to": None})(2, x=X)
    assert first_foreign(flatten(batch)[1]).value is batch


def test_a_string_with_attributes_is_no_constant():
    class Name(str):
        pass

    assert first_foreign(flatten(Name("a"))[1])
