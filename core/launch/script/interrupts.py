"""Ctrl-C and `stop` in a script: a KeyboardInterrupt, and never from the middle of cgtop's own work."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from ...system._python import start_unlisted
from ...system.fatal_signals import is_midway

_RAISE = signal.SIGRTMIN + 2  # the script may ignore SIGINT, or have a handler for it
_CTRL_C_PATIENCE = 2.0  # seconds for the step to end
_START_UP_PATIENCE = 1.0  # seconds for a first step, which would show that there is something to lose


class Interrupts:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self.commands: deque[Any] = deque()  # a Command is only made once there is training to take it
        self.stop_asked = False
        self.interrupted = False  # by that, or by Ctrl-C
        self.has_stepped = False
        self._tell, self._pid, self._over = tell, os.getpid(), False
        self._make: Callable[[str, float | None], object] | None = None
        self._early: list[tuple[str, float | None]] = []
        self._stop: object = None  # the latest such command
        self._lock = threading.RLock()
        signal.signal(_RAISE, self._raise)

    def begin(self, make: Callable[[str, float | None], object]) -> None:
        """On the main thread, when there is training to take commands."""
        with self._lock:
            self._make = make
            for action, value in self._early:
                self.command(action, value)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_ctrl_c)

    def training_ended(self) -> None:
        self._make = None
        self.commands.clear()

    def end(self) -> None:
        self._over = True

    def command(self, action: str, value: float | None) -> None:
        """From any thread."""
        with self._lock:
            if action == "stop":
                self._on_stop()
            elif self._make is None:
                self._early.append((action, value))
            else:
                self.commands.append(self._make(action, value))

    @property
    def _stop_waits(self) -> bool:
        return any(each is self._stop for each in list(self.commands))

    def _on_stop(self) -> None:
        self.stop_asked = self.interrupted = True
        if self._make is None or self._stop_waits:
            self._withdraw()
            self._interrupt()
        else:
            self._ask_to_stop(_START_UP_PATIENCE, insist=False)

    def _on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        self.interrupted = True
        if os.getpid() != self._pid or self._make is None or self._withdraw() or not is_midway(frame):
            raise KeyboardInterrupt
        self._ask_to_stop(_CTRL_C_PATIENCE, insist=True)

    def _ask_to_stop(self, patience: float, insist: bool) -> None:
        assert self._make is not None
        self._stop = self._make("stop", None)
        self.commands.append(self._stop)
        start_unlisted(self._see_to_it, self._stop, patience, insist)

    def _see_to_it(self, stop: object, patience: float, insist: bool) -> None:
        time.sleep(patience)
        if stop is not self._stop or not self._stop_waits:
            return
        if self.has_stepped and not insist:
            self._tell("The script stops when its next step ends. Stop it again to interrupt it now.")
        elif self._withdraw():
            self._interrupt()

    def _withdraw(self) -> bool:
        """False if no `stop` was waiting."""
        with suppress(ValueError):
            self.commands.remove(self._stop)
            return True
        return False

    def _interrupt(self) -> None:
        if not self._over:
            signal.pthread_kill(threading.main_thread().ident or 0, _RAISE)

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if not self._over:
            raise KeyboardInterrupt
