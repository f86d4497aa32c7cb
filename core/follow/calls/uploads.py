"""`batch.to(device)` with no wait for the graphs before it, so that the next step's Python overlaps them."""

import threading
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from ...graphs._torch import current_stream_of
from .._torch import dispatch_modes, in_functorch

UPLOADS = frozenset((Tensor.to, Tensor.cuda, Tensor.type_as))
FEWEST_BYTES, MOST_BYTES = 4 << 10, 4 << 20  # of a pinned buffer
SLOTS = 8  # buffers of each size

# By device and size, the oldest first. After a device-side assert, freeing one would abort the process.
_SLOTS: dict[torch.device, Any] = defaultdict(lambda: defaultdict(deque))


class Uploads:
    """Only for CUDA. A plain copy has finished when it returns, which another stream could rely on."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._current_stream = device, current_stream_of(device)
        self._names = (device, torch.device("cuda"), str(device), "cuda")
        self._stream = torch.cuda.default_stream(device)
        self._slots: dict[int, deque[tuple[Tensor, Any]]] = _SLOTS[device]
        self._one_stream = True

    def before_use(self) -> None:
        """Of any tensor, on the current stream."""
        if self._one_stream and self._current_stream():
            if self._slots:
                self._stream.synchronize()
            self._one_stream = False

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """For a host tensor that needs no gradient."""
        source, target = args[0], (*args[1:], *kwargs.values())
        if (
            (not target if func is Tensor.cuda else self._is_ours(source, *target))
            and self._one_stream
            and not (in_functorch() or dispatch_modes())
            and threading.current_thread() is threading.main_thread()  # the buffers are shared
            and not (self._current_stream() or self._stream.query())
            and source.layout is torch.strided
            and not (source.is_nested or source.is_quantized or source.is_conj() or source.is_neg())
            and source.is_contiguous()
            and 0 < source.nbytes <= MOST_BYTES
            and torch.cuda.current_device() == self._device.index
            and (slot := self._free_slot(source.nbytes))
        ):
            staged = slot[0].view(source.dtype).as_strided(source.shape, source.stride())
            copy = staged.copy_(source).to(self._device, non_blocking=True)
            slot[1].record(self._stream)
            return copy
        return func(*args, **kwargs)

    def _is_ours(self, source: Tensor, target: Any = None, *others: object) -> bool:
        if type(target) is Tensor:
            return not others and target.device == self._device and target.dtype is source.dtype
        return not others and type(target) in (str, torch.device) and target in self._names

    def _free_slot(self, size: int) -> tuple[Tensor, Any] | None:
        size = max(1 << (size - 1).bit_length(), FEWEST_BYTES)
        slots = self._slots[size]
        if slots and slots[0][1].query():
            slots.rotate(-1)
        elif len(slots) < SLOTS:
            with torch.inference_mode(False):
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            slots.append((buffer, torch.Event(self._device)))
        else:
            return None
        return slots[-1]
