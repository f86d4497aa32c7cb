"""Keeps a forked loader worker from collecting the garbage that it inherits."""

import gc
import os
from functools import cache


@cache
def freeze_in_forks() -> None:
    """A worker that collected an inherited process group would crash, joining threads that it lacks."""
    os.register_at_fork(after_in_child=gc.freeze)
