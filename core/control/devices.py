"""Which device a run trains on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .gpu_problem import gpu_problem


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Raises ValueError for a device that is not there."""
    if name == "cpu":
        return torch.device("cpu")
    problem = gpu_problem(local_rank + (0 if name == "auto" else torch.device(name).index or 0))
    if problem or not torch.cuda.is_available():
        if name == "auto":
            return torch.device("cpu")
        why = "finds no GPU" if torch.version.cuda else "is a CPU build"
        problem = problem or f"torch {torch.__version__} {why}. Use `auto` or `cpu`."
        raise ValueError(f"`{name}` was asked for, but {problem}")
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        raise ValueError(f"the device is auto, cpu, cuda or cuda:N, not `{name}`.")
    index = (device.index or 0) + local_rank
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no cuda:{index}: this machine shows {count} GPU{'s' * (count > 1)}.")
    return torch.device("cuda", index)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """One side stream for construction, warmup, capture and replay: the default one cannot be captured."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_device(device)
    torch.cuda.synchronize(device)  # the caller may have prepared tensors on any stream
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
