"""One interface to CUDA graphs and the CPU tape."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

from ..config.schema import Branches
from .tape import TapeBackend, recording
from .trials import TriedBackend

T = TypeVar("T")


class Replayable(Protocol):
    closed: bool  # destroyed: capture again

    @property
    def nodes(self) -> int: ...

    def replay(self) -> None: ...


class Backend(Protocol):
    memory: int
    stream: Any  # that it captures on
    gave_up_lanes: bool  # the last capture failed, and the next will have no branches

    def capture(
        self, fn: Callable[[], T], generators: Sequence[torch.Generator] = ()
    ) -> tuple[Replayable, T]:
        """Run `fn`'s Python once, with no effect on tensors. Each replay refills what it returned."""

    def on_own_stream(self) -> AbstractContextManager[None]:
        """Eager steps run inside this, since autograd and cuBLAS keep state for each stream."""

    def in_order(self) -> Callable[[], AbstractContextManager[None]]:
        """Inside this, an op on the own stream acts as if it ran on today's, which other threads use."""

    def release(self) -> None: ...


def backend_for(device: torch.device, branches: Branches = False) -> Backend:
    if device.type != "cuda":
        return TapeBackend()
    backend = TriedBackend(device)
    backend.branches = branches
    return backend


def capturing(device: torch.device) -> bool:
    return torch.cuda.is_current_stream_capturing() if device.type == "cuda" else recording() is not None
