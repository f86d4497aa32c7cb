"""SIGTERM and SIGHUP in a user's own process: the run is written out, and the signal then does as before."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any, ClassVar

from ..protocol import events as ev
from ..protocol.driver import Sink
from ..runs.serving.host import RunHost

_GRACE = 3.0  # seconds for the main thread to get out of a call, before the signal takes its course
_OWN_CODE = __name__.rsplit(".", 2)[0] + "."


class Termination:
    """Does nothing without a host, or off the main thread, where Python allows no handler."""

    _listening: ClassVar[list["Termination"]] = []

    def __init__(self, host: RunHost | None, report: Callable[[], None], close: Callable[[], None]) -> None:
        """`report` publishes the finished steps, and `close` ends the run."""
        self.received: signal.Signals | None = None
        self._host, self._report, self._close = host, report, close
        self._fatal = False
        self._previous: dict[int, Any] = {}
        self._alarm: int | None = None
        self._over = threading.Event()
        if host is None or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGHUP):
            previous = signal.getsignal(number)
            kills = previous is signal.SIG_DFL and os.getpid() != 1  # a container's first process is spared
            if kills or (callable(previous) and number == signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._on_signal)
        self._start_backstop()
        self._listening.append(self)
        _restore_in_forks()

    def status(self, status: ev.StatusChanged, error: BaseException | None) -> ev.StatusChanged:
        """The status of a run that ends in `error`, with the signal's part in it."""
        if self.received is None or (status.status == "finished" and not self._fatal):
            return status
        if status.status == "failed" and not isinstance(error, SystemExit):
            return ev.StatusChanged("failed", f"after {self.received.name}: {status.cause}", status.traceback)
        return ev.StatusChanged("stopped", f"by {self.received.name}")

    def obey(self) -> None:
        """Call where the run's records are whole. After a fatal signal, it does not return."""
        if self._fatal:
            try:
                self._close()
            finally:
                self.end()

    def end(self) -> None:
        """Call once the run is closed."""
        self._restore()
        if self._fatal and self.received:
            self._over.set()
            _die_of(self.received)

    def _restore(self) -> None:
        if self not in self._listening or threading.current_thread() is not threading.main_thread():
            return
        self._listening.remove(self)
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, previous)
        if self._alarm is not None:
            if (other := signal.set_wakeup_fd(-1)) != self._alarm:
                signal.set_wakeup_fd(other)
            os.close(self._alarm)

    def _is_fatal(self, number: int) -> bool:
        """A later handler may call this one, as Lightning's does, and would not have called the default."""
        return self._previous.get(number) is signal.SIG_DFL and signal.getsignal(number) == self._on_signal

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        assert self._host is not None
        self.received = signal.Signals(number)
        stack = traceback.walk_stack(frame) if frame else ()
        midway = any(each.f_globals.get("__name__", "").startswith(_OWN_CODE) for each, _ in stack)
        if self._is_fatal(number):
            self._fatal = True
            if not midway:
                self.obey()
            return
        # The script's handler may never return.
        if self in self._listening:  # a later handler keeps this one after the run, and in a fork
            self._host.publish(ev.Message(f"Received {self.received.name}, which the script handles."))
            if not midway:
                self._report()
            self._host.flush()
        if callable(previous := self._previous[number]):
            previous(number, frame)

    def _start_backstop(self) -> None:
        """A handler waits for the main thread, which a hung collective never gives back."""
        heard, alarm = os.pipe()
        os.set_blocking(alarm, False)
        if (other := signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)) != -1:  # an event loop's
            signal.set_wakeup_fd(other)
            os.close(alarm)
        else:
            self._alarm = alarm
        threading.Thread(target=self._backstop, args=[heard], name="cgtop-signals", daemon=True).start()

    def _backstop(self, heard: int) -> None:
        assert self._host is not None
        while byte := os.read(heard, 1):
            if self._is_fatal(byte[0]) and not self._over.wait(_GRACE):
                number = signal.Signals(byte[0])
                cause = f"by {number.name}, inside a long call; the last steps may be missing"
                self._host.publish(ev.StatusChanged("stopped", cause))
                self._host.flush()
                _die_of(number)
        os.close(heard)


def end_stuck_process(sink: Sink | None, cause: str) -> None:
    """From another thread than the script's, which will never return."""
    if sink is not None:
        sink.publish(ev.StatusChanged("failed", cause))
        sink.flush()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"cgtop: {cause}", file=sys.stderr, flush=True)
    os._exit(1)


def _die_of(number: signal.Signals) -> None:
    ctypes.CDLL(None).signal(number, None)  # SIG_DFL; `signal.signal` works on the main thread only
    os.kill(os.getpid(), number)


@cache
def _restore_in_forks() -> None:
    def restore() -> None:
        for each in Termination._listening[::-1]:
            each._fatal = False
            each._restore()

    os.register_at_fork(after_in_child=restore)
