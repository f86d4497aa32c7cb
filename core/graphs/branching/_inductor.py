"""torch.compile launches its kernels past the dispatcher. Checked against torch 2.11 to 2.13."""

import re
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor

# Is given the launch's stream, what it reads, what it writes, and a function that launches it on a stream.
Placer = Callable[[int, list[Tensor], list[Tensor], Callable[[int], object]], object]

_BUFFER = re.compile(r"(in|out|in_out)_ptr\d+|ws_ptr")
placers: dict[int, Placer] = {}  # by the stream that is being captured


def watch_compiled_kernels() -> None:
    if module := sys.modules.get("torch._inductor.runtime.triton_heuristics"):
        _wrap(getattr(module, "CachingAutotuner", None))


@cache
def _wrap(kind: Any) -> None:
    """For good, since captures on other threads may overlap. It does nothing outside them."""
    if (original := getattr(kind, "run", None)) is None:
        return

    @wraps(original)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> object:
        place = placers.get(kwargs.get("stream", 0)) if placers else None
        if place is None or len(kwargs) > 1 or (effects := _effects(kernel, args)) is None:
            return original(kernel, *args, **kwargs)
        return place(kwargs["stream"], *effects, lambda stream: original(kernel, *args, stream=stream))

    kind.run = run


def _effects(kernel: Any, args: tuple[Any, ...]) -> tuple[list[Tensor], list[Tensor]] | None:
    """None unless Inductor wrote it, and names all its tensors as plain buffers."""
    try:
        names, mutated = list(kernel.triton_meta["signature"]), kernel.mutated_arg_names
        generated = kernel.heuristic_type.name in ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION")
    except (AttributeError, KeyError):
        return None
    if not generated or len(args) > len(names):
        return None
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    for name, value in zip(names, args, strict=False):
        if _BUFFER.fullmatch(name) and isinstance(value, Tensor):
            (reads if name.startswith("in_ptr") and name not in mutated else writes).append(value)
        elif _BUFFER.fullmatch(name) or not isinstance(value, int | float):
            return None
    return reads, writes
