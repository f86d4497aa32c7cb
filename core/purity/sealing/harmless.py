"""The C functions and types whose results follow from their arguments, and which change nothing else."""

import collections
import contextvars
import functools
import itertools
import operator
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from . import _torch
from ._torch import TensorBase

# Immutable, with nothing inside to guard.
ATOMS: frozenset[type] = frozenset(
    {
        *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
        *(re.Pattern, types.CodeType, types.GenericAlias, types.UnionType),
        *(types.GetSetDescriptorType, types.MemberDescriptorType, type(collections.namedtuple("_", "a").a)),  # type: ignore[attr-defined]
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
        np.ufunc,
        *(kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)),
    }
)
# The walk knows how to guard what an instance of these holds.
HOLDERS: frozenset[type] = frozenset(
    {
        *(object, tuple, list, dict, set, frozenset, slice, bytearray, np.ndarray, TensorBase),
        *(collections.OrderedDict, collections.defaultdict, collections.deque),
        *(types.SimpleNamespace, types.MappingProxyType, types.ModuleType, types.CellType),
        *(types.FunctionType, types.MethodType, functools.partial, property, staticmethod, classmethod),
        *(weakref.ref, threading.local, contextvars.ContextVar, type(functools.cache(len))),
        *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
        *(type({}.keys()), type({}.values()), type({}.items())),
    }
)
# Harmless when the call itself makes them.
_PASSING: frozenset[type] = frozenset(
    {
        *(type, super, map, filter, zip, enumerate, reversed, types.GeneratorType, re.Match),
        *(types.BuiltinFunctionType, np.dtype, np.generic, np.number, np.integer, np.floating),
        *(kind for kind in vars(itertools).values() if isinstance(kind, type)),
    }
)
C_FUNCTIONS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)

_PURE_MODULES = frozenset(
    {"math", "cmath", "_operator", "_functools", "_bisect", "_heapq", "_abc", "_collections", "_typing"}
    | _torch.OP_MODULES
)
_PURE_FUNCTIONS = {
    "builtins": "abs all any ascii bin callable chr delattr dir divmod format getattr globals hasattr hex "
    "isinstance issubclass iter len locals max min next oct ord pow repr round setattr sorted sum vars",
    "sys": "exc_info exception intern getfilesystemencoding",
    "_contextvars": "",
    "numpy": "array asarray asanyarray ascontiguousarray arange zeros result_type normalize_axis_index",
}
_NUMPY_EFFECTS = frozenset({"tofile", "dump", "resize", "setflags"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_frozen(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or not kind.__flags__ & _HEAP_TYPE


@functools.lru_cache(maxsize=4096)
def native_bases(kind: type) -> tuple[type, ...]:
    """Those of its classes that are written in C."""
    return tuple(base for base in kind.__mro__ if _is_native(base) and base.__name__ != "Generic")


def _is_native(kind: type) -> bool:
    if issubclass(kind, torch.Tensor) and _package(kind) == "torch":  # DTensor has some methods in C++
        return False
    if type(kind).__name__ == "pybind11_type" and "__init__" in vars(kind):
        return not isinstance(vars(kind)["__init__"], types.FunctionType)
    return is_frozen(kind) or any(
        isinstance(member, C_FUNCTIONS)
        and kind is (getattr(member, "__objclass__", None) or getattr(member, "__self__", None))
        for member in vars(kind).values()
    )


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_constant(kind: type) -> bool:
    """Whether all that an instance can tell is fixed, though it is written in C."""
    if issubclass(kind, np.dtype) or kind.__name__ in (_torch.NUMPY_DISPATCHER, "TypeVar", "Union"):
        return _package(kind) in ("numpy", "typing")
    return _package(kind) == "torch" and (
        "__members__" in vars(kind) or kind.__name__ in ("ProcessGroup", _torch.FUNCTIONS_CLASS)
    )


def may_construct(kind: type) -> bool:
    """Calling a class fires no event, so naming one counts as calling it.

    Torch's do nothing until they are used, but a new generator starts over where a replay would go on.
    """
    return torch.Generator not in kind.__mro__ and all(
        base in ATOMS
        or base in HOLDERS
        or base in _PASSING
        or issubclass(base, BaseException | np.generic | np.dtype)
        or _package(base) in ("torch", "pybind11_builtins", "typing")
        for base in native_bases(kind)
    )


def owner_of(function: Any) -> type | None:
    """The class that defines a C method."""
    if (owner := getattr(function, "__objclass__", None)) is not None:
        return owner
    bound = getattr(function, "__self__", None)
    if bound is None or isinstance(bound, types.ModuleType) or _is_pybind_record(bound):
        return None
    classes = (*bound.__mro__, type) if issubclass(type(bound), type) else type(bound).__mro__
    return next((kind for kind in classes if function.__name__ in vars(kind) and _is_native(kind)), None)


def _is_pybind_record(bound: object) -> bool:
    return type(bound).__name__.startswith(("PyCapsule", "pybind11_detail"))


def name_of(function: Any) -> str:
    owner = owner_of(function)
    home = owner.__name__ if owner else str(getattr(function, "__module__", None) or "builtins")
    return f"{home.lstrip('_').replace('TensorBase', 'Tensor')}.{function.__name__}".removeprefix("builtins.")


def may_call(function: Any) -> bool:
    name, owner = function.__name__, owner_of(function)
    if owner is None:
        module = str(getattr(function, "__module__", None) or "")
        if module in _PURE_MODULES or name in ("maketrans", *_torch.WRAPPER_MAKERS):
            return True
        if getattr(_torch.FUNCTIONS, name, None) is function:
            return name not in _torch.READS
        if module.partition(".")[0] == "torch":
            return name not in _torch.READS and bool(_torch.HARMLESS_FUNCTIONS.fullmatch(name))
        return name in _PURE_FUNCTIONS.get(module.partition(".")[0], "").split()
    if owner is TensorBase or owner.__name__ == _torch.FUNCTIONS_CLASS:
        return name not in _torch.READS
    if name == _torch.REGISTER_HOOKS:  # for a tensor's hooks, which are guarded if it outlives the call
        return True
    if owner.__name__ == _torch.FUNCTION_BASE_CLASS or owner.__module__ == "torch.return_types":
        return True
    if name.startswith(("__reduce", "__getstate", "__subclasses", "cache_")) or (
        owner is np.ndarray and name in _NUMPY_EFFECTS
    ):
        return False
    return owner in ATOMS or owner in HOLDERS or owner in _PASSING or issubclass(owner, BaseException)
