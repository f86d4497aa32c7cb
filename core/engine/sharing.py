"""What the step, the data and the scheduler can reach of each other. Only what is apart may run early."""

import dis
import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..graphs._torch import local_part
from ..graphs.undo import storage_id
from ..purity.names import nested_in
from ..purity.places import author_of_class, author_of_file, author_of_module
from ..purity.sealing._torch import TENSOR_HOOKS
from ..purity.sealing.readers import leaves_behind
from .parts import Parts

_MOST_ITEMS = 1000  # of a list or a tuple: a longer one is data, and its items are alike
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, types.CodeType, types.FrameType))
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_UNCHANGING = (*_FUNCTIONS, tuple, frozenset, types.CellType, functools.partial, np.ufunc, np.generic)
# These neither draw numbers nor keep any state.
_ARITHMETIC = {"builtins", "math", "bisect", "functools", "operator", "collections", "typing", "numpy"}
_ARITHMETIC |= {"abc", "warnings", "_bisect", "_operator", "_warnings"}
_ARITHMETIC |= {"torch.optim.lr_scheduler", "torch.optim.swa_utils", "transformers.optimization"}


def _is_users(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return (file := value.__code__.co_filename) == "<string>" or author_of_file(file) == "user"
    if issubclass(type(value), types.ModuleType):
        return author_of_module(value) == "user"
    kind: Any = value if issubclass(type(value), type) else type(value)
    return author_of_class(kind) == "user"


class Reachable:
    """All that `roots` hold, and all that the user's code among it names, on any branch. None of it runs."""

    def __init__(self, roots: Iterable[object], ends: Callable[[object], bool] = lambda _: False) -> None:
        self.objects: dict[int, Any] = {}
        self.namespaces: dict[int, types.ModuleType] = {}  # modules of which only some members are named
        self.read: set[object] = set()  # globals, and variables of closures
        self.assigned: set[object] = set()
        self.names_grad = False  # a tensor's `.grad`
        waiting = deque(roots)
        while waiting:
            value = waiting.popleft()
            if type(value) not in _ATOMS and id(value) not in self.objects and not ends(value):
                self.objects[id(value)] = value
                if not _ATOMS.issuperset(map(type, held := self._held_by(value))):
                    waiting += held

    def _held_by(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return list(value[:_MOST_ITEMS])
        if kind is types.FunctionType:
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
            return held + (self._named_by(value) if _is_users(value) else [])
        if issubclass(kind, type | types.ModuleType):
            members = list(vars(value).items()) if _is_users(value) else []
            members = [(name, each) for name, each in members if name != "_abc_impl"]
            own = [each for name, each in members if callable(each) or not name.startswith("__")]
            return own + (list(value.__bases__) if members and issubclass(kind, type) else [])
        return gc.get_referents(value)

    def _named_by(self, function: types.FunctionType) -> list[Any]:
        scope = function.__globals__
        found: list[Any] = []
        cells = dict(zip(function.__code__.co_freevars, map(id, function.__closure__ or ()), strict=True))
        codes = function.__code__, *nested_in(function.__code__)
        steps = [(each.opname, each.argval) for code in codes for each in dis.get_instructions(code)]
        self.read.update(cells.values())
        self.names_grad |= any(
            name == "grad" and op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and owner != "autograd"
            for (_, owner), (op, name) in pairwise(steps)
        )
        for op, name in steps:
            if op == "LOAD_GLOBAL":
                self.read.add((id(scope), name))
                found.append(scope.get(name))
            elif op == "STORE_GLOBAL":
                self.assigned.add((id(scope), name))
            elif op == "STORE_DEREF" and name in cells:
                self.assigned.add(cells[name])
            elif op == "IMPORT_NAME":
                found.append(sys.modules.get(name))
        names, opened = {name for _, name in steps if isinstance(name, str)}, set()
        for each in found:  # it grows
            if issubclass(type(each), types.ModuleType) and id(each) not in opened:
                opened.add(id(each))
                self.namespaces[id(each)] = each
                found += [vars(each)[name] for name in names & vars(each).keys()]
        return [each for each in found if id(each) not in opened]


def _users_code(parts: Parts) -> Reachable:
    sources = [parts.source, *([parts.validation.source] if parts.validation else [])]
    objective = parts.objective
    return Reachable(
        [objective.model, objective.loss, objective.step, *(each for each in sources if each.runs_user_code)]
    )


def _settings(parts: Parts) -> set[int]:
    groups = parts.optimizer.param_groups
    lrs = [lr for group in groups if isinstance(lr := group.get("lr"), Tensor)]
    return set(map(id, (parts.optimizer, groups, *groups, *lrs)))


def reaches_settings(parts: Parts) -> bool:
    """Whether the step or the data could read or write the optimizer's groups."""
    return not _settings(parts).isdisjoint(_users_code(parts).objects)


def why_not_ahead(parts: Parts) -> str:
    """Who could tell that the scheduler is stepped early. Empty if nobody could."""
    scheduler, settings, theirs = parts.scheduler, _settings(parts), _users_code(parts)
    if id(scheduler) in theirs.objects or not settings.isdisjoint(theirs.objects):
        return "the step or the data can reach it or the optimizer"
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        return "it lacks `state_dict` or `load_state_dict`"
    own = Reachable([scheduler], lambda value: id(value) in settings)
    if own.assigned or own.read & theirs.assigned:
        return "it uses a variable that is assigned during training"
    for key, value in (own.objects | own.namespaces).items():
        is_scope = issubclass(type(value), type | types.ModuleType)
        can_change = _is_users(value) if is_scope else not issubclass(type(value), _UNCHANGING)
        if can_change and (key in theirs.objects or key in theirs.namespaces):
            return f"it shares a {type(value).__name__} with the step or the data"
        if key in own.objects and (library := _unknown_library(value)):
            return f"it uses `{library}`, which may draw numbers or keep state"
    return ""


def _unknown_library(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, Iterator):
        return kind.__name__
    if value is Tensor or kind in (Tensor, types.MethodType) or _is_users(value):
        return ""
    if issubclass(kind, types.ModuleType):
        home = value.__name__
    else:
        home = (value if issubclass(kind, (type, *_FUNCTIONS)) else kind).__module__ or ""
    return "" if home in _ARITHMETIC else home


class BatchGradients:
    """A batch may ask for a gradient only so that the step can differentiate by it. A copy serves then."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @functools.cached_property
    def _trained(self) -> set[int] | None:
        """None if any gradient may be used."""
        code = _users_code(self._parts)
        if code.names_grad or any(issubclass(type(each), Optimizer) for each in code.objects.values()):
            return None
        return {id(each) for group in self._parts.optimizer.param_groups for each in group["params"]}

    def matter(self, tensor: Tensor) -> bool:
        """Whether anyone could use the gradient of this tensor, or of those that it was computed from."""
        trained, sources = self._trained, [tensor, *leaves_behind(tensor)]
        return trained is None or any(
            id(each) in trained or type(each) is not Tensor or any(get(each) for get in TENSOR_HOOKS.values())
            for each in sources
        )


def data_reads_any(parts: Parts, tensors: Iterable[Tensor]) -> bool:
    """A generator is fetched ahead only on the user's word, which covers what it does with a model."""
    scripted = parts.source.is_scripted
    reached = Reachable([parts.source], lambda value: scripted and issubclass(type(value), nn.Module))
    held = [each for each in reached.objects.values() if issubclass(type(each), Tensor)]
    memory = {storage_id(local_part(each)) for each in held if not nn.parameter.is_lazy(each)}
    return any(storage_id(local_part(each)) in memory for each in tensors)
