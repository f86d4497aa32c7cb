"""Every function that is wrapped while a follower is active. Other threads pass through."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import starmap
from typing import Any

import torch

from ...graphs._torch import unseen_by_dynamo
from ...stepping.following import active, unfollowed
from .. import _torch
from .handles import Handle, launched

# Queues and events wake a thread through a condition.
_WAKERS = ((threading.Thread, "start"), (threading.Condition, "notify"), (ThreadPoolExecutor, "submit"))
_FAST_PATH_FILES = ("torch/nn/modules/transformer.py", "torch/nn/modules/activation.py")


class _Thread(threading.local):
    compiled: tuple[object, AbstractContextManager[None]] | None = None  # the frame that entered it


thread = _Thread()
clear_autocast_cache = torch.clear_autocast_cache
_lock = threading.Lock()
_users = 0
_wrappers: "_Wrappers | None" = None
_made: dict[tuple[Any, str], tuple[Any, Any]] = {}  # each with its wrapper, which guards know by identity


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A custom autograd Function: C++ takes its arguments' history without asking any mode."""
    apply = super(_torch.FUNCTION_BASE, cls).apply
    if active.follower is None:
        return apply(*args, **kwargs)
    with active.follower.aside("function", cls.__name__, given=(args, kwargs)):
        return apply(*args, **kwargs)


def _clear_casts() -> None:
    if active.follower is not None:
        active.follower.casts_cleared()
    clear_autocast_cache()


def _scripted(call: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(function: Any, *args: Any, **kwargs: Any) -> Any:
        if active.follower is None:
            return call(function, *args, **kwargs)
        with active.follower.aside("script", function.name, given=(args, kwargs)):
            return call(function, *args, **kwargs)

    return wrapper


def _tracing(trace: Callable[..., Any]) -> Callable[..., Any]:
    """A launch would become part of the trace, and a handle a constant in it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with unfollowed(ops=0):
            return trace(*args, **kwargs)

    return wrapper


def _asks_for_modes(ask: Callable[..., bool]) -> Callable[..., bool]:
    """Any mode turns attention's fast path off, which gives other values where the input is padded."""

    def wrapper(arguments: Any) -> bool:
        if active.follower is None or not sys._getframe(1).f_code.co_filename.endswith(_FAST_PATH_FILES):
            return ask(arguments)
        with active.follower.aside("fast path", "attention"):
            return ask(arguments)

    return wrapper


def _compiling(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Under a mode, a compiled function would compile again, with the mode traced into it."""

    def wrapper(callback: Any) -> Any:
        if thread.compiled is not None:
            if thread.compiled[0] is sys._getframe(1):
                left, thread.compiled = thread.compiled[1], None
                left.__exit__(None, None, None)
        elif callback is not None and active.follower is not None:
            (left := active.follower.aside("compiled", "torch.compile")).__enter__()
            thread.compiled = sys._getframe(1), left
        return switch(callback)

    return wrapper


def _after_pending(setter: Callable[[Any], None]) -> Callable[[Any], None]:
    """The calls before it have given out handles of the old dtype."""

    def wrapper(value: Any) -> None:
        if active.follower is not None:
            active.follower.launch_pending()
        setter(value)

    return wrapper


def _after_writes(wake: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wake)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if active.follower is not None:
            active.follower.launch_writes()
        return wake(*args, **kwargs)

    return wrapper


def _from_real_data(make: Callable[..., Any]) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if Handle in map(type, (*args, *kwargs.values())):
            args, kwargs = launched((args, kwargs))
        return make(*args, **kwargs)

    return staticmethod(wrapper)


def _functions(_: object) -> object:
    return classmethod(_apply)


def _clearing(_: object) -> object:
    return _clear_casts


def _with_real_data(new: Callable[..., Any]) -> Any:
    """`Parameter` asks for the exact class of its data, and would take a handle for a subclass to keep."""

    def wrapper(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        return new(cls, launched(data) if type(data) is Handle else data, *args, **kwargs)

    return staticmethod(wrapper)


def _places() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """Each with what makes its wrapper from the original."""
    yield _torch.FUNCTION_BASE, "apply", _functions
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):  # from 2.14 it is C++'s own
        yield torch.autograd.Function, "apply", _functions
    yield torch, "clear_autocast_cache", _clearing
    yield torch.overrides, "has_torch_function", _asks_for_modes
    yield torch.nn.Parameter, "__new__", _with_real_data
    yield torch.Tensor, _torch.MAKE_SUBCLASS, _from_real_data
    for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
        yield kind, "__call__", _scripted
    for owner, name in _torch.DTYPE_SETTERS:
        yield owner, name, _after_pending
    for owner, name in _WAKERS:
        yield owner, name, _after_writes
    for owner, name in _torch.UNSCRIPTED_ATTRIBUTES:
        yield owner, name, lambda names: [*names, _torch.MODULE_CALL]
    for owner, name in _torch.TRACERS:
        yield owner, name, _tracing
    if entry := _torch.compile_entry():
        yield *entry, _compiling


def _wrapper_at(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Any:
    wrapped = getattr(owner, name)
    if (made := _made.get((owner, name))) is None or made[0] != wrapped:
        made = _made[owner, name] = wrapped, wrap(wrapped)
        if callable(function := getattr(made[1], "__func__", made[1])):
            unseen_by_dynamo(function)
    return made[1]


class _Wrappers:
    """For the originals of the moment. Each followed call swaps them in and out, so C loops do that."""

    def __init__(self) -> None:
        places, self._compile_entry = list(_places()), _torch.compile_entry()
        self._owners, self._names, _ = zip(*places, strict=True)
        self._originals = list(map(getattr, self._owners, self._names))
        self._wrappers = [(owner, name, _wrapper_at(owner, name, wrap)) for owner, name, wrap in places]
        self._own = [(owner, name, vars(owner)[name]) for owner, name, _ in places if name in vars(owner)]
        self._inherited = [(owner, name) for owner, name, _ in places if name not in vars(owner)]

    def are_current(self) -> bool:
        originals = list(map(getattr, self._owners, self._names))
        return originals == self._originals and _torch.compile_entry() == self._compile_entry

    def put_in(self) -> None:
        deque(starmap(setattr, self._wrappers), 0)

    def take_out(self) -> None:
        deque(starmap(setattr, self._own), 0)
        deque(starmap(delattr, self._inherited), 0)


def install() -> None:
    global _users, _wrappers
    with _lock:
        _users += 1
        if _users == 1:
            if _wrappers is None or not _wrappers.are_current():
                _wrappers = _Wrappers()
            _wrappers.put_in()


def uninstall() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users and _wrappers is not None:
            _wrappers.take_out()
