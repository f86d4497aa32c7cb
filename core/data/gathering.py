"""Copies large batches into a block. One core's bandwidth can be less than a fast step needs."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_SHARED_BYTES = 1 << 20  # less is not worth waking a thread
_SPARE_CORES = 4  # for each rank


def _select(source: Tensor, rows: Tensor, target: Tensor) -> None:
    for slot, chosen in zip(target.unbind(), rows.unbind(), strict=True):
        torch.index_select(source, 0, chosen, out=slot)


class Gatherer:
    """Where torch keeps to one thread, as it does under torchrun, a second takes half of the steps."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        has_cores = cores >= _SPARE_CORES * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._helper = ThreadPoolExecutor(1, "cgtop-gather") if has_cores else None

    def __call__(self, source: Tensor, rows: Tensor, target: Tensor) -> None:
        """`target[step] = source[rows[step]]`, where each step's part of `target` is contiguous."""
        source, half = source.detach(), len(rows) // 2
        if self._helper is None or not half or target.nbytes < _SHARED_BYTES or torch.get_num_threads() > 1:
            _select(source, rows, target)
            return
        other = self._helper.submit(_select, source, rows[:half], target[:half])
        try:
            _select(source, rows[half:], target[half:])
        finally:
            other.result()

    def close(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
            self._helper = None
