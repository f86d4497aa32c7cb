"""The Sink of a live run: its folder, journal, socket and system readings, served by one thread."""

import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from ...config.schema import Journal as JournalLimits
from ...protocol import events as ev
from ...protocol.blocks import BLOCK_SECONDS, coalesce
from ...protocol.commands import Command
from ...protocol.frames import as_received
from ...protocol.history import MAX_METRICS
from ...protocol.shortening import MAX_TEXT
from ...protocol.state import Totals
from ...system.sampler import Sampler
from ..errors import RunError
from ..folder import LAST_WORDS, SOCKET, Claim
from ..journal import JournalWriter
from ..journal_reader import fold, missing_end, read_state
from ..summary import Summary, read_summary, write_summary
from .prints import Prints
from .server import Server

_TICK = 0.1
_QUICK_TICK = 0.02  # for half a second after a command, so that its effect shows at once
_BEAT = 1.0

_hosts: "weakref.WeakSet[RunHost]" = weakref.WeakSet()


class RunHost:
    """Safe inside a user's own process: it sets no signal handler, and takes stdout only if asked."""

    def __init__(
        self,
        claim: Claim,
        source: str = "",
        *,
        max_mb: float = JournalLimits.max_mb,
        capture_prints: bool = False,
        listener: Callable[[list[ev.Event], Totals], None] | None = None,
        pid: int | None = None,
    ) -> None:
        """`listener` gets what viewers get, history first, with the totals after it. It must not block.

        `pid` is the process that trains, if that is not this one.
        """
        self.folder: Path = claim.folder
        self.name = claim.folder.name
        self.sampler = Sampler(pid=pid)
        self._claim, self._listener = claim, listener
        self._queue: deque[ev.Event] = deque()
        self._flushes: deque[threading.Event] = deque()
        self._commands: deque[Command] = deque(maxlen=1000)
        self._commands_lock = threading.RLock()
        self._on_command: Callable[[Command], None] | None = None
        self._quick_until = self._beat_due = 0.0
        self._closing = self._disowned = False

        self._summary = read_summary(self.folder)
        self.state, reader = read_state(self.folder)
        self._metrics = {*ev.STEP_COLUMNS, *self.state.history.series().names}
        self._journal = JournalWriter(self.folder, reader.position, max_mb, self._warn)
        if self.state.started and not self.state.ended:
            self._keep(missing_end(self.folder, self.state, Summary()))
        if listener:
            listener(self.state.replay(), self.state.totals)
        (self.folder / LAST_WORDS).unlink(missing_ok=True)
        self.publish(ev.Started(self.name, socket.gethostname(), pid or os.getpid(), source))
        self._prints = Prints(self.folder) if capture_prints else None
        self._server = Server(self.state, self.command)
        self._tick()  # before any viewer can mistake the last process's status for this one's
        try:
            self._server.listen(self.folder / SOCKET)
        except OSError as error:
            self._warn(f"cannot open a socket in {self.folder}: {error}. Viewers can only watch.")
        self._thread = threading.Thread(target=self._serve, name="cgtop-publisher", daemon=True)
        self._thread.start()
        _hosts.add(self)
        _watch_for_forks()

    @classmethod
    def create(cls, name: str | None, source: str = "", *, max_mb: float = JournalLimits.max_mb) -> Self:
        """A new run, named after `source` if `name` is None. Raises RunError if the name is bad or taken."""
        claim = Claim.new(name, source)
        try:
            return cls(claim, source, max_mb=max_mb)
        except OSError as error:
            claim.release()
            raise RunError(f"cannot open {claim.folder}: {error.strerror}") from None

    @property
    def on_command(self) -> Callable[[Command], None] | None:
        """Gets each command, from the host's thread. Those that came before it was set are kept for it."""
        return self._on_command

    @on_command.setter
    def on_command(self, handler: Callable[[Command], None]) -> None:
        with self._commands_lock:
            self._on_command = handler
            while self._commands:
                handler(self._commands.popleft())

    def command(self, command: Command) -> None:
        self._quick_until = time.monotonic() + 0.5
        with self._commands_lock:
            (self._on_command or self._commands.append)(command)

    def publish(self, event: ev.Event) -> None:
        self._queue.append(event)

    def flush(self) -> None:
        done = threading.Event()
        self._flushes.append(done)
        self._server.wake()
        while self._thread.is_alive() and not done.wait(0.1):
            pass

    def close(self) -> None:
        """Write the rest and let go of the folder. A run with no final status gets `stopped`."""
        if self._closing or self._disowned:
            return
        if self._prints:
            self._prints.stop()
        self._closing = True
        self._server.wake()
        self._thread.join()
        self._server.close()
        self._journal.close()
        self._queue = deque(maxlen=0)
        with suppress(OSError):
            (self.folder / SOCKET).unlink()
        self._claim.release()

    def _warn(self, text: str) -> None:
        self.publish(ev.Message(text, "warning"))

    def _serve(self) -> None:
        while not self._closing:
            try:
                self._server.serve(_QUICK_TICK if time.monotonic() < self._quick_until else _TICK)
                self._tick()
            except Exception as error:  # a failing command handler must not end the record of the run
                self._warn(f"cgtop could not report part of this run: {error!r}")
        if self._prints:
            self._queue.extendleft(reversed(self._prints.read_rest()))
        self._tick()
        if not self.state.ended:
            self.publish(ev.StatusChanged("stopped"))
        self._tick(last=True)
        self._server.say_farewell()

    def _tick(self, *, last: bool = False) -> None:
        flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
        try:
            take = self._queue.popleft
            events = [take() for _ in range(len(self._queue))]
            # Read after the queue and put before it, so that no print follows the final status.
            self._record([*(self._prints.read() if self._prints else ()), *events], bool(flushes), last)
        finally:
            for flush in flushes:
                flush.set()

    def _record(self, events: list[ev.Event], sync: bool, last: bool) -> None:
        state, shown = self.state, []
        if beat := time.monotonic() >= self._beat_due:
            self._beat_due = time.monotonic() + _BEAT
            self.sampler.gpu_uuid = state.setup.gpu_uuid if state.setup else ""
            events.append(self.sampler.sample())
        for event in coalesce(events, BLOCK_SECONDS):
            try:
                shown += self._keep(event)
            except Exception as error:
                self._warn(f"cgtop could not record a {type(event).__name__}: {error!r}")
        self._journal.write(state, sync=sync, last=last)
        changed = (state.status.status, state.ran_as) != (self._summary.status, self._summary.mode)
        if beat or changed or sync or last:
            self._summary = self._summary.showing(state, time.time())
            with suppress(OSError):  # the journal gives the warning
                write_summary(self.folder, self._summary)
        self._server.broadcast(shown)
        if self._listener and shown:
            self._listener(shown, state.totals)

    def _keep(self, event: ev.Event) -> list[ev.Event]:
        if not _is_plain(event):
            event = as_received(event)  # a field of the wrong type would make the whole state unreadable
        if isinstance(event, ev.Steps):
            self._count_metrics(event.names)
        if isinstance(event, ev.Findings):
            event = event.after(self.state.findings)
        before = self.state.totals
        shown = fold(self.state, event)
        self._journal.add(event, before)
        return shown

    def _count_metrics(self, names: tuple[str, ...]) -> None:
        limit = len(ev.STEP_COLUMNS) + MAX_METRICS
        if len(self._metrics) <= limit:
            self._metrics.update(names)
            if len(self._metrics) > limit:
                self._warn(
                    f"this run has more than {MAX_METRICS} metric names, and only the first {MAX_METRICS} "
                    "are charted. The journal keeps every one, for `cgtop export`."
                )

    def _disown(self) -> None:
        """In a forked worker: holding the lock or a socket would make a dead run look alive."""
        self._disowned = True
        self._queue = deque(maxlen=0)
        self._claim.release()
        self._server.close()
        if self._prints:
            self._prints.disown()


def _is_plain(event: ev.Event) -> bool:
    """Whether it is one of the frequent events, with no text to shorten."""
    if isinstance(event, ev.Steps):
        return max(map(len, event.names), default=0) <= MAX_TEXT
    return isinstance(event, ev.Output) and len(event.text) <= MAX_TEXT


def _after_fork() -> None:
    for host in _hosts:
        host._disown()


@cache
def _watch_for_forks() -> None:
    """A hook cannot be taken back, so a process gets one, and only once it hosts a run."""
    os.register_at_fork(after_in_child=_after_fork)
