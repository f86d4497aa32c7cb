"""Keeps a step's peak of memory near plain PyTorch's, as it moves between streams and graphs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def free_cached_memory(device: torch.device) -> None:
    """What one stream or one dead graph has left in the allocator's cache, no other can use."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextmanager
def cache_freed(device: torch.device) -> Iterator[None]:
    """Around a call that runs on another stream than those before and after it."""
    free_cached_memory(device)
    yield
    free_cached_memory(device)


def backward_on_this_thread() -> torch.autograd.set_multithreading_enabled:
    """Autograd's own thread takes time to wake, and cuBLAS keeps a workspace of 32 MiB for it."""
    return torch.autograd.set_multithreading_enabled(False)
