"""Tells the C functions that could touch a tensor, a stream or another thread, unseen by a function mode."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from .._torch import (
    ASKING_PREFIXES,
    FOLLOWED_PREFIXES,
    FUNCTIONS,
    HARMLESS_FUNCTIONS,
    SEEN_MODULES,
    UNSEEN_METHODS,
)

_HOST_ONLY_MODULES = frozenset((
    "builtins", "math", "cmath", "sys", "time", "datetime", "posix", "numpy", "itertools", "collections",
    "_operator", "_functools", "_collections", "_abc", "_weakref", "_contextvars", "_random", "_bisect",
    "_heapq", "_sre", "re", "io", "_io", "_json", "_struct", "_string", "_warnings", "_codecs", "_imp", "gc",
    "_typing", "_stat", "unicodedata", "marshal", "_hashlib", "_sha2", "_sha512",
))  # fmt: skip


def is_unseen(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, Tensor):
        return name in UNSEEN_METHODS
    module = getattr(function, "__module__", None)
    if not isinstance(module, str):
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((each for each in reversed(kinds) if name in vars(each)), type).__module__
    return _is_unseen(module, name, getattr(FUNCTIONS, name, None) is function)


@lru_cache(maxsize=4096)
def _is_unseen(module: str, name: str, is_op: bool) -> bool:
    if name in UNSEEN_METHODS:
        return True
    if (
        is_op
        or module in SEEN_MODULES
        or module.partition(".")[0] in _HOST_ONLY_MODULES
        or name in HARMLESS_FUNCTIONS
    ):
        return False
    return not (
        module.partition(".")[0] == "torch" and name.startswith((*ASKING_PREFIXES, *FOLLOWED_PREFIXES))
    )
