"""All that a graphed step asks of the run that it is part of."""

from typing import Protocol

from ..protocol.events import Event


class StepOwner(Protocol):
    @property
    def position(self) -> int:
        """The steps done."""

    def publish(self, event: Event) -> None: ...

    def announce(self) -> None:
        """The step's findings or fallback have changed."""

    def give_up(self, cause: str) -> None:
        """Fail a stalled run, from another thread."""
