"""A program in a pseudo-terminal, and what its screen shows."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import pyte

CGTOP = str(Path(sys.executable).with_name("cgtop"))
_KEYBOARD_PROTOCOL = re.compile(rb"\x1b\[[<>]\d*u")  # pyte would print these


class Terminal:
    def __init__(self, *command, size=(120, 36), controlling=True, cwd=None, **environ):
        self.master, self._slave = os.openpty()
        self.screen = pyte.Screen(*size)
        self.written = b""
        self._stream = pyte.ByteStream(self.screen)
        self._settings = termios.tcgetattr(self._slave)
        self.resize(*size)
        unset = ("COLUMNS", "LINES", "NO_COLOR", "CGTOP_ASCII", "EDITOR", "VISUAL")
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        self.process = subprocess.Popen(
            command,
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            cwd=cwd,
            env=inherited | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | environ,
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if controlling else None,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.hang_up()
        os.close(self._slave)

    @property
    def text(self):
        return "\n".join(self.screen.display)

    @property
    def restored(self):
        """Echo and line editing are back, on the main screen, with a cursor and the title that it had."""
        last = self.written.rfind
        return (
            termios.tcgetattr(self._slave) == self._settings
            and last(b"\x1b[?1049l") > last(b"\x1b[?1049h")
            and last(b"\x1b[?25h") > last(b"\x1b[?25l")
            and self.written.count(b"\x1b[22;2t") == self.written.count(b"\x1b[23;2t")
        )

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            self.master = None

    def read(self, timeout=0.05):
        """What the program has written, waiting `timeout` for the first of it."""
        data = b""
        with suppress(OSError):
            while len(data) < 1 << 20 and select.select([self.master], [], [], 0.002 if data else timeout)[0]:
                data += os.read(self.master, 1 << 16)
        self.written += data
        return data

    def expect(self, pattern, timeout=90):
        deadline = time.monotonic() + timeout
        while not (found := re.search(pattern, self.text)):
            ended = self.process.poll() is not None
            data = self.read()
            assert time.monotonic() < deadline and (data or not ended), f"no {pattern!r} in\n{self.text}"
            self._show(data)
        return found

    def wait(self, timeout=60):
        """The exit status."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"still running:\n{self.text}"
            self._show(self.read()) if self.master is not None else time.sleep(0.02)
        if self.master is not None:
            self._show(self.read())
        return self.process.returncode

    def _show(self, data):
        self._stream.feed(_KEYBOARD_PROTOCOL.sub(b"", data))
