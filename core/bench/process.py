"""A worker's process, as the schedule sees it.

Each worker has a process of its own because rows disturb each other in one: reduce-overhead frees the
cuBLAS workspaces that other graphs point into, a failed capture spoils the CUDA generator, and
Dynamo's cache and the allocator's peak are global.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from .results import CannotRun


class WorkerProcess:
    def __init__(self, log: Path, environment: Mapping[str, str]) -> None:
        self._log = log
        self._connection, theirs = Pipe()
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, method: str, *args: Any) -> None:
        with suppress(OSError):  # `answer` says how it died
            self._connection.send((method, args))

    def answer(self, deadline: float = math.inf) -> Any:
        """The result of the last request. Raises CannotRun, or a ConfigError."""
        try:
            # A forked loader worker can hold the pipe open after a crash, so watch the process too.
            while not self._connection.poll(0.5):
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() > deadline:
                    raise CannotRun("it took too long")
            result = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_words = self._log.read_bytes()[-500:].decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotRun(f"its process ended ({how}). {last_words}".strip()) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """End it with its loader and compiler processes. It holds nothing worth saving."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
