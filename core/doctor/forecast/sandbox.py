"""Keeps a step that runs for diagnosis only from reaching the outside world."""

import builtins
import errno
import io
import logging
import os
import queue
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..patches import MutedStream, Patches

_FILE_CHANGES = ("remove", "unlink", "rename", "replace", "rmdir", "symlink", "link", "system")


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
            patches.replacements[id(stream)] = MutedStream(stream, patches, effect)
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
