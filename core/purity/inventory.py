"""Finds the Python state that a step can reach."""

import math
import random
import sys
import threading
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from io import IOBase
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ._torch import GRADIENT_HOOKS, MODULE_TABLES, is_compiled, moves_own_attributes
from .names import globals_in, imports_in, names_in
from .places import author_of_class, author_of_file, author_of_module
from .variables import ArrayValues, Attribute, BufferValues, Memory, RandomState, Variable

MOST_OBJECTS = 500_000
MOST_ITEMS = 10_000  # a longer container is saved, but what is in it is not looked into
MOST_ARRAY_BYTES = 16 << 20
LIBRARY_DEPTH = 4  # enough for FSDP's record of which parameters it has gathered
_GLANCED_ITEMS = 5_000  # in all containers; after those, a glance passes over data and long containers
_FEW_ITEMS = 64

_DATA = (dict, list, deque, set, tuple, frozenset, Tensor, np.ndarray)
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device))
# Objects of these packages belong to other threads, or lead to the whole process.
_CLOSED = frozenset((
    "_thread", "asyncio", "concurrent", "lightning", "lightning_fabric", "logging", "multiprocessing",
    "pathlib", "pytorch_lightning", "queue", "rich", "socket", "subprocess", "tensorboard", "threading",
    "tqdm", "typing", "unittest", "wandb", "weakref",
))  # fmt: skip
_CLOSED_IN_TORCH = ("torch._", "torch.fx", "torch.utils.data", "torch.utils.tensorboard", "torch.profiler")

# Who decides where a tensor lives: nobody moves a `plain` attribute, and a `script` places its own variables.
Home = Literal["device", "plain", "script"]


class Trail(NamedTuple):
    label: str
    home: Home = "script"
    depth: int = 0  # library objects passed since the last module or object of the user's
    torchs: bool = False  # one of those is torch's own


@dataclass
class Table:
    """A dict, list, deque or set. `named` ones hold attributes or globals."""

    container: Any
    label: str
    named: bool = False
    only: set[str] | None = None  # of a module's globals, those that the user's code names
    library: bool = False  # private to a library's object
    torchs: bool = False  # and the library is torch, whose bookkeeping is no suspect

    def label_of(self, key: object) -> str:
        if self.named:
            return f"{self.label}.{key}" if self.label else str(key)
        return f"{self.label}[{key!r}]" if type(key) in _ATOMS else f"{self.label}[...]"


@dataclass
class Held:
    tensor: Tensor
    label: str
    homes: set[Home] = field(default_factory=set)


