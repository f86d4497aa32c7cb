"""Python numbers that are a graph's inputs, all sent to the device in one launch."""

import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ._torch import current_device
from .driver import CompiledKernel, DriverError, RepeatedLaunch

_MOST = 128
_SOURCE = """
struct Numbers { double value[128]; void* to[128]; bool wide[128]; };
extern "C" __global__ void set_numbers(const Numbers n) {
    const unsigned i = threadIdx.x;
    if (n.wide[i]) *(double*)n.to[i] = n.value[i];
    else *(float*)n.to[i] = n.value[i];
}
"""


class Numbers:
    """`tensors` are float32 or float64 scalars on one device. Their versions stay as they are."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [each.data for each in tensors]
        self._launch: RepeatedLaunch | None = None
        self._pack = struct.Struct(f"{len(tensors)}d").pack_into
        if 0 < len(tensors) <= _MOST and tensors[0].is_cuda:
            self._index, unused = tensors[0].device.index, [0] * (_MOST - len(tensors))
            wide = [each.dtype is torch.float64 for each in tensors]
            layout = f"{8 * _MOST}x{_MOST}P{_MOST}?"
            argument = struct.pack(layout, *map(Tensor.data_ptr, tensors), *unused, *wide, *unused)
            with suppress(DriverError), torch.cuda.device(self._index):
                kernel = CompiledKernel(_SOURCE, "set_numbers", self._index)
                self._launch = RepeatedLaunch(kernel, (1, 1), len(tensors), argument)

    def set(self, values: Sequence[float]) -> None:
        if self._launch and current_device() == self._index:
            self._pack(self._launch.argument, 0, *values)
            if self._launch() == 0:
                return
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.fill_(value if tensor.dtype is torch.float64 else array("f", [value])[0])  # it may be inf
