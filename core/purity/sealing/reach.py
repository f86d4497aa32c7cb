"""Walks all that a traced call could read, and notes facts about it. None of the user's code runs."""

import builtins
import functools
import gc
import operator
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..places import author_of_file
from . import _torch, bytecode, harmless, readers, trust
from .facts import ABSENT, Attributes, Binding, Fact, Items, Names, Pairs, Probe, TensorForm
from .impurity import Path
from .peeking import instance_dict
from .readers import MOST_BYTES
from .tracing import CallTrace
from .used_names import UsedNames, without_own_step

MOST_ITEMS = 10_000
MOST_FACTS = 200_000
# Once a call is known to be impure, walking on only finds more to say. A library can lead to all there is.
MOST_FACTS_IF_IMPURE, MOST_OBSTACLES = 20_000, 64

_CACHED = type(functools.cache(len))
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_INNER = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_CODE, _DEFAULTS, _KEYWORDS = map(attrgetter, ("__code__", "__defaults__", "__kwdefaults__"))
_FACTORY, _BASES = attrgetter("default_factory"), attrgetter("__mro__")
_DICT = attrgetter("__dict__")
_STEPPERS = (torch.optim.Optimizer, torch.amp.GradScaler)
_RETAINS = attrgetter("retains_grad")


class Obstacle(NamedTuple):
    kind: Literal["object", "function", "too-large"]
    path: Path
    what: str


