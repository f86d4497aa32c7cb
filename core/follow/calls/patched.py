"""Which function a call came from. torch gives a mode whatever has that function's name now."""

import gc
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ...purity.sealing._torch import TensorBase
from .kinds import KINDS

C_FUNCTIONS = frozenset(map(type, (torch.add, TensorBase.add, TensorBase.__getitem__, Tensor.grad.__get__)))  # type: ignore[union-attr]
genuine: set[object] = set()


def unpatched(func: Any, caller: FrameType) -> Any:
    """`caller` is that of `__torch_function__`. A script's wrapper has run by now, and must not again."""
    if type(func) in C_FUNCTIONS or func in genuine:
        return func
    names = func.__globals__ if type(func) is FunctionType else {"__name__": type(func).__module__}
    if _is_in(names, "torch.", "cgtop."):
        genuine.add(func)
        return func
    if caller.f_code is not handle_torch_function.__code__:  # C++ has looked a method up in the class
        own = (getattr(TensorBase, name, func) for name, each in vars(Tensor).items() if each is func)
        found = next(own, func)
    elif caller.f_back is not None and _is_in(caller.f_back.f_globals, "torch."):
        found = _function_of(caller.f_back.f_code) or func
    else:
        return func
    if func in KINDS:  # it was patched before cgtop was imported
        KINDS.setdefault(found, KINDS[func])
    return found


def _is_in(names: dict[str, Any], *packages: str) -> bool:
    return f"{names.get('__name__')}.".startswith(packages)


@cache
def _function_of(code: CodeType) -> FunctionType | None:
    return next((each for each in gc.get_referrers(code) if type(each) is FunctionType), None)
