"""A driver's thread: its commands, and the one status that it ends with."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Self

from ..config.errors import ConfigError
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.events import Status, StatusChanged
from ..stepping.failure import TrainingError, describe_failure
from ..stepping.peers import Peers
from .run_control import RunControl


class Background:
    """A Driver that runs `job` in a thread. What the job raises becomes a `failed` status."""

    def __init__(self, job: Callable[[], Status], sink: Sink) -> None:
        self.sink = sink
        self.commands: deque[Command] = deque()  # takes no lock, so a signal handler may `send`
        self.outcome: StatusChanged | None = None
        self._thread = threading.Thread(target=self._run, args=[job], name="cgtop-engine", daemon=True)
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self._control: RunControl | None = None
        self.abandoned = False

    def start(self) -> Self:
        self._thread.start()
        return self

    def send(self, command: Command) -> None:
        self.commands.append(command)

    def join(self, timeout: float | None = None) -> bool:
        if self._ended.wait(timeout) and not self.abandoned:
            self._thread.join()
        return self._ended.is_set()

    def new_control(self, *, wants_graph: bool) -> RunControl:
        """For the job. It runs alone, unless it then joins other ranks."""
        self._control = RunControl(
            self.sink, wants_graph=wants_graph, commands=self.commands, on_stuck=self.abandon, peers=Peers()
        )
        return self._control

    def abandon(self, cause: str, failed_rank: int | None = None) -> None:
        """Fail now, though the thread may be stuck in a collective for good."""
        self.abandoned = True
        self._end(StatusChanged("failed", cause, failed_rank=failed_rank))

    def _run(self, job: Callable[[], Status]) -> None:
        try:
            self._end(StatusChanged(job()))
        except ConfigError as error:
            self._end(StatusChanged("failed", str(error), bad_config=True))
        except BaseException as error:
            self._error = error  # its frames hold pinned tensors, which must not be freed on a lost device
            if self._control is not None:
                self._control.layers.ran_out(error)
                self._control.layers.turn_off()
            trace = "" if isinstance(error, TrainingError) else traceback.format_exc()
            self._end(StatusChanged("failed", describe_failure(error), trace))
        finally:
            self._control = None

    def _end(self, outcome: StatusChanged) -> None:
        with self._ending:
            if self.outcome is None:
                self.sink.publish(outcome)
                self.outcome = outcome
                self._ended.set()
