"""Which attributes of a class and its instances a traced call may use."""

import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass

import torch
from torch import nn

from ..places import author_of_file
from . import _torch, trust
from .peeking import instance_dict
from .tracing import CallTrace

Named = Callable[[str], bool]

# Called from C, so that no line names them.
_FUNCTION_METHODS = frozenset({"forward", "backward", "setup_context", "vjp", "jvp", "vmap"})


class UsedNames:
    def __init__(self, trace: CallTrace) -> None:
        self._trace = trace
        self._known: dict[type, Named] = {}

    def __call__(self, kind: type) -> Named:
        if kind not in self._known:
            wide = kind in self._trace.wide or object in self._trace.wide
            self._known[kind] = (lambda name: True) if wide else self._names_of(kind).__contains__
        return self._known[kind]

    def _names_of(self, kind: type) -> set[str]:
        names = self._trace.loose | self._trace.attributes.get(kind, set()) | {"keys"}
        for base in kind.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            names |= trust.settings_in(file) if file else set()
        if is_dataclass(kind) and _torch.is_pytree(kind):
            names.update(field.name for field in fields(kind))
        if issubclass(kind, nn.Module):
            names.update(_torch.MODULE_FIELDS)
        elif issubclass(kind, torch.autograd.Function):
            names |= _FUNCTION_METHODS
        elif issubclass(kind, torch.optim.Optimizer):
            is_stock = kind.__module__.startswith("torch.optim.")
            names.update(_torch.OPTIMIZER_HOOKS, () if is_stock else ("param_groups", "state", "defaults"))
        return names


def without_own_step(value: object, named: Named) -> Named:
    """The caller puts a function of cgtop's in the place of `step`, and takes it out again."""
    step = (instance_dict(value) or {}).get("step")
    code = getattr(getattr(step, "__func__", step), "__code__", None)
    if code is not None and author_of_file(code.co_filename) == "user":
        return named
    return lambda name: name not in ("step", _torch.STEPPED_FLAG) and named(name)
