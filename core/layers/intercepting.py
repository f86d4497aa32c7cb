"""Seeing each module's call for a moment.

Hooks would not do: they miss what other hooks change, travel with a copy of the model, and turn some modules
off their fast path.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..purity._torch import is_compiled
from ._torch import in_backward

# Takes the module, what calls it as usual, and the arguments.
Around = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def _is_evaluation(module: nn.Module) -> bool:
    """A frozen model's call is none: it may be a part of the step."""
    if torch.is_grad_enabled() or module.training:
        return False
    return any(each.requires_grad for each in module.parameters())


class Interception:
    """Of the calls on this thread, and of those that a backward makes again. It lasts until `end`."""

    def __init__(self, around: Around) -> None:
        self._usual = usual = nn.Module.__call__
        self._on, thread, process = True, threading.get_ident(), os.getpid()

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._on:
                return usual(module, *args, **kwargs)
            if os.getpid() != process or (threading.get_ident() != thread and not in_backward()):
                return usual(module, *args, **kwargs)
            if not self._depth and _is_evaluation(module):
                return self._unseen(module, *args, **kwargs)
            self._depth += 1
            try:
                return around(
                    module, partial(self._unseen if is_compiled(module) else usual, module), args, kwargs
                )
            finally:
                self._depth -= 1

        self._call, self._depth = call, 0
        self._swap(usual, call)

    def end(self) -> None:
        self._on = False
        self._swap(self._call, self._usual)

    def _unseen(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """With torch as it was, since the compiler must meet what it has compiled."""
        self._swap(self._call, self._usual)
        try:
            return self._usual(module, *args, **kwargs)
        finally:
            if self._on:
                self._swap(self._usual, self._call)

    @staticmethod
    def _swap(old: object, new: Any) -> None:
        if nn.Module.__call__ is old:  # else someone has wrapped it since, and will put it back
            nn.Module.__call__ = new  # type: ignore[method-assign]


def is_interception(frame: FrameType) -> bool:
    return frame.f_code.co_filename == __file__


def intercepted_frame() -> FrameType | None:
    """From inside an `around`: the frame that has called the module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_interception(frame):
        frame = frame.f_back
    return frame and frame.f_back
