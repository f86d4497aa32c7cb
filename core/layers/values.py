"""Measuring tensors on their device, and bringing the figures to the host with no CUDA sync."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..graphs._torch import local_part
from ._torch import is_transformed

HALF_MAX, HALF_TINY = 65504.0, 2.0**-14
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_DEPTH, _WIDTH = 6, 512  # of the containers that are looked into
_NAP = 0.0002

# Pinned memory is used again and never freed: once a kernel has failed, freeing it aborts the process.
_free_buffers: dict[object, list[Tensor]] = defaultdict(list)


def measurable(tensor: Tensor) -> Tensor | None:
    """This rank's part of it, if that is a dense tensor of floats."""
    tensor = local_part(tensor)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in _FLOATS:
        return None
    if tensor.layout != torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
        return None
    if is_transformed(tensor) or not tensor.numel() or not tensor.untyped_storage().nbytes():  # FSDP frees
        return None
    return tensor


def named_tensors(thing: object, name: str = "", room: int = _DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Each with its place, such as `[0]['mask']`."""
    if isinstance(thing, Tensor):
        yield name, thing
    elif not room or isinstance(thing, nn.Module | torch.optim.Optimizer):
        pass
    elif isinstance(thing, tuple | list):
        for at, each in enumerate(thing[:_WIDTH]):
            yield from named_tensors(each, f"{name}[{at}]", room - 1)
    elif isinstance(thing, Mapping):
        for key, each in list(thing.items())[:_WIDTH]:
            yield from named_tensors(each, f"{name}[{key!r}]", room - 1)
    elif hasattr(type(thing), "__dataclass_fields__") or hasattr(type(thing), "to"):  # such as a PyG graph
        for key, each in list(getattr(thing, "__dict__", {}).items()):
            yield from named_tensors(each, name if key.startswith("_") else f"{name}.{key}", room - 1)


class Arrival:
    """Scalars on their way to the host."""

    def __init__(self, scalars: Sequence[Tensor], alike: bool = False) -> None:
        """`alike` says that they share a device and a dtype."""
        groups = defaultdict(list)
        if alike:
            groups[scalars[0].device, scalars[0].dtype] = list(range(len(scalars)))
        for at, each in enumerate(() if alike else scalars):
            groups[each.device, each.dtype].append(at)
        self._size = len(scalars)
        self._copies: list[tuple[list[int], Tensor]] = []
        self._events: list[torch.cuda.Event] = []
        for (device, _), places in groups.items():
            stacked = torch.stack([scalars[at] for at in places])
            if device.type == "cuda":
                stacked = self._pinned(stacked)[: len(places)].copy_(stacked, non_blocking=True)
                self._events.append(torch.cuda.current_stream(device).record_event())
            self._copies.append((places, stacked))

    def _pinned(self, like: Tensor) -> Tensor:
        size = 1 << max(len(like), 64).bit_length()
        free = _free_buffers[like.device, like.dtype, size]
        with torch.inference_mode(False):
            buffer = (
                free.pop() if free else torch.empty(size, dtype=like.dtype, device="cpu", pin_memory=True)
            )
        weakref.finalize(self, free.append, buffer)
        return buffer

    @property
    def ready(self) -> bool:
        return all(each.query() for each in self._events)

    def values(self) -> NDArray[np.float64]:
        """Waits until they are `ready`."""
        while not self.ready:
            time.sleep(_NAP)
        values = np.empty(self._size)
        for places, copy in self._copies:
            values[places] = copy.tolist()
        return values


class Extent(NamedTuple):
    low: float
    high: float
    dtype: torch.dtype
    learns: bool  # it has a gradient, so it is no mask

    @property
    def broken(self) -> bool:
        """NaN or +inf. Masks are made of -inf."""
        return math.isnan(self.low) or not self.high < math.inf

    @property
    def largest(self) -> float:
        return math.nan if math.isnan(self.low) or math.isnan(self.high) else max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.largest)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def limit(self) -> float:
        return torch.finfo(self.dtype).max


class Extents:
    """Measures now, and is read later."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        """`stand_in` gives what to measure in a tensor's place."""
        self._stand_in = stand_in
        self._ends: list[Tensor] = []
        self._kinds: list[tuple[torch.dtype, bool]] = []

    def __len__(self) -> int:
        return len(self._kinds)

    def add(self, tensor: Tensor | None) -> int | None:
        """Its index in what `read` gives."""
        if tensor is None or (plain := measurable(tensor)) is None:
            return None
        self._ends += torch.aminmax(self._stand_in(plain).detach())
        self._kinds.append((plain.dtype, tensor.requires_grad))
        return len(self._kinds) - 1

    def add_all(self, thing: object) -> list[int]:
        return [at for _, each in named_tensors(thing) if (at := self.add(each)) is not None]

    def read(self) -> list[Extent]:
        ends = Arrival(self._ends).values().reshape(-1, 2).tolist()
        return [Extent(low, high, *kind) for (low, high), kind in zip(ends, self._kinds, strict=True)]
