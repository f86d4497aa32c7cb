"""SIGTERM and SIGHUP in a user's own process: the run is written out, and the signal then does as before."""

import ctypes
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, ClassVar

from ._python import start_unlisted

_GRACE = 3.0  # seconds for the main thread to get out of a call, before the signal takes its course
OWN_CODE = __name__.rsplit(".", 2)[0] + "."
_LAUNCHER = f"{OWN_CODE}launch.script."  # under every frame of a script


def is_at_work(module: str) -> bool:
    """Whether a frame of this module is cgtop's own work."""
    return module.startswith(OWN_CODE) and not module.startswith(_LAUNCHER)


def is_midway(frame: FrameType | None) -> bool:
    """Whether cgtop's own code has been interrupted."""
    while frame is not None:
        if is_at_work(str(frame.f_globals.get("__name__"))):
            return True
        frame = frame.f_back
    return False


class FatalSignals(ABC):
    """Does nothing unless `wanted`, or off the main thread, where Python allows no handler."""

    _listening: ClassVar[list["FatalSignals"]] = []

    def __init__(self, close: Callable[[], None], *, wanted: bool = True) -> None:
        """`close` ends the run."""
        self.received: signal.Signals | None = None
        self._close = close
        self._fatal = False
        self._previous: dict[int, Any] = {}
        self._alarm: int | None = None
        self._over = threading.Event()
        if not wanted or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGHUP):
            previous = signal.getsignal(number)
            kills = previous is signal.SIG_DFL and os.getpid() != 1  # a container's first process is spared
            if kills or (callable(previous) and number == signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._on_signal)
        self._start_backstop()
        self._listening.append(self)
        _restore_in_forks()

    @abstractmethod
    def tell(self, text: str, midway: bool) -> None:
        """Write it out now. `midway`: the main thread is inside cgtop, whose records may not be whole."""

    @abstractmethod
    def give_up(self, cause: str) -> None:
        """Write out that the run has stopped, from another thread than the main one."""

    def verdict(self, status: str, cause: str, error: BaseException | None) -> tuple[Any, str]:
        """The status and cause of a run that ends in `error`, with the signal's part in them."""
        if self.received is None or (status == "finished" and not self._fatal):
            return status, cause
        if status == "failed" and not isinstance(error, SystemExit):
            return status, f"after {self.received.name}: {cause}"
        return "stopped", f"by {self.received.name}"

    @property
    def fatal(self) -> bool:
        return self._fatal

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
        self.received = signal.Signals(number)
        midway = is_midway(frame)
        if self._is_fatal(number):
            self._fatal = True
            if not midway:
                self.obey()
            return
        # The script's handler may never return.
        if self in self._listening:  # a later handler keeps this one after the run, and in a fork
            self.tell(f"Received {self.received.name}, which the script handles.", midway)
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
        start_unlisted(self._backstop, heard)

    def _backstop(self, heard: int) -> None:
        while byte := os.read(heard, 1):
            if self._is_fatal(byte[0]) and not self._over.wait(_GRACE):
                number = signal.Signals(byte[0])
                self.received = number
                self.give_up(f"by {number.name}, inside a long call; the last steps may be missing")
                _die_of(number)
        os.close(heard)


def _die_of(number: signal.Signals) -> None:
    ctypes.CDLL(None).signal(number, None)  # SIG_DFL; `signal.signal` works on the main thread only
    os.kill(os.getpid(), number)


@cache
def _restore_in_forks() -> None:
    def restore() -> None:
        for each in FatalSignals._listening[::-1]:
            each._fatal = False
            each._restore()

    os.register_at_fork(after_in_child=restore)
