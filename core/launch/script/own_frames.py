"""Keeps cgtop's frames out of a script's tracebacks, and its files out of the script's warnings."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Any, TypeVar

from ...system._python import wrap_showing_of_warnings

T = TypeVar("T")

_OWN_CODE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_DEMOS = os.path.join(_OWN_CODE, "workloads", "")
# How torch reaches a dispatch mode or an autograd function of cgtop's, and how those call an op.
_LEAD_TO_OWN = ("torch/_compile.py", "torch/_dynamo/eval_frame.py", "torch/autograd/function.py")
_OPERATORS = "torch/_ops.py"
_MOST_WARNINGS = 1000  # that are remembered


def hide_own_frames() -> None:
    """From what the script prints itself, as Hydra and `logging.exception` do, until the process ends."""
    format_stack = traceback.StackSummary.format

    @functools.wraps(format_stack)
    def format_theirs(stack: traceback.StackSummary, **options: Any) -> list[str]:
        if not _cgtop_asks():
            stack = traceback.StackSummary(_theirs(stack, lambda each: (each.filename, each.name)))
        return format_stack(stack, **options)

    traceback.StackSummary.format = format_theirs  # type: ignore[assignment,method-assign]
    wrap_showing_of_warnings(functools.partial(_show_at_their_line, set()))


def drop_own_frames(error: BaseException) -> None:
    seen, waiting = set(), [error]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            each.__traceback__ = _without_own(each.__traceback__)
            waiting += [other for other in (each.__cause__, each.__context__) if other is not None]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _is_own(file: str) -> bool:
    return file.startswith(_OWN_CODE) and not file.startswith(_DEMOS)


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_code.co_filename, frame.f_code.co_name


def _theirs(frames: Iterable[T], place: Callable[[T], tuple[str, str]]) -> list[T]:
    """`frames` has the outermost first, and `place` gives one's file and function."""
    kept: list[T] = []
    after_own = False
    for at, each in enumerate(frames):
        file = place(each)[0]
        if not _is_own(file):
            if not (after_own and file.endswith(_OPERATORS)):
                kept.append(each)
        elif at == 1 and kept and place(kept[0]) == ("<string>", "<module>"):
            kept.clear()  # the interpreter's `-c`
        elif len(kept) > 1 and place(kept[-1])[1] == "handle_torch_function":
            del kept[-2:]  # torch's detour to the follower, which calls the same function again
        else:
            while kept and not after_own and place(kept[-1])[0].endswith(_LEAD_TO_OWN):
                kept.pop()
        after_own = _is_own(file)
    return kept


def _without_own(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    first = None
    for each in reversed(_theirs(entries, lambda each: _place(each.tb_frame))):
        first = TracebackType(first, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return first


def _cgtop_asks() -> bool:
    """The report of a fault of its own needs its frames."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return _is_own(next((each for each in files if each != traceback.__file__), ""))


def _show_at_their_line(
    moved: set[str], show: Callable[[warnings.WarningMessage], None], warning: warnings.WarningMessage
) -> None:
    """A warning blames the caller of what gives it, and that is cgtop wherever it stands in between."""
    if not _is_own(warning.filename):
        return show(warning)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    blamed = [at for at, each in enumerate(frames) if each.f_code.co_filename == warning.filename]
    callers = _theirs(frames[: blamed[-1] + 1], _place) if blamed else []
    if not callers:
        return show(warning)
    # A capture makes the call again, from whichever line happens to launch it.
    if (text := str(warning.message)) not in moved:
        if len(moved) < _MOST_WARNINGS:
            moved.add(text)
        caller, names = callers[-1], callers[-1].f_globals
        place = caller.f_code.co_filename, caller.f_lineno, names.get("__name__", "<string>")
        registry = names.setdefault("__warningregistry__", {})
        warnings.warn_explicit(warning.message, warning.category, *place, registry)
    return None
