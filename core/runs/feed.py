"""What a viewer is handed, wherever the run is."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from ..protocol.commands import Command
from ..protocol.events import Event
from ..protocol.excerpts import Excerpt, Query
from ..protocol.state import LinkState, Reset, Standing

STALE_SECONDS = 4.0  # a live run, and a relay, say something every second
_BACKLOG = 200  # batches


@dataclass(frozen=True)
class Link:
    state: LinkState = "connecting"
    detail: str = ""
    host: str = ""  # empty when the run is on this machine


class Feed(Protocol):
    @property
    def link(self) -> Link: ...

    def poll(self) -> list[Event]:
        """What arrived since the last call, without blocking. A Reset comes with its whole history."""

    def send(self, command: Command) -> bool:
        """False if the command cannot be delivered."""

    def ask(self, query: Query) -> None:
        """An Excerpt will be polled, unless a Reset or another query of the same purpose comes first."""

    def close(self) -> None: ...


class FeedQueue:
    """Carries events from a feed's thread to its viewer."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._batches: deque[list[Event]] = deque()
        self._held: list[Event] = []
        self._in_history = False

    def put(self, events: Iterable[Event]) -> None:
        """Waits while the viewer is far behind, so that the sender drops detail and memory stays flat."""
        ready: list[Event] = []
        for event in events:
            # Half a history may end on the status of a process that has since been resumed.
            if isinstance(event, Reset):
                self._held, self._in_history = [], True
            (self._held if self._in_history else ready).append(event)
            if isinstance(event, Standing):
                ready += self._held
                self._held, self._in_history = [], False
        if ready:
            self._batches.append(ready)
        while len(self._batches) > _BACKLOG and not self.closed.wait(0.1):
            pass

    def answer(self, excerpt: Excerpt) -> None:
        """From any thread, without waiting."""
        self._batches.append([excerpt])

    def take(self) -> list[Event]:
        return [event for _ in range(len(self._batches)) for event in self._batches.popleft()]
