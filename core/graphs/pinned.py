"""Pinned host buffers for copies to the device, each reused only once its copy has finished."""

from collections import defaultdict, deque
from typing import NamedTuple

import torch
from torch import Tensor


class Lease(NamedTuple):
    buffer: Tensor  # uint8
    copied: torch.cuda.Event  # record it after the copy out of `buffer`


class PinnedPool:
    """It never frees: after a device-side assert, freeing a pinned tensor aborts the process."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, deque[Lease]] = defaultdict(deque)  # by size, oldest first
        self._lent: list[Lease] = []

    def take(self, nbytes: int) -> Lease:
        size = 1 << (nbytes - 1).bit_length()
        idle = self._idle[size]
        if idle and idle[0].copied.query():
            lease = idle.popleft()
        else:
            lease = Lease(
                torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True), torch.cuda.Event()
            )
        self._lent.append(lease)
        return Lease(lease.buffer[:nbytes], lease.copied)

    def recycle(self) -> None:
        """No further copy will start from the buffers taken so far."""
        for lease in self._lent:
            self._idle[len(lease.buffer)].append(lease)
        self._lent.clear()

    def upload(self, values: Tensor, target: Tensor) -> None:
        """Copy without a sync. It recycles, so do not mix it with `take` on one pool."""
        lease = self.take(values.nbytes)
        staged = lease.buffer.view(values.dtype).view(values.shape).copy_(values)
        target.copy_(staged, non_blocking=True)
        lease.copied.record()
        self.recycle()
