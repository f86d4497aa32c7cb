"""The end of a run in a user's own process, by a signal or because it is stuck."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from ..protocol import events as ev
from ..protocol.driver import Sink
from ..system.fatal_signals import FatalSignals


class Termination(FatalSignals):
    """Does nothing without a sink."""

    def __init__(self, sink: Sink | None, report: Callable[[], None], close: Callable[[], None]) -> None:
        """`report` publishes the finished steps, and `close` ends the run."""
        self._sink, self._report = sink, report
        super().__init__(close, wanted=sink is not None)

    def status(self, status: ev.StatusChanged, error: BaseException | None) -> ev.StatusChanged:
        word, cause = self.verdict(status.status, status.cause, error)
        return ev.StatusChanged(word, cause, status.traceback if word == "failed" else "")

    def tell(self, text: str, midway: bool) -> None:
        assert self._sink is not None
        self._sink.publish(ev.Message(text))
        if not midway:
            self._report()
        self._sink.flush()

    def give_up(self, cause: str) -> None:
        assert self._sink is not None
        self._sink.publish(ev.StatusChanged("stopped", cause))
        self._sink.flush()


def end_stuck_process(sink: Sink | None, cause: str) -> None:
    """From another thread than the script's, which will never return."""
    if sink is not None:
        sink.publish(ev.StatusChanged("failed", cause))
        sink.flush()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"cgtop: {cause}", file=sys.stderr, flush=True)
    os._exit(1)
