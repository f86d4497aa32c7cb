"""How a script ended, and its traceback as `python` would have shown it."""

import signal
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

from .own_frames import drop_own_frames

_OWN_CODE = __name__.rsplit(".", 3)[0] + "."


class Ending(NamedTuple):
    status: str
    cause: str = ""
    traceback: str = ""
    exit_status: int | None = 0


def ending_of(error: BaseException | None, interrupted: bool) -> Ending:
    """`interrupted` says that the script has had Ctrl-C or `stop`."""
    if error is None:
        return Ending("finished")
    if isinstance(error, KeyboardInterrupt):
        return Ending("stopped", exit_status=128 + signal.SIGINT)
    if isinstance(error, SystemExit):
        ending = ending_of_exit(error.code)
        is_answer = ending.status == "failed" and _answers_interrupt(error, interrupted)
        return ending._replace(status="stopped") if is_answer else ending
    drop_own_frames(error)
    return Ending("failed", _cause(error), "".join(traceback.format_exception(error)), 1)


def ending_of_exit(code: object) -> Ending:
    if not (status := code & 0xFF if isinstance(code, int) else int(code is not None)):
        return Ending("finished")
    said = f": {code}" if isinstance(code, str) else ""
    return Ending("failed", f"the script exited with status {status}{said}", exit_status=status)


def _answers_interrupt(error: SystemExit, interrupted: bool) -> bool:
    """Lightning and click exit with status 1 on a KeyboardInterrupt. A clean-up that fails is no answer."""
    if (handled := error.__context__) is None:
        return interrupted
    return isinstance(handled.__cause__ or handled, KeyboardInterrupt)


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
