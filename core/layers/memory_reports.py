"""When the memory is split. The driver can take tens of ms over its part, so another thread asks for that."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ..protocol.commands import INTEREST_SECONDS
from ..protocol.driver import Publish
from ..protocol.events import MemorySplit

_SECONDS, _SHARE = (60.0, 1.0), (0.0005, 0.005)  # with no page open, and with one

# Counts what torch holds, between two steps. What it gives does the rest, on any thread.
Count = Callable[[], Callable[[], MemorySplit]]


def _in_background(work: Callable[[], MemorySplit]) -> Future[MemorySplit]:
    future: Future[MemorySplit] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cgtop memory").start()
    return future


class MemoryReports:
    def __init__(self, publish: Publish) -> None:
        self._publish = publish
        self._coming: Future[MemorySplit] | None = None
        self._next = self._watched_until = 0.0

    @property
    def due(self) -> float:
        """When `tend` has work."""
        return self._next if self._coming is None else 0.0

    def changed(self) -> None:
        """As by a capture, which others may follow."""
        self._next = min(self._next, time.monotonic() + 1)

    def show_interest(self) -> None:
        self._watched_until = time.monotonic() + INTEREST_SECONDS

    def tend(self, count: Count, now: float, in_background: bool) -> None:
        if self._coming is not None:
            if self._coming.done():
                coming, self._coming = self._coming, None
                self._publish(coming.result())
        elif now > self._next and in_background:
            self._coming = _in_background(self._timed(count))
        elif now > self._next:
            self.publish_now(count)

    def publish_now(self, count: Count) -> None:
        self._coming = None  # it would be older
        self._publish(self._timed(count)())

    def _timed(self, count: Count) -> Callable[[], MemorySplit]:
        start, rest, now = time.monotonic(), count(), time.monotonic()
        watched = now < self._watched_until
        self._next = now + max(_SECONDS[watched], min(now - start, 0.05) / _SHARE[watched])
        return rest
