"""The follower that is active on this thread, for code that it must not follow."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol


class ActiveFollower(Protocol):
    def aside(
        self, what: str = "", name: str = "", ops: int = 0, given: object = None
    ) -> AbstractContextManager[None]:
        """Launch what is pending, and leave the mode for a while."""

    def update(self, optimizer: Any, attempt: Callable[[], None]) -> None:
        """Launch what is pending, and run a stock optimizer's update, or a graph of it."""

    def launch_pending(self) -> None: ...

    def launch_writes(self) -> None: ...

    def casts_cleared(self) -> None: ...


class _Active(threading.local):
    follower: ActiveFollower | None = None


active = _Active()


def launch_pending() -> None:
    if active.follower is not None:
        active.follower.launch_pending()


def unfollowed(ops: int) -> AbstractContextManager[None]:
    """For cgtop's own work in a step, which launches about `ops` kernels."""
    return nullcontext() if active.follower is None else active.follower.aside(ops=ops)
