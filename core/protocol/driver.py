"""The two sides of a run, as they see each other."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from .commands import Command
from .events import Event

Publish = Callable[[Event], None]


class Sink(Protocol):
    """Where a driver reports."""

    @property
    def folder(self) -> Path | None:
        """The run folder, for checkpoints and traces."""

    def publish(self, event: Event) -> None:
        """Take an event, from any thread, without blocking."""

    def flush(self) -> None:
        """Return once everything published so far is on disk."""


class Driver(Protocol):
    """Something that trains in a background thread. Its last event is a StatusChanged in ENDED."""

    abandoned: bool  # it has ended with its thread stuck, so Python's own exit could hang

    def start(self) -> object: ...

    def send(self, command: Command) -> None:
        """Queue a command, from any thread or a signal handler, without blocking."""

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the end; False if `timeout` passed first."""
