"""Replacing functions and streams for one thread, for the length of a step that does not count."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..purity.variables import Attribute


class Patches(ExitStack):
    """Replaces functions until it is closed. Other threads get the originals all the while."""

    def __init__(self) -> None:
        super().__init__()
        self.replacements: dict[int, Any] = {}  # by the original's id
        self._thread: int | None = threading.get_ident()
        self.callback(setattr, self, "_thread", None)  # a module imported meanwhile may keep a wrapper

    @property
    def applies(self) -> bool:
        return threading.get_ident() == self._thread

    def wrap(self, owner: Any, name: str, instead: Callable[..., Any]) -> None:
        """`instead` gets the original, then the call's arguments."""
        original = getattr(owner, name, None)
        if original is None:
            return

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return instead(original, *args, **kwargs) if self.applies else original(*args, **kwargs)

        self.replacements[id(original)] = wrapper
        self.put(owner, name, wrapper)

    def put(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, type):
            inherited = Attribute(owner, name, name)
            self.callback(inherited.put, inherited.get())
        else:
            self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


class MutedStream:
    def __init__(self, stream: Any, patches: Patches, effect: Callable[[str], None]) -> None:
        self._stream, self._patches, self._effect = stream, patches, effect

    def write(self, text: str) -> int:
        if not self._patches.applies:
            return self._stream.write(text)
        self._effect("prints")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def silenced() -> Iterator[None]:
    """For steps that run in earnest but do not count. Files are left alone: torch.compile writes some."""
    with Patches() as patches:
        for name in ("stdout", "stderr"):
            patches.put(sys, name, MutedStream(getattr(sys, name), patches, lambda what: None))
        yield
