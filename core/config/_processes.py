"""Private names of multiprocessing. Checked against Python 3.11 and 3.14."""

import multiprocessing
import multiprocessing.popen_fork
import multiprocessing.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from multiprocessing.process import BaseProcess
from typing import Any


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return _call_and_pass_on, self._call


def _call_and_pass_on(function: Callable[..., None], args: tuple[Any, ...]) -> _CallWhenUnpickled:
    function(*args)
    return _CallWhenUnpickled(function, args)


def call_in_spawned(function: Callable[..., None], *args: Any) -> None:
    """In each child by spawn or forkserver, before its target and arguments are unpickled."""
    inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    inherited[function.__module__, function.__name__, *args] = _CallWhenUnpickled(function, args)


def call_in_forked(function: Callable[[], None]) -> None:
    """In each child that multiprocessing forks from this process, but not in one of `subprocess`."""
    multiprocessing.util.register_after_fork(function, lambda each: each())


def terminate_children_with(number: int) -> None:
    """The signal that `Process.terminate` sends, by any start method."""
    popen: Any = multiprocessing.popen_fork.Popen
    popen.terminate = lambda child: child._send_signal(number)


def start_children_within(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Workers, and also the fork server and the resource tracker."""

    def within(start: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start)
        def wrapped(*args: Any) -> Any:
            with context():
                return start(*args)

        return wrapped

    for owner, name in ((BaseProcess, "start"), (multiprocessing.util, "spawnv_passfds")):
        setattr(owner, name, within(getattr(owner, name)))
