"""Host work that a step asks for. It is done after the step, unless the step looks for its effect."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..control.guest import GuestStep
from ..purity.places import frames_inside, site_of
from .watching import unwatched


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, whose own wrapper splits a followed graph."""
    disabled = torch.compiler.disable(fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else fn)(*args, **kwargs)

    return call


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Lightning's true precisions set it for `training_step` alone."""
    before = torch.get_default_dtype()
    if dtype is before:
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Postponed:
    """For one run of the step's Python."""

    def __init__(self, guest: GuestStep) -> None:
        self._guest = guest
        self._waiting: list[Callable[[], object]] = []
        self._added = self._done = 0
        self.catching_up = self.closed = False
        self.before_catching_up: Callable[[], None] = lambda: None

    def add(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Nothing may change the tensors among the arguments."""
        self._waiting.append(partial(fn, *args, **kwargs))
        self._guest.defer(partial(self._unless_done, self._added, fn), *args, **kwargs)
        self._added += 1

    def catch_up(self, why: str, fix: str) -> None:
        """The user's line that is running needs all of it now, so the step's Python must keep running."""
        if self.catching_up:
            return
        self.before_catching_up()
        if self._guest.is_watched:
            site = site_of([(frame, frame.f_lineno) for frame in frames_inside(sys._getframe(1))], {})
            self._guest.object_to_sealing(site.finding("host-state", why, fix=fix))
        if self._guest.is_rehearsal:  # nothing would take it back
            return
        waiting, self._waiting, self._done, self.catching_up = self._waiting, [], self._added, True
        try:
            for work in waiting:
                unwatched(work)
        finally:
            self.catching_up = False

    def close(self) -> list[Callable[[], object]]:
        """Gives what is not done. A graph keeps this object, which must not keep the capture's tensors."""
        waiting, self._waiting, self.closed = self._waiting, [], True
        return waiting

    def _unless_done(self, index: int, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if index >= self._done:
            fn(*args, **kwargs)
