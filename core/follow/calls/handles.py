"""Handles: what Python gets from a call that has not been launched. Each becomes a real tensor in place."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graphs._torch import tree_map_only
from .. import _torch
from .arguments import tensors_of
from .patched import unpatched

# One for each follower that is active: it launches, if the handle is one of its own.
launchers: list[Callable[[Tensor], None]] = []

_REAL = "_cgtop_real"


class TensorLayout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        return cls(
            tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.requires_grad
        )


class Handle(Tensor):
    """It has no memory, so nothing can read it too early. A use that the follower does not see comes here."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = launched((args, kwargs or {}))
        return unpatched(func, sys._getframe(1))(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.overrides.enable_reentrant_dispatch():  # or the pending calls would get no history
            args, kwargs = launched((args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        return launched(self).as_subclass(cls)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """No mode is asked about it. Unpickling calls it."""
        tensor, args, kwargs = launched((self, args, kwargs))
        return tensor.set_(*args, **kwargs)


def new_handle(layout: TensorLayout, device: torch.device) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return _torch.without_memory(Handle, layout, device)
    with torch.inference_mode(False):
        return _torch.without_memory(Handle, layout, device)


def become(handle: Tensor, real: Tensor) -> tuple[Tensor, Tensor | None]:
    """Gives the tensor that now has the value, and the emptied one, which can be a handle again.

    Call it with function modes off.
    """
    if _torch.use_count(handle) > 1:  # C++ has taken it, so it stays and stands for `real`
        vars(handle)[_REAL] = real
        if handle.requires_grad and real.requires_grad:
            handle.register_hook(lambda grad: torch.autograd.backward(real, grad, retain_graph=True))
        return real, None
    if _torch.use_count(real) > 1:
        real = _alias(real)
    try:
        _torch.swap_contents(handle, real)
    except RuntimeError:  # C++ holds it weakly, as a profiler does
        _torch.swap_contents(handle, real := _alias(real))
    handle.__class__, real.__class__ = Tensor, Handle
    return handle, real


def _alias(real: Tensor) -> Tensor:
    with torch.set_grad_enabled(real.grad_fn is not None):
        return real.view_as(real) if real.requires_grad else real.detach()


def launched(tree: Any) -> Any:
    for tensor in tensors_of(tree):
        for launch in tuple(launchers) if type(tensor) is Handle else ():
            launch(tensor)
    return tree_map_only(Handle, _real, tree)


def _real(handle: Tensor) -> Tensor:
    if _REAL not in vars(handle):
        raise RuntimeError(
            "this tensor has no value: an exception came before the call that makes it had run"
        )
    return vars(handle)[_REAL]
