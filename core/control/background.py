"""A driver's thread: its commands, and the one status that it ends with."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Self

from ..config.errors import ConfigError
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.events import Status, StatusChanged
from ..stepping.failure import TrainingError, describe_failure


class Inbox:
    """Takes no lock, so a signal handler may `put`."""

    def __init__(self) -> None:
        self._commands: deque[Command] = deque()

    def put(self, command: Command) -> None:
        self._commands.append(command)

    def take(self) -> list[Command]:
        return [self._commands.popleft() for _ in range(len(self._commands))]

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._commands and time.monotonic() < deadline:
            time.sleep(0.005)


class Background:
    """A Driver that runs `job` in a thread. What the job raises becomes a `failed` status."""

    def __init__(self, job: Callable[[], Status], sink: Sink) -> None:
        self.inbox, self.sink = Inbox(), sink
        self.outcome: StatusChanged | None = None
        self._thread = threading.Thread(target=self._run, args=[job], name="cgtop-engine", daemon=True)
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self.abandoned = False

    def start(self) -> Self:
        self._thread.start()
        return self

    def send(self, command: Command) -> None:
        self.inbox.put(command)

    def join(self, timeout: float | None = None) -> bool:
        if self._ended.wait(timeout) and not self.abandoned:
            self._thread.join()
        return self._ended.is_set()

    def abandon(self, cause: str) -> None:
        """Fail now, though the thread may be stuck in a collective for good."""
        self.abandoned = True
        self._end(StatusChanged("failed", cause))

    def _run(self, job: Callable[[], Status]) -> None:
        try:
            self._end(StatusChanged(job()))
        except ConfigError as error:
            self._end(StatusChanged("failed", str(error), bad_config=True))
        except BaseException as error:
            self._error = error  # its frames hold pinned tensors, which must not be freed on a lost device
            trace = "" if isinstance(error, TrainingError) else traceback.format_exc()
            self._end(StatusChanged("failed", describe_failure(error), trace))

    def _end(self, outcome: StatusChanged) -> None:
        with self._ending:
            if self.outcome is None:
                self.sink.publish(outcome)
                self.outcome = outcome
                self._ended.set()
