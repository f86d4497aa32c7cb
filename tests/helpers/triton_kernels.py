"""Imported only where there is a GPU, and so Triton."""

import triton
import triton.language as tl


@triton.jit
def _add_scaled(out, x, y, scale, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    tl.store(out + at, tl.load(x + at, inside) + scale * tl.load(y + at, inside), inside)


def add_scaled(out, x, y, scale):
    _add_scaled[(triton.cdiv(out.numel(), 128),)](out, x, y, scale, out.numel(), BLOCK=128)
    return out
