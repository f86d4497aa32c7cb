"""A real dashboard in a pseudo-terminal, drawing while its run is timed."""

import fcntl
import os
import struct
import subprocess
import termios
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from .results import CannotRun

_LINES, _COLUMNS = 40, 120
_PATIENCE = 60.0


class Viewer:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._terminal, inner = os.openpty()
        fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", _LINES, _COLUMNS, 0, 0))
        screen = {"TERM": "xterm-256color", "LINES": str(_LINES), "COLUMNS": str(_COLUMNS)}
        self._process = subprocess.Popen(
            command,
            stdin=inner,
            stdout=inner,
            stderr=inner,
            env={**environment, **screen},
            start_new_session=True,
        )
        os.close(inner)
        self._recent = b""
        self._drawn_or_gone = threading.Event()
        self._reader = threading.Thread(target=self._drain, name="cgtop-bench-viewer", daemon=True)
        self._reader.start()

    def check(self) -> None:
        """Wait until it shows the run; raise if it does not, or no longer does."""
        if not self._drawn_or_gone.wait(_PATIENCE):
            raise CannotRun(f"the dashboard did not show the run within {_PATIENCE:.0f} s")
        if not self._reader.is_alive() or self._process.poll() is not None:
            last_words = self._recent.decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotRun(f"the dashboard ended: {last_words[-200:]}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.join()
        os.close(self._terminal)

    def _drain(self) -> None:
        with suppress(OSError):  # how Linux says that the other side has closed
            while chunk := os.read(self._terminal, 65536):
                seen = self._recent + chunk
                self._recent = seen[-1000:]
                if b"paused" in seen.lower():  # the run's status, which only its socket can tell
                    self._drawn_or_gone.set()
        self._process.wait()
        self._drawn_or_gone.set()
