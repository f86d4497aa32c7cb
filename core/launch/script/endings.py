"""How a script ended, and its traceback as `python` would have shown it."""

import signal
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

_OWN_CODE = __name__.rsplit(".", 3)[0] + "."
_DEMOS = f"{_OWN_CODE}workloads."


class Ending(NamedTuple):
    status: str
    cause: str = ""
    traceback: str = ""
    exit_status: int | None = 0


def ending_of(error: BaseException | None) -> Ending:
    if error is None:
        return Ending("finished")
    if isinstance(error, KeyboardInterrupt):
        return Ending("stopped", exit_status=128 + signal.SIGINT)
    if isinstance(error, SystemExit):
        return ending_of_exit(error.code)
    drop_own_frames(error)
    return Ending("failed", _cause(error), "".join(traceback.format_exception(error)), 1)


def ending_of_exit(code: object) -> Ending:
    if not (status := code & 0xFF if isinstance(code, int) else int(code is not None)):
        return Ending("finished")
    said = f": {code}" if isinstance(code, str) else ""
    return Ending("failed", f"the script exited with status {status}{said}", exit_status=status)


def _cause(error: BaseException) -> str:
    if failure := sys.modules.get(f"{_OWN_CODE}stepping.failure"):  # it needs torch
        return failure.describe_failure(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename[:1] != "<"]
    frames = [each for each in frames if "-packages/" not in each.filename] or frames
    said = traceback.format_exception_only(error)[0].splitlines()[0]
    return f"{frames[-1].filename}:{frames[-1].lineno}: {said}" if frames else said


def show_as_python(error: BaseException) -> None:
    """Call as `error` leaves the script. Python then gives it to the script's `excepthook`, and exits."""
    hook = sys.excepthook

    def show(kind: type[BaseException], value: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        drop_own_frames(value)
        first = value.__traceback__
        if first is not None and first.tb_frame.f_code.co_filename == "<string>" and value is error:
            value.__traceback__ = first = first.tb_next  # the interpreter's `-c`
        sys.last_traceback = first
        hook(kind, value, first)

    sys.excepthook = show


def drop_own_frames(error: BaseException) -> None:
    seen, waiting = set(), [error]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            each.__traceback__ = _without_own(each.__traceback__)
            waiting += [other for other in (each.__cause__, each.__context__) if other is not None]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _without_own(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        module = str(entry.tb_frame.f_globals.get("__name__"))
        if not module.startswith(_OWN_CODE) or module.startswith(_DEMOS):
            kept.append(entry)
        elif len(kept) > 1 and kept[-1].tb_frame.f_code.co_name == "handle_torch_function":
            del kept[-2:]  # torch's detour to the follower, which calls the same function again
        entry = entry.tb_next
    first = None
    for each in reversed(kept):
        first = TracebackType(first, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return first
