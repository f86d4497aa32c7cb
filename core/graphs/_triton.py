"""Triton launches its kernels past torch's dispatcher. Checked against Triton 3.6."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple


class KernelLaunch(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # the grid too
    run: Callable[[], object]


@contextmanager
def launches_through(handle: Callable[[KernelLaunch], object]) -> Iterator[None]:
    """Inside, `handle` gets the launches of every thread, and runs them."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    original = jit.JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> object:
        # A tensor descriptor keeps its tensor in `base`.
        arguments = tuple(getattr(each, "base", each) for each in (*args, *kwargs.values()))
        return handle(KernelLaunch(kernel.fn.__name__, arguments, partial(original, kernel, *args, **kwargs)))

    jit.JITFunction.run = run
    try:
        yield
    finally:
        jit.JITFunction.run = original
