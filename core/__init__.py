"""Train by replaying the whole step as one CUDA graph. Torch is imported when a name needs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .graphs.conditional import cond
    from .training.engine import Engine
    from .training.own_loop import graphed, watch

__all__ = ["Engine", "cond", "graphed", "watch"]

_HOMES = {
    "Engine": ".training.engine",
    "cond": ".graphs.conditional",
    "graphed": ".training.own_loop",
    "watch": ".training.own_loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
