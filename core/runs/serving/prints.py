"""Turns what a process prints into Output events: by taking its stdout and stderr, or by copying."""

import codecs
import ctypes
import faulthandler
import fcntl
import os
import re
import select
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ...protocol.driver import Publish
from ...protocol.events import Message, Output
from ..folder import LAST_WORDS

MAX_LINE = 4000  # characters; a longer line is wrapped
_PIPE_BYTES = 1 << 20
_LINE_BUFFERED = 1
# torch's profiler says this when it starts, stops, or is first used off the thread that imported it.
_PROFILER_CHATTER = re.compile(
    r"(USDT|STAGE):\d{4}-\d\d-\d\d |ERROR: External init callback must run in same thread"
)

# Waits on a pipe that only the run process holds. If that closes with no goodbye, the process has died,
# and what it wrote last (an abort's message, a fault's stack) is still unread in the stderr pipe, fd 1 here.
_WITNESS = 'trap "" HUP INT TERM USR1; umask 077; read -r _ || exec tee -a "$0" <&1 >&2'


StreamName = Literal["stdout", "stderr"]


class LineSplitter:
    def __init__(self, name: StreamName, longest: int = MAX_LINE) -> None:
        self._name, self._longest = name, longest
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unfinished = ""

    def lines(self, data: bytes, *, last: bool = False) -> list[Output]:
        *lines, rest = (self.unfinished + self._decoder.decode(data, last)).split("\n")
        # A progress bar redraws itself after each carriage return: only its last form is a line.
        rest = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        if len(rest) > self._longest or (last and rest):
            lines, rest = [*lines, rest], ""
        self.unfinished = rest
        shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
        return [
            Output(line[start : start + self._longest], self._name)
            for line in shown
            if not _PROFILER_CHATTER.match(line)
            for start in range(0, len(line) or 1, self._longest)
        ]


class _Pipe(LineSplitter):
    def __init__(self, fd: int, name: StreamName) -> None:
        super().__init__(name)
        self.pipe, inlet = os.pipe()
        with suppress(OSError, AttributeError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.dup2(inlet, fd)
        os.close(inlet)


class PrintCopy:
    """Publishes what Python code writes to `sys.stdout` or `sys.stderr`, in a process that is the user's.

    Only the stream's `write` is wrapped. So it stays the same object on the same terminal, and a logging
    handler that holds it already is heard too.
    """

    def __init__(self, name: StreamName, publish: Publish) -> None:
        self._name, self._publish, self._stream = name, publish, getattr(sys, name)
        self._unfinished: dict[int, LineSplitter] = {}  # by thread: a fork or a signal could meet a lock
        self._copying = False
        if self._stream is None or (name == "stderr" and self._stream is sys.stdout):
            return
        try:
            self._inner, self._was_wrapped = self._stream.write, "write" in vars(self._stream)
            self._stream.write = self._write
        except (AttributeError, TypeError):
            kind = type(self._stream).__name__
            publish(Message(f"Prints to sys.{name} are not kept: a {kind} cannot be listened to.", "warning"))
        else:
            self._copying = True

    def stop(self) -> None:
        if not self._copying:
            return
        self._copying = False
        if self._stream.write == self._write:  # otherwise a later wrapper calls this one, which now passes on
            if self._was_wrapped:
                self._stream.write = self._inner
            else:
                del self._stream.write
        for lines in list(self._unfinished.values()):
            for line in lines.lines(b"", last=True):
                self._publish(line)

    def _write(self, text: Any) -> Any:
        written = self._inner(text)
        if self._copying and isinstance(text, str) and text:
            thread = threading.get_ident()
            lines = self._unfinished.pop(thread, None) or LineSplitter(self._name)
            for line in lines.lines(text.encode(errors="backslashreplace")):
                self._publish(line)
            if not text.endswith("\n"):
                self._unfinished[thread] = lines
        return written


class Prints:
    """Takes over file descriptors 1 and 2, which C code and workers use too, for the process's life."""

    def __init__(self, folder: Path) -> None:
        _flush_python()
        self._stderr = os.dup(2)
        self._streams = [_Pipe(1, "stdout"), _Pipe(2, "stderr")]
        self._ready = select.poll()
        for stream in self._streams:
            self._ready.register(stream.pipe, select.POLLIN)
        self._witness = subprocess.Popen(
            ["/bin/sh", "-c", _WITNESS, folder / LAST_WORDS],
            stdin=subprocess.PIPE,
            stdout=self._streams[1].pipe,
            stderr=self._stderr,
            bufsize=0,
            start_new_session=True,
        )
        faulthandler.enable(2)
        _buffer_by_line()

    def read(self) -> list[Output]:
        ready = {fd for fd, _ in self._ready.poll(0)}
        streams = [stream for stream in self._streams if stream.pipe in ready]
        return [line for stream in streams for line in stream.lines(os.read(stream.pipe, _PIPE_BYTES))]

    def stop(self) -> None:
        """Later prints go to the real stderr: stdout may be a stream of JSON. Something must still `read`."""
        _flush_python()
        os.dup2(self._stderr, 1)
        os.dup2(self._stderr, 2)
        with suppress(OSError):
            self._witness.communicate(b"\n")

    def read_rest(self) -> list[Output]:
        return self.read() + [line for stream in self._streams for line in stream.lines(b"", last=True)]

    def disown(self) -> None:
        """In a forked worker, which must not keep the witness waiting."""
        if self._witness.stdin:
            self._witness.stdin.close()


def _flush_python() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _buffer_by_line() -> None:
    """On a pipe, Python and C would both hold lines back until a buffer fills."""
    os.environ["PYTHONUNBUFFERED"] = "1"
    # New objects: the old ones remember whether their file could seek, and a pipe cannot.
    sys.stdout, sys.stderr = (
        open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    with suppress(OSError, ValueError):
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
