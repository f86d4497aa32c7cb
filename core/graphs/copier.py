"""Copies into and out of a graph's memory in one launch. Each of torch's costs more than a graph's launch."""

import struct
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ._torch import copy_all, current_device, current_stream_of
from .driver import CompiledKernel, DriverError, RepeatedLaunch, checked, cu

_MOST, _THREADS, _MOST_BLOCKS = 32, 256, 1024
_MOST_GAPS = 1 << 16  # bytes between a tensor's elements that may be copied along
_SPARE, _ADDRESS = 32, struct.Struct("P")
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_SOURCE = """
struct Copies { char* other[32]; char* own[32]; unsigned long long size[32]; int inward; };

template <typename T> __device__ void copy_as(const char* from, char* to, unsigned long long size) {
    const unsigned long long first = blockIdx.x * 256ull + threadIdx.x, count = size / sizeof(T);
    for (unsigned long long i = first; i < count; i += gridDim.x * 256ull) ((T*)to)[i] = ((const T*)from)[i];
    const unsigned long long left = count * sizeof(T) + first;
    if (left < size) to[left] = from[left];
}

extern "C" __global__ void copy_tensors(const Copies c) {
    char *const other = c.other[blockIdx.y], *const own = c.own[blockIdx.y];
    char *const from = c.inward ? other : own, *const to = c.inward ? own : other;
    const unsigned long long both = (unsigned long long)from | (unsigned long long)to;
    if (both % 16 == 0) copy_as<uint4>(from, to, c.size[blockIdx.y]);
    else if (both % 4 == 0) copy_as<unsigned>(from, to, c.size[blockIdx.y]);
    else copy_as<char>(from, to, c.size[blockIdx.y]);
}
"""


def span_of(tensor: Tensor) -> int:
    """Elements from its first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


class Copier:
    """Between `own` and others of the same shapes, strides and dtypes on `device`, with function modes off.

    `own` may be pinned. Gaps between their elements are copied too, so only packed ones may go outward.
    """

    def __init__(self, own: Sequence[Tensor], device: torch.device, inward: bool) -> None:
        self._own, self._index, self._inward = list(own), device.index, inward
        self._launch: RepeatedLaunch | None = None
        self._pack = struct.Struct(f"{len(own)}P").pack_into
        if device.type == "cuda" and 0 < len(own) <= _MOST and all(_is_bytes(each, device) for each in own):
            with suppress(DriverError), torch.cuda.device(device):
                self._launch = _launch_for(self._own, device, inward)

    def __call__(self, others: Sequence[Tensor]) -> None:
        launch = self._launch
        if launch and _PLAIN.issuperset(map(type, others)) and not any(map(Tensor.is_neg, others)):
            addresses = list(map(Tensor.data_ptr, others))  # that of a tensor of zeros with no memory is 0
            if all(addresses) and current_device() == self._index:
                self._pack(launch.argument, 0, *addresses)
                if launch() == 0:  # else this thread may have no CUDA context yet
                    return
        if others and self._inward:
            with torch.no_grad():
                copy_all(self._own, others)
        elif others:
            copy_all([each.data for each in others], self._own)  # their versions stay, as under the kernel


class ScalarCopies:
    """New copies of float32 scalars on one GPU. Their memory is allocated for many at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._current_stream, self._stream = device, current_stream_of(device), 0
        self._spare: list[Tensor] = []
        self._launch: RepeatedLaunch | None = None
        with suppress(DriverError), torch.cuda.device(device):
            self._launch = _launch_for([torch.empty((), dtype=torch.float32, device=device)], device, True)

    def __call__(self, scalar: Tensor) -> Tensor:
        launch = self._launch
        if (
            launch
            and type(scalar) is Tensor
            and not scalar.is_neg()
            and current_device() == self._device.index
        ):
            if (stream := self._current_stream()) != self._stream or not self._spare:
                with torch.inference_mode(False):
                    memory = torch.empty(_SPARE, dtype=torch.float32, device=self._device)
                    self._spare, self._stream = list(memory.unbind()), stream
            copy, source = self._spare.pop(), scalar.data_ptr()
            _ADDRESS.pack_into(launch.argument, 0, source)
            _ADDRESS.pack_into(launch.argument, _MOST * _ADDRESS.size, copy.data_ptr())
            if source and launch() == 0:
                return copy
        return scalar.detach().clone()


def _is_bytes(tensor: Tensor, device: torch.device) -> bool:
    """Whether a copy of its memory is a copy of it, and no waste."""
    if type(tensor) is not Tensor or tensor.is_complex() or tensor.is_neg() or not tensor.data_ptr():
        return False
    gaps = (span_of(tensor) - tensor.numel()) * tensor.itemsize
    return gaps <= _MOST_GAPS and (tensor.device == device or (tensor.is_cpu and tensor.is_pinned()))


def _launch_for(own: list[Tensor], device: torch.device, inward: bool) -> RepeatedLaunch:
    kernel, unused = CompiledKernel(_SOURCE, "copy_tensors", device.index), [0] * (_MOST - len(own))
    sizes = [span_of(each) * each.itemsize for each in own]
    argument = struct.pack(
        f"{3 * _MOST}Pi4x", *[0] * _MOST, *map(_address, own), *unused, *sizes, *unused, inward
    )
    blocks = min(-(-max(sizes) // (16 * _THREADS)), _MOST_BLOCKS)
    return RepeatedLaunch(kernel, (blocks, len(own)), _THREADS, argument)


def _address(tensor: Tensor) -> int:
    if tensor.is_cpu:
        return int(checked(cu().cuMemHostGetDevicePointer(tensor.data_ptr(), 0)))
    return tensor.data_ptr()
