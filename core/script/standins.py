"""Puts cgtop's functions in the place of a library's, for the length of a script."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..graphs._torch import dynamo_callback, unseen_by_dynamo
from ._torch import never_compiled

_ABSENT = object()


class StandIns:
    """A stand-in that the script still holds after `remove` only passes its calls on."""

    def __init__(self) -> None:
        self.on = True
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._made: set[object] = set()

    def put(
        self, owner: Any, name: str, tap: Callable[..., Any], compiled: Callable[..., None] | None = None
    ) -> Any:
        """`tap` is given the original, then the call's arguments.

        Under torch.compile the original runs as it would have, and `compiled` gets the arguments after it.
        """
        original: Any = getattr(owner, name, None)
        if original is None or original in self._made or not self.on:
            return original
        after = compiled and never_compiled(lambda *args, **kwargs: compiled(*args, **kwargs))

        @functools.wraps(original)
        @unseen_by_dynamo
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and dynamo_callback() is None:
                return tap(original, *args, **kwargs) if self.on else original(*args, **kwargs)
            result = original(*args, **kwargs)
            if after is not None and self.on:
                after(*args, **kwargs)
            return result

        self._made.add(stand_in)
        self.alias(owner, name, stand_in)
        return stand_in

    def alias(self, owner: Any, name: str, stand_in: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), stand_in))
        setattr(owner, name, stand_in)

    def remove(self) -> None:
        """What the script has put in their place since then stays."""
        self.on = False
        while self._replaced:
            owner, name, own, stand_in = self._replaced.pop()
            if vars(owner).get(name) is stand_in:
                delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)
