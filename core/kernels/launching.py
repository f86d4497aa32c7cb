"""cgtop's kernels as torch ops, so that whatever watches the ops learns what each reads and writes."""

import threading
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ..graphs._torch import in_dispatch_mode
from ..graphs.driver import CompiledKernel
from ..graphs.opaque import own_ops

_library = torch.library.Library("cgtop", "FRAGMENT")
_thread = threading.local()


@cache
def _op(name: str) -> object:
    _library.define(f"{name}(Tensor[] reads, Tensor(a!)[] writes) -> ()")
    _library.impl(name, lambda reads, writes: _thread.launch(), "CompositeExplicitAutograd")
    return getattr(torch.ops.cgtop, name).default


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class DeclaredKernel:
    """Raises DriverError where it cannot be built."""

    def __init__(self, file: Path, name: str, device: torch.device) -> None:
        self._compiled = CompiledKernel(file.read_text(), name, device.index)
        self._op = _op(name)

    def launch(
        self,
        blocks: int,
        threads: int,
        struct: bytes,
        reads: Iterable[Tensor | None],
        writes: Iterable[Tensor | None],
    ) -> None:
        """`struct` must point into nothing but `reads` and `writes`."""
        if not blocks:
            return
        if not in_dispatch_mode():
            self._compiled.launch(blocks, threads, struct)
            return
        _thread.launch = partial(self._compiled.launch, blocks, threads, struct)
        with own_ops(), torch.no_grad():
            self._op(*([each for each in part if each is not None] for part in (reads, writes)))  # type: ignore[operator]