class Inventory:
    """Walks breadth first, so that each thing is named by its shortest path.

    A `glance` is for finding a step's modules, optimizers and code, and is quick however much data it holds.
    """

    def __init__(self, roots: Iterable[object], *, glance: bool = False) -> None:
        self.tables: list[Table] = []
        self.variables: list[Variable] = []  # the state that is in no table
        self.tensors: dict[int, Held] = {}
        self.modules: list[nn.Module] = []
        self.files: set[str] = set()  # of the user's functions
        self.compiled = False
        self._room = _GLANCED_ITEMS if glance else math.inf
        self._seen: dict[int, object] = {}
        self._module_visits: set[tuple[int, frozenset[str]]] = set()
        self._globals: dict[int, Table] = {}
        self._queue: deque[tuple[Any, Trail]] = deque((root, Trail(type(root).__name__)) for root in roots)
        self._queue += [(random.random, Trail("random")), (np.random.rand, Trail("numpy.random"))]
        while self._queue and len(self._seen) < MOST_OBJECTS:
            thing, path = self._queue.popleft()
            if id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._visit(thing, path)
            if (held := self.tensors.get(id(thing))) is not None:
                held.homes.add(path.home)

    def _follow(self, thing: object, path: Trail) -> None:
        if type(thing) not in _ATOMS:
            self._queue.append((thing, path))

    def _visit(self, thing: Any, path: Trail) -> None:
        kind: Any = type(thing)  # isinstance would run a lazy proxy's `__class__`
        if issubclass(kind, (dict, list, deque, set)):
            self._table(Table(thing, path.label, library=path.depth > 0, torchs=path.torchs), path)
            if author_of_class(kind) == "user":
                self._object(thing, path)
        elif issubclass(kind, Tensor):
            self._tensor(thing, path)
        elif issubclass(kind, (tuple, frozenset)):
            for index, item in self._items(thing):
                self._follow(item, path._replace(label=f"{path.label}[{index}]"))
        elif kind is FunctionType:
            self._function(thing, path)
        elif issubclass(kind, type):
            self._class(thing)
        elif issubclass(kind, (array, bytearray)):
            if len(thing) <= MOST_ITEMS:
                self.variables.append(BufferValues(thing, None, path.label))
        elif issubclass(kind, np.ndarray):
            if thing.flags.writeable and thing.nbytes <= MOST_ARRAY_BYTES:
                self.variables.append(ArrayValues(thing, None, path.label))
        elif issubclass(
            kind, (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
        ):
            if not issubclass(kind, random.SystemRandom):
                self.variables.append(RandomState(thing, None, path.label))
        elif parts := list(_parts(thing)):
            for part in parts:
                self._follow(part, path)
        elif not issubclass(kind, (ModuleType, IOBase, Dataset, DataLoader)) or issubclass(kind, nn.Module):
            self._object(thing, path)

    def _table(self, table: Table, path: Trail) -> None:
        self.tables.append(table)
        container = table.container
        for key, item in self._items(container, table.named):
            if type(item) not in _ATOMS:
                self._queue.append((item, Trail(table.label_of(key), *path[1:])))

    def _items(self, container: Any, named: bool = False) -> list[tuple[object, object]]:
        """Those to follow."""
        has_room = named or len(container) <= self._room
        if not 0 < len(container) <= (MOST_ITEMS if has_room else _FEW_ITEMS):
            return []
        items = list(container.items() if isinstance(container, dict) else enumerate(container))
        if not has_room:
            return [(key, item) for key, item in items if not issubclass(type(item), _DATA)]
        self._room -= 0 if named else len(items)
        return items

    def _tensor(self, tensor: Tensor, path: Trail) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        self.tensors[id(tensor)] = Held(tensor, path.label)
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
            self.variables.append(Memory(tensor, None, f"{path.label}.data"))
            if attributes := vars(tensor):
                self._table(Table(attributes, path.label, named=True, library=True), path._replace(depth=1))
        if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            for name in ("requires_grad", "grad"):
                self.variables.append(Attribute(tensor, name, f"{path.label}.{name}"))
            for name in GRADIENT_HOOKS:
                self._follow(getattr(tensor, name), path._replace(label=f"{path.label}.{name}"))

    def _object(self, thing: Any, path: Trail) -> None:
        kind: Any = type(thing)
        author = author_of_class(kind)
        if issubclass(kind, nn.Module):
            self.modules.append(thing)
            self.compiled = self.compiled or is_compiled(thing)
            path = Trail(path.label, "device" if moves_own_attributes(thing) else "plain")
            for name in MODULE_TABLES:
                if (members := vars(thing).get(name)) is not None and type(members) is dict:
                    self._seen[id(members)] = members
                    self._table(Table(members, path.label, named=True), Trail(path.label, "device"))
        elif issubclass(kind, Optimizer):
            path = Trail(path.label, "device")
        elif author == "user" or kind.__module__ in ("types", "argparse") or kind is threading.local:
            path = Trail(path.label, path.home)
        elif author == "cgtop" or path.depth >= LIBRARY_DEPTH or _is_closed(kind):
            return
        else:
            home = path.home if kind.__module__.startswith("torch.distributions") else "device"
            path = Trail(
                path.label, home, path.depth + 1, path.torchs or kind.__module__.startswith("torch.")
            )
        self._follow(kind, path)
        for name in _slots(kind):
            self._attribute(Attribute(thing, name, f"{path.label}.{name}"), path)
        attributes = _dict_of(thing)
        if attributes is not None and id(attributes) not in self._seen:
            self._seen[id(attributes)] = attributes
            self._table(
                Table(attributes, path.label, named=True, library=path.depth > 0, torchs=path.torchs), path
            )

    def _attribute(self, variable: Attribute, path: Trail) -> None:
        self.variables.append(variable)
        self._follow(variable.get(), path._replace(label=variable.label))

    def _class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._follow(base, Trail(base.__name__))
        if author_of_class(kind) == "user":
            for name, member in list(vars(kind).items()):
                if isinstance(member, FunctionType) or not (name.startswith("__") or name == "_abc_impl"):
                    self._attribute(Attribute(kind, name, f"{kind.__name__}.{name}"), Trail("", "plain"))

    def _function(self, function: FunctionType, path: Trail) -> None:
        code = function.__code__
        author = author_of_file(code.co_filename)
        self.compiled = self.compiled or is_compiled(function)
        self._follow(vars(function).get("__wrapped__"), path)
        if author == "cgtop":
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variable = Attribute(cell, "cell_contents", name)
            if author == "user" and id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._attribute(variable, Trail(name))
            elif callable(inner := variable.get()):  # what a library's decorator wraps
                self._follow(inner, path)
        if author == "user":
            self.files.add(code.co_filename)
            self._table(Table(vars(function), function.__name__, named=True), Trail(""))
            for name in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(function, name):
                    self.variables.append(Attribute(function, name, label := f"{function.__name__}.{name}"))
                    self._follow(defaults, Trail(label))
            names = names_in(code)
            self._named_globals(function.__globals__, "", globals_in(code), names)
            for name in imports_in(code):
                if isinstance(module := sys.modules.get(name), ModuleType):
                    self._user_module(module, name, names)

    def _user_module(self, module: ModuleType, label: str, names: frozenset[str]) -> None:
        if author_of_module(module) == "user" and (id(module), names) not in self._module_visits:
            self._module_visits.add((id(module), names))
            self._named_globals(vars(module), label, names, names)

    def _named_globals(
        self, namespace: dict[str, Any], label: str, names: frozenset[str], attributes: frozenset[str]
    ) -> None:
        """`attributes` are what the code may ask of a module among them."""
        if (table := self._globals.get(id(namespace))) is None:
            table = self._globals[id(namespace)] = Table(namespace, label, named=True, only=set())
            self.tables.append(table)
        assert table.only is not None
        for name in sorted(names & namespace.keys()):
            if issubclass(type(namespace[name]), ModuleType):
                self._user_module(namespace[name], name, attributes)
            elif name not in table.only:
                self._follow(namespace[name], Trail(table.label_of(name)))
        table.only |= names


def _parts(thing: Any) -> Iterator[object]:
    """What a thin wrapper holds."""
    kind = type(thing)
    if kind is MethodType:
        yield from (thing.__self__, thing.__func__)
    elif kind in (BuiltinMethodType, MethodWrapperType) or kind.__name__ == "cython_function_or_method":
        yield getattr(thing, "__self__", None)
    elif kind in (staticmethod, classmethod) or kind.__name__ == "_lru_cache_wrapper":
        yield thing.__wrapped__
    elif kind is property:
        yield from (thing.fget, thing.fset)
    elif issubclass(kind, partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif issubclass(kind, np.random.Generator):
        yield thing.bit_generator


def _is_closed(kind: type) -> bool:
    package = str(kind.__module__)
    return package.partition(".")[0] in _CLOSED or package.startswith(_CLOSED_IN_TORCH)


def _dict_of(thing: object) -> dict[str, Any] | None:
    if issubclass(type(thing), threading.local):
        return vars(thing)
    try:
        attributes = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


@lru_cache(maxsize=4096)
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    )
