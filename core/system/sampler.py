"""One rank's GPU, process and host."""

from collections.abc import Callable
from typing import TypeVar

import psutil

from ..protocol.events import Machine
from .gpus import gpu_by_uuid

T = TypeVar("T")


def _or_none(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except (psutil.Error, OSError, ValueError, LookupError):  # sandboxes hide or garble parts of /proc
        return None


class Sampler:
    """Call `sample` once or twice a second. It never raises, and makes no CUDA call."""

    def __init__(self, gpu_uuid: str = "", rank: int = 0, pid: int | None = None) -> None:
        self.gpu_uuid = gpu_uuid
        self._rank = rank
        self._process = _or_none(lambda: psutil.Process(pid))
        self._first = True

    def sample(self) -> Machine:
        gpus, problem = gpu_by_uuid(self.gpu_uuid) if self.gpu_uuid else ((), "no GPU in use")
        cpu = _or_none(self._process.cpu_percent) if self._process else None
        own = _or_none(self._process.memory_info) if self._process else None
        memory = _or_none(psutil.virtual_memory)
        first, self._first = self._first, False
        return Machine(
            gpus=gpus,
            gpu_problem=problem,
            cpu=None if first else cpu,  # it is measured between two calls
            rss=own.rss if own else None,
            memory_used=memory.total - memory.available if memory else None,
            memory_total=memory.total if memory else None,
            rank=self._rank,
        )
