"""The parameters of a user's callable."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated on demand there, and may name what only a type checker imports.
    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(target, **_OPTIONS).parameters
