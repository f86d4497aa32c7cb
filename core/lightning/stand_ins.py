"""Methods that stand in for a module's own during a step, which may copy or pickle the module."""

from collections.abc import Callable
from functools import partial
from typing import Any


class _StandIn(partial[Any]):
    method: tuple[object, str]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is still empty when this is called for it, and so gets its class's method."""
        return getattr, self.method


def is_stock(owner: object, base: type, name: str) -> bool:
    """Whether its method is still `base`'s, so that another may stand in for it."""
    return getattr(getattr(owner, name), "__func__", None) is getattr(base, name)


def stand_in(module: object, name: str, fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    made = _StandIn(fn, *args)
    made.method = module, name
    return made
