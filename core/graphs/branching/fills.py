"""A graph's memset nodes as kernels. Among branches, the driver gives a memset a wait of about 10 µs."""

import struct

import torch

from ..driver import CompiledKernel
from .wiring import Wiring

_THREADS, _PER_THREAD = 256, 16
_SOURCE = """
struct Fill { unsigned char* data; unsigned long long size; unsigned pattern; };
extern "C" __global__ void fill_bytes(const Fill f) {
    const unsigned long long start = (blockIdx.x * 256ull + threadIdx.x) * 16;
    if (start + 16 <= f.size && (unsigned long long)f.data % 16 == 0)
        *(uint4*)(f.data + start) = make_uint4(f.pattern, f.pattern, f.pattern, f.pattern);
    else
        for (unsigned long long i = start; i < start + 16 && i < f.size; ++i)
            f.data[i] = f.pattern >> i % 4 * 8;
}
"""


def fills_as_kernels(wiring: Wiring, device: torch.device) -> None:
    if not (fills := wiring.fills()):
        return
    kernel, kernels = CompiledKernel(_SOURCE, "fill_bytes", device.index), {}
    for node, (address, size, pattern) in fills.items():
        blocks = -(-size // (_THREADS * _PER_THREAD))
        argument = struct.pack("PQ4s4x", address, size, pattern)
        kernels[node] = wiring.new_kernel(kernel.handle, blocks, _THREADS, argument)
    wiring.replace(kernels)
