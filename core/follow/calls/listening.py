"""Hears of the C functions that a function mode cannot see, through the thread's profile hook."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...purity.places import author_of_file
from .stretch import Stretch
from .unseen import is_unseen


class UnseenListener:
    """`heard` is given the name of each such function that is called while `stretch` has calls."""

    def __init__(self, stretch: Stretch, heard: Callable[[str], None]) -> None:
        self.on = False
        self._stretch, self._heard = stretch, heard
        self._hook = self._hear  # one object, to know it again

    def start(self) -> None:
        if not self.on and sys.getprofile() is None:
            self.on = True
            sys.setprofile(self._hook)

    def stop(self) -> bool:
        """Whether it was listening."""
        was_on, self.on = self.on, False
        if was_on and sys.getprofile() is self._hook:
            sys.setprofile(None)
        return was_on

    def _hear(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or not self._stretch.call.depth or not is_unseen(function):
            return
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):  # a launch may import, and the import's lock is half taken
            return
        # A call from torch/_ops.py reaches the mode.
        if author_of_file(file) != "cgtop" and not file.endswith("torch/_ops.py"):
            self._heard(function.__name__)
