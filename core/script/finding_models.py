"""Finds a script's models and its own functions, which no argument names."""

import gc
import sys
import traceback
from types import FunctionType

from torch import nn

from ..purity.places import is_user
from ._torch import is_built


def outermost_modules() -> list[nn.Module]:
    """All that are alive, such as a copy that is kept for an average, the largest first."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    built = [each for each in modules if is_built(each)]  # another thread may be making one
    children = {id(child) for module in built for child in module.children()}
    roots = [each for each in built if id(each) not in children]
    return sorted(roots, key=lambda root: -sum(1 for _ in root.modules()))


def running_functions() -> list[FunctionType]:
    """Those of the user's files that are on the stack. A file that defines none gets an empty one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_user(frame))
    found: list[FunctionType] = []
    for file, scope in {frame.f_code.co_filename: frame.f_globals for frame in frames}.items():
        found.append(FunctionType(_nothing.__code__.replace(co_filename=file), scope))
        found += [each for each in list(scope.values()) if type(each) is FunctionType]
    return found


def _nothing() -> None:
    pass
