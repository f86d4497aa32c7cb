"""Steps that are held eager, one at a time, so that their modules' calls can be seen."""

import time
from collections.abc import Callable
from typing import NamedTuple

from .intercepting import Around, Interception


class _Visit(NamedTuple):
    after: int  # steps
    interception: Interception
    ended: Callable[[int, float], None]
    began: float


class Holder:
    def __init__(self, hold: Callable[[bool], None]) -> None:
        """`hold` is told whether the coming steps are to run eagerly."""
        self._hold = hold
        self._visit: _Visit | None = None
        self.lockstep = False  # ranks must hold the same steps, so only `agree` holds one
        self.held = False

    @property
    def wanted(self) -> bool:
        return self._visit is not None

    def visit(self, done: int, around: Around, ended: Callable[[int, float], None]) -> None:
        """See the step after `done`. `ended` gets the steps done then, and the seconds that it took."""
        assert self._visit is None
        self._visit = _Visit(done, Interception(around), ended, time.monotonic())

    def leave(self, done: int | None) -> None:
        """If the step has run. With None, at once."""
        visit = self._visit
        if visit is not None and (done is None or done > visit.after):
            self._visit = None
            visit.interception.end()
            visit.ended(done or visit.after, time.monotonic() - visit.began)

    def apply(self) -> None:
        if not self.lockstep:
            self.agree(self.wanted)

    def agree(self, held: bool) -> None:
        if held or self.held:
            self.held = held
            self._hold(held)