class Reach:
    def __init__(self, trace: CallTrace, device: torch.device, opaque: Collection[int]) -> None:
        self.facts: list[Fact] = []
        self.obstacles: list[Obstacle] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.scalers: list[torch.amp.GradScaler] = []
        self.generators: list[torch.Generator] = []
        self.codes: set[types.CodeType] = set()
        self.callbacks: set[types.CodeType] = set()  # held as data, so that ignored code may call them
        self.cut_short = False
        self.seen: dict[int, object] = {}
        self.assigned = {name for line, _ in trace.lines for name in line.stored}
        self._trace, self._device, self._opaque = trace, device, opaque
        self._queue: deque[tuple[Any, Path]] = deque()
        self._entries: set[tuple[int, str]] = set()
        self._named = UsedNames(trace)
        self._classes: set[type] = set()
        self._class_names: dict[int, Names] = {}
        self._by_name: set[int] = set()
        self._opened: set[types.ModuleType] = set()

    def walk(self, roots: Iterable[tuple[str, object]]) -> None:
        """Globals go first, since their names make the best paths."""
        trace = self._trace
        with _torch.without_function_modes():
            for scope_id, name in sorted(trace.globals, key=lambda read: self._rank(*read)):
                self._global(trace.scopes[scope_id], name)
            for name, value in roots:
                self._add(value, Path(None, name, name))
            self._drain()
            for optimizer in self.optimizers:
                for group in vars(optimizer).get("param_groups", ()):
                    for parameter in group["params"]:
                        self._add(parameter, Path(None, f"{type(optimizer).__name__}'s parameter"))
            for scope, name in _torch.GLOBAL_HOOKS:
                self._global(scope, name)
            for owner in (*trace.attributes, *trace.wide, *trace.passed):
                if isinstance(owner, types.ModuleType):
                    self._python_module(owner, Path(None, owner.__name__), opened=False)
                else:
                    self._class(owner, Path(None, owner.__name__))
            self._drain()

    def _rank(self, scope_id: int, name: str) -> tuple[bool, str]:
        return author_of_file(self._trace.scopes[scope_id].get("__file__") or "<stdin>") != "user", name

    def _add(self, value: object, path: Path) -> None:
        if type(value) not in harmless.ATOMS and value is not ABSENT and id(value) not in self.seen:
            self.seen[id(value)] = value
            self._queue.append((value, path))

    def _drain(self) -> None:
        while self._queue:
            value, path = self._queue.popleft()
            impure = self.obstacles or self._trace.calls or self._trace.reads
            if len(self.facts) > MOST_FACTS and not impure:
                self.obstacles.append(Obstacle("too-large", path, f"more than {MOST_FACTS:,} objects"))
            elif impure and (len(self.seen) > MOST_FACTS_IF_IMPURE or len(self.obstacles) > MOST_OBSTACLES):
                self.cut_short = True
                self._queue.clear()
            else:
                self._visit(value, path)

    def _global(self, scope: dict[str, Any], name: str) -> None:
        if not name:  # globals() was called
            self.facts.append(Probe(list, scope, Path(None, "globals()"), exact=False, what="name"))
            return
        self._entry(scope, name, Path(None, name, name))
        if name not in scope:
            # getattr and its like are judged by their arguments, when they are called.
            excused = {*bytecode.BY_NAME, *bytecode.BY_OBJECT, *trust.allowed_in(scope.get("__file__") or "")}
            self._entry(vars(builtins), name, Path(None, name, name), follow=name not in excused)

    def _entry(
        self, members: dict[str, Any], name: str, path: Path, *, opened: bool = False, follow: bool = True
    ) -> None:
        value = members.get(name, ABSENT)
        if (id(members), name) not in self._entries:
            self._entries.add((id(members), name))
            self.facts.append(Binding(members, name, path))
        if issubclass(type(value), types.ModuleType):
            if opened:
                self._add(value, path)
        elif issubclass(type(value), type) and id(value) in self._trace.compared - self._trace.used:
            self._class(value, path)
        elif follow:
            self._by_name.add(id(value))
            self._add(value, path)

    def _probe(self, read: Callable[[Any], Any], subject: object, path: Path, what: str = "") -> None:
        self.facts.append(probe := Probe(read, subject, path, exact=True, what=what))
        self._add(probe.value, path)

    def _visit(self, value: Any, path: Path) -> None:
        kind = type(value)
        if issubclass(kind, type):
            if not harmless.may_construct(value):
                self.obstacles.append(Obstacle("function", path, f"{value.__module__}.{value.__name__}"))
            if value in (operator.attrgetter, operator.methodcaller) and object not in self._trace.wide:
                self.obstacles.append(Obstacle("function", path, f"operator.{value.__name__}"))
            self._class(value, path)
        elif issubclass(kind, types.ModuleType):
            self._python_module(value, path, opened=True)
        elif kind is types.FunctionType:
            self._function(value, path)
        elif kind in harmless.C_FUNCTIONS:
            self._c_function(value, path)
        elif kind is _CACHED:
            self._cached(value, path)
        elif issubclass(kind, torch.Generator):
            self.generators.append(value)
        elif kind in _VIEWS or kind is operator.itemgetter:
            for inner in gc.get_referents(value):
                self._add(inner, path)
        elif not harmless.is_constant(kind):
            self._object(value, path)

    def _c_function(self, function: Any, path: Path) -> None:
        """It may be called from C, by `map` or `partial`, and that fires no event."""
        reflects = function.__name__ in (*bytecode.BY_NAME, *bytecode.BY_OBJECT, "globals", "locals")
        if not harmless.may_call(function) or (reflects and path.name != function.__name__):
            self.obstacles.append(Obstacle("function", path, harmless.name_of(function)))
        elif harmless.owner_of(function) and not issubclass(
            type(bound := getattr(function, "__self__", None)), type
        ):
            self._add(bound, path)

    def _function(self, function: types.FunctionType, path: Path) -> None:
        code, trace = function.__code__, self._trace
        self.codes.add(code)
        if id(function) not in self._by_name:
            self.callbacks.add(code)
        treatment = trust.treatment(code.co_filename, code.co_name)
        inlined = trace.compiled and treatment == "watched"
        ran = code in trace.codes or inlined
        if ran and trust.is_installed(code.co_filename):
            self._add(function.__defaults__, path)
            self._add(function.__kwdefaults__, path)
        elif ran:
            self._probe(_CODE, function, path, "body")
            if code.co_argcount:
                self._probe(_DEFAULTS, function, path, "default")
            if code.co_kwonlyargcount:
                self._probe(_KEYWORDS, function, path, "default")
        if (
            function.__dict__
            or trace.attributes.get(types.FunctionType)
            or author_of_file(code.co_filename) == "user"
        ):
            self._attributes(function.__dict__, self._named(types.FunctionType), path)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # Unwatched wrappers are followed to what they wrap.
            wraps = treatment != "watched" and isinstance(
                readers.held(cell), types.FunctionType | types.MethodType | nn.Module
            )
            if (ran and (name in trace.cells or inlined)) or wraps:
                self._by_name.add(id(readers.held(cell)))
                self._add(cell, Path(None, name, name) if ran else path)

    def _cached(self, function: Any, path: Path) -> None:
        """A library's cache is taken to hold what follows from its keys."""
        code = getattr(function.__wrapped__, "__code__", None)
        if code is None or author_of_file(code.co_filename) == "user":
            held = [inner for inner in gc.get_referents(function) if inner is not function.__dict__]
            cache = [inner for inner in held if type(inner) is dict][-1]
            if self._fits(len(cache), path):
                self.facts.append(Pairs(cache, path))
                for one in (*held, *cache.values()):
                    if one is not cache and type(one).__module__ != "functools" and not isinstance(one, type):
                        self._add(one, path)

    def _python_module(self, module: types.ModuleType, path: Path, *, opened: bool) -> None:
        """An `opened` module was used as a value, so that any line may have named its attributes."""
        trace, members = self._trace, vars(module)
        named = trace.attributes.get(module, set())
        for name in named:
            self._entry(members, name, path.attribute(name))
        self._class(type(module), path)
        if module in trace.wide or ((opened or module in trace.passed) and object in trace.wide):
            self._attributes(members, lambda name: not name.startswith("__"), path, follow=False)
            for name in list(members):
                if not name.startswith("__") and not isinstance(members[name], types.ModuleType):
                    self._add(members[name], path.attribute(name))
        elif (opened or module in trace.passed) and module not in self._opened:
            self._opened.add(module)
            for name in trace.loose:
                if not name.startswith("__"):
                    self._entry(members, name, path.attribute(name), opened=True)

    def _class(self, kind: type, path: Path) -> None:
        if kind in self._classes or harmless.is_frozen(kind):
            return
        self._classes.add(kind)
        named = self._named(kind)
        self.facts.append(Probe(_BASES, kind, path, exact=True, what="base class"))
        for base in (*kind.__mro__, *type(kind).__mro__):
            if harmless.is_frozen(base) or base in harmless.native_bases(base):
                continue
            members, here = gc.get_referents(vars(base))[0], Path(None, base.__name__)
            self._class_members(members, named, here)
        self._class(type(kind), path)

    def _class_members(self, members: dict[str, Any], named: Callable[[str], bool], path: Path) -> None:
        if id(members) not in self._class_names:
            self._class_names[id(members)] = Names(members, path)
            self.facts.append(self._class_names[id(members)])
        self._class_names[id(members)].named.append(named)
        for name, member in list(members.items()):
            special = name.startswith("__") and name.endswith("__")
            if name in ("__dict__", "__weakref__", "__doc__", "__module__", "__abstractmethods__"):
                continue
            if special and type(member) in (types.FunctionType, classmethod, staticmethod):
                function = getattr(member, "__func__", member)
                if named(name) or name == "__call__" or self._may_have_run(function):
                    self._entry(members, name, path.attribute(name))
            elif named(name) and name != "_abc_impl" and not (special and object in self._trace.wide):
                self._entry(members, name, path.attribute(name), opened=True)
            elif special and callable(member) and type(member) not in harmless.C_FUNCTIONS:
                self._entry(members, name, path.attribute(name))

    def _may_have_run(self, function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return code is None or code in self._trace.codes or author_of_file(code.co_filename) == "user"

    def _attributes(
        self, members: dict[str, Any], named: Callable[[str], bool], path: Path, *, follow: bool = True
    ) -> None:
        if self._fits(dict.__len__(members), path):
            self.facts.append(fact := Attributes(members, named, path))
            for name, value in fact.values.items() if follow else ():
                self._add(value, path.attribute(name))

    def _fits(self, size: int, path: Path, most: int = MOST_ITEMS, unit: str = "items") -> bool:
        if size > most:
            self.obstacles.append(Obstacle("too-large", path, f"{size:,} {unit}, and the limit is {most:,}"))
        return size <= most

    def _object(self, value: Any, path: Path) -> None:
        kind: type = type(value)
        bases = harmless.native_bases(kind)
        if id(value) not in self._opaque:
            for base in bases:
                if not self._native_part(base, value, path):
                    self.obstacles.append(Obstacle("object", path, f"{kind.__module__}.{kind.__qualname__}"))
                    return
        named = self._named(kind)
        if issubclass(kind, nn.Module):
            self.modules.append(value)
        elif issubclass(kind, torch.amp.GradScaler):
            self.scalers.append(value)
        elif issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(value)
        if issubclass(kind, _STEPPERS) or id(value) in self._opaque:
            named = without_own_step(value, named)
        if not harmless.is_frozen(kind):
            self._class(kind, path)
            if not issubclass(kind, Tensor):
                self.facts.append(Probe(type, value, path, exact=True, what="class"))
            self._slots(value, named, path)
        if threading.local in bases:
            self.facts.append(probe := Probe(readers.thread_dict, value, path, exact=True, what="thread"))
            self._attributes(probe.value, named, path)
        elif (members := instance_dict(value)) is not None:
            if not issubclass(kind, Tensor) and not harmless.is_frozen(kind):
                read = _DICT if kind.__getattribute__ is object.__getattribute__ else instance_dict
                self.facts.append(Probe(read, value, path, exact=True, what="__dict__"))
            self._attributes(members, named, path)
            if issubclass(kind, _STEPPERS):
                self._entry(members, "step", path.attribute("step"), follow=False)

    def _slots(self, value: object, named: Callable[[str], bool], path: Path) -> None:
        for base in type(value).__mro__:
            if "__slots__" in vars(base):
                for name, member in vars(base).items():
                    if type(member) is types.MemberDescriptorType and named(name):
                        self._probe(readers.slot, (member, value), path.attribute(name))

    def _native_part(self, base: type, value: Any, path: Path) -> bool:
        """Guards what the C class `base` holds, and says whether it knew how to."""
        if base is dict:
            if self._fits(dict.__len__(value), path):
                self.facts.append(pairs := Pairs(value, path))
                for key, item in zip(pairs.keys, pairs.values, strict=True):
                    self._add(key, Path(path, "'s key"))
                    self._add(item, path.item(key))
        elif base in (list, set, deque, tuple, frozenset):
            if self._fits(base.__len__(value), path):
                if base not in (tuple, frozenset):
                    self.facts.append(Items(value, path))
                for index, item in enumerate(list(base.__iter__(value))):
                    self._add(item, path.item(index))
        elif base is _torch.TensorBase:
            self._tensor(value, path)
        elif base in (np.ndarray, bytearray):
            array = np.asarray(value)
            if self._fits(array.nbytes, path, MOST_BYTES, "bytes"):
                self.facts.append(Probe(readers.array_value, value, path, exact=False, what="value"))
            return not array.dtype.hasobject
        elif base in _INNER:
            for name in _INNER[base]:
                if base in (property, staticmethod, classmethod):
                    self._by_name.add(id(getattr(value, name)))
                self._add(getattr(value, name), path)
        elif base is defaultdict:
            self._probe(_FACTORY, value, path, "default")
        elif base is types.CellType:
            self._probe(readers.held, value, path)
        elif base is weakref.ref:
            self._probe(weakref.ref.__call__, value, path)
        elif base is ContextVar:
            self._probe(readers.context_value, value, path)
        elif base in (operator.attrgetter, operator.methodcaller):
            return False
        else:
            return (
                base in harmless.ATOMS or base in harmless.HOLDERS or base.__module__ == "torch.return_types"
            )
        return True

    def _tensor(self, tensor: Tensor, path: Path) -> None:
        self.tensors.append(tensor)
        if tensor.requires_grad:
            for what, read in _torch.TENSOR_HOOKS.items():
                self._probe(read, tensor, Path(path, what))
            if not tensor.is_leaf:
                self._probe(_RETAINS, tensor, path, "retains_grad")
                for leaf in readers.leaves_behind(tensor):
                    self._add(leaf, Path(path, "'s source"))
        if tensor.layout is not torch.strided or tensor.is_nested:
            self.obstacles.append(Obstacle("object", path, "sparse or nested tensor"))
            return
        self.facts.append(TensorForm(tensor, path))
        if hasattr(type(tensor), "__tensor_flatten__"):  # a wrapper, whose memory is its inner tensors'
            for name, inner in vars(tensor).items():
                if issubclass(type(inner), Tensor):
                    self._entry(vars(tensor), name, path.attribute(name))
            return
        self.facts.append(Probe(_torch.TensorBase.data_ptr, tensor, path, exact=False, what="address"))
        on_host = tensor.device.type == "cpu" != self._device.type
        if on_host and self._fits(readers.span(tensor), path, MOST_BYTES, "bytes"):
            self.facts.append(Probe(readers.host_value, tensor, path, exact=False, what="value"))
