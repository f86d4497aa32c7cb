"""A script's own signal handlers, which may use tensors or raise, wait until cgtop is out of the way."""

import functools
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...system._python import start_unlisted
from ...system.fatal_signals import OWN_CODE, is_at_work

_RETRY = signal.SIGRTMIN + 3
_PATIENCE, _EVERY = 2.0, 0.002  # seconds

Handler = Callable[[int, FrameType | None], object]


def _in_cgtop(frame: FrameType | None) -> bool:
    """Or in torch or the standard library, on its behalf."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if is_at_work(module):
            return True
        package = module.partition(".")[0]
        if not (module.startswith(OWN_CODE) or package == "torch" or package in sys.stdlib_module_names):
            return False
        frame = frame.f_back
    return False


class DeferredHandlers:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._waiting: deque[tuple[Handler, int, float]] = deque()  # with the time to give up
        self._theirs: dict[int, Handler] = {}
        self._set, self._get = signal.signal, signal.getsignal
        signal.signal = functools.wraps(self._set)(lambda signalnum, handler: self._put(signalnum, handler))
        signal.getsignal = functools.wraps(self._get)(lambda signalnum: self._handler_of(signalnum))

    def run_waiting(self, frame: FrameType | None = None) -> None:
        """On the main thread, where they can do no harm."""
        while self._waiting:
            try:
                handler, number, _ = self._waiting.popleft()
            except IndexError:  # a retry came between the two lines
                return
            handler(number, frame)

    def _handler_of(self, number: int) -> Any:
        handler = self._get(number)
        return self._theirs[number] if handler == self._on_signal else handler

    def _put(self, number: int, handler: Any) -> Any:
        previous = self._handler_of(number)
        is_theirs = callable(handler) and handler is not signal.default_int_handler
        if is_theirs and not str(getattr(handler, "__module__", "")).startswith(OWN_CODE):
            self._set(_RETRY, self._retry)  # off the main thread it raises, as theirs would
            self._theirs[number], handler = handler, self._on_signal
        try:
            self._set(number, handler)
        except BaseException:
            self._theirs[number] = previous
            raise
        return previous

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid or not _in_cgtop(frame):
            self._theirs[number](number, frame)
        elif all(number != each[1] for each in self._waiting):
            self._waiting.append(entry := (self._theirs[number], number, time.monotonic() + _PATIENCE))
            start_unlisted(self._remind, entry)

    def _remind(self, entry: object) -> None:
        while any(each is entry for each in tuple(self._waiting)):
            signal.pthread_kill(threading.main_thread().ident or 0, _RETRY)
            time.sleep(_EVERY)

    def _retry(self, number: int, frame: FrameType | None) -> None:
        if not _in_cgtop(frame) or any(time.monotonic() > each[2] for each in tuple(self._waiting)):
            self.run_waiting(frame)
