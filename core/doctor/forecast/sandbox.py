"""Keeps a step that runs for diagnosis only from reaching the outside world."""

import builtins
import errno
import io
import logging
import os
import queue
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...purity.variables import Attribute

_FILE_CHANGES = ("remove", "unlink", "rename", "replace", "rmdir", "symlink", "link", "system")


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


class _Stream:
    def __init__(self, stream: Any, patches: Patches, effect: Callable[[str], None]) -> None:
        self._stream, self._patches, self._effect = stream, patches, effect

    def write(self, text: str) -> int:
        if not self._patches.applies:
            return self._stream.write(text)
        self._effect("prints")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def mute(patches: Patches, effect: Callable[[str], None]) -> None:
    """Drop this thread's output and its changes to files. `effect` is told what each would have done."""

    def dropped(what: str) -> Callable[..., None]:
        return lambda *args, **kwargs: effect(what)

    def open_nothing(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or not set(mode) & set("wax+"):
            return original(file, mode, *args, **kwargs)
        effect("writes a file")
        return original(os.devnull, "wb" if "b" in mode else "w")

    def make_no_folder(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.isdir(path):  # torch.compile makes sure of its cache folder each time
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        effect("changes files")

    def log(original: Any, logger: logging.Logger, record: logging.LogRecord) -> None:
        record.getMessage()  # formatting a tensor reads it
        effect("logs")

    def enqueue(original: Any, *args: Any, **kwargs: Any) -> None:
        if "tensorboard" in sys._getframe(2).f_code.co_filename:
            return effect("logs")
        return original(*args, **kwargs)  # the step may wait for an answer

    def warn(original: Any, *args: Any, **kwargs: Any) -> None:
        return None

    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None:
            patches.replacements[id(stream)] = _Stream(stream, patches, effect)
            patches.put(sys, name, patches.replacements[id(stream)])
    patches.enter_context(warnings.catch_warnings())
    patches.wrap(warnings, "showwarning", warn)
    patches.wrap(logging.Logger, "callHandlers", log)
    patches.wrap(builtins, "open", open_nothing)
    patches.wrap(io, "open", open_nothing)
    for name in _FILE_CHANGES:
        patches.wrap(os, name, dropped("changes files"))
    patches.wrap(os, "mkdir", make_no_folder)
    patches.wrap(shutil, "rmtree", dropped("changes files"))
    patches.wrap(torch, "save", dropped("writes a file"))
    patches.wrap(queue.Queue, "put", enqueue)
    patches.wrap(time, "sleep", dropped("sleeps"))


@contextmanager
def silenced() -> Iterator[None]:
    """For steps that run in earnest but do not count. Files are left alone: torch.compile writes some."""
    with Patches() as patches:
        for name in ("stdout", "stderr"):
            patches.put(sys, name, _Stream(getattr(sys, name), patches, lambda what: None))
        yield
