"""Private names of the standard library. Checked against Python 3.11 to 3.14."""

import _thread
import runpy
import warnings
from collections.abc import Callable
from functools import partial


def start_unlisted(function: Callable[..., object], *args: object) -> None:
    """A thread that `threading.enumerate` does not give: some scripts join all that it does."""
    _thread.start_new_thread(function, args)


def run_module_as_main(name: str) -> None:
    """What `python -m` calls. Unlike `runpy.run_module`, it runs in the real `__main__`."""
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def wrap_showing_of_warnings(wrapper: Callable[..., None]) -> None:
    """`wrapper` is given the original and a `WarningMessage`. Scripts replace only `showwarning`."""
    warnings._showwarnmsg = partial(wrapper, warnings._showwarnmsg)  # type: ignore[attr-defined]
