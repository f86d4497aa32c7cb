"""Train by replaying the whole step as one CUDA graph. Torch is imported when a name needs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine.engine import Engine
    from .graphs.conditional import cond
    from .own_loop.api import graphed, watch

__all__ = ["Engine", "cond", "graphed", "watch"]

_HOMES = {
    "Engine": ".engine.engine",
    "cond": ".graphs.conditional",
    "graphed": ".own_loop.api",
    "watch": ".own_loop.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
