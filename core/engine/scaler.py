"""Dynamic loss scaling on the device, and the end of a step: its row, the next scale, the next lr."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from ..config.schema import LossScale
from ..graphs._torch import check_and_unscale, sparse_values
from ..graphs.driver import DriverError
from ..graphs.opaque import opaque
from ..kernels.launching import DeclaredKernel
from .lr_table import LrTable

# As in scaler.cu.
_TENSORS, _THREADS, _PER_THREAD = 64, 256, 8
_OFF = LossScale(init=1, growth=1, backoff=1, min=1, max=1)


def _plain_dense(grad: Tensor) -> bool:
    if type(grad) is not Tensor or grad.dtype != torch.float32 or grad.layout != torch.strided:
        return False
    return grad.is_contiguous() or grad.is_contiguous(memory_format=torch.channels_last)


class Scaler:
    """With no settings, the scale stays 1 and nothing is checked or skipped."""

    def __init__(self, settings: LossScale | None, device: torch.device) -> None:
        self.enabled = settings is not None
        self._settings = settings = settings or _OFF
        # inf * 0.5 is inf, and 0 * 2 is 0: an unclamped scale never recovers.
        self.lowest, self._highest = min(settings.min, settings.init), max(settings.max, settings.init)
        self.scale = torch.full((), settings.init, dtype=torch.float32, device=device)
        self.found_inf = torch.zeros((), dtype=torch.float32, device=device)
        self.streak = torch.zeros((), dtype=torch.int64, device=device)
        self._kernels: dict[str, DeclaredKernel] = {}
        self.no_kernels = ""  # why the slower torch ops are used on a GPU
        if device.type == "cuda":
            source = Path(__file__).with_suffix(".cu")
            try:
                self._kernels = {
                    name: DeclaredKernel(source, name, device) for name in ("unscale", "finish_step")
                }
            except DriverError as error:
                self.no_kernels = str(error)

    def unscale(self, grads: Sequence[Tensor]) -> None:
        """Divide by the scale, and set `found_inf` if any element is not finite."""
        own = bool(self._kernels)
        ours = [grad for grad in grads if own and _plain_dense(grad) and grad.numel()]
        for start in range(0, len(ours), _TENSORS):
            self._launch_unscale(ours[start : start + _TENSORS])
        others = defaultdict(list)
        for grad in grads:
            if not (own and _plain_dense(grad)):
                values = sparse_values(grad) if grad.is_sparse else grad
                others[grad.dtype].append(torch.view_as_real(values) if values.is_complex() else values)
        for alike in others.values():
            check_and_unscale(alike, self.found_inf, self.scale.reciprocal())

    def finish(self, loss: Tensor, lr_table: LrTable, row: Tensor) -> None:
        """Write the loss, scale, lr and skip that this step used into `row`, and prepare the next step's."""
        if not self._kernels:
            opaque(partial(self._finish_with_ops, loss, lr_table, row))
            return
        written = (
            row,
            self.scale,
            self.found_inf,
            self.streak,
            lr_table.applied,
            lr_table.lrs,
            lr_table.settings,
        )
        read = (loss, lr_table.table, lr_table.settings_table, lr_table.multiplier)
        settings = self._settings
        counts = (*lr_table.table.shape, settings.growth_interval)
        factors = (settings.growth, settings.backoff, self.lowest, self._highest)
        packed = struct.pack("11P3q4f", *map(Tensor.data_ptr, (*written, *read)), *counts, *factors)
        self._kernels["finish_step"].launch(1, 1, packed, read, written)

    def _launch_unscale(self, grads: Sequence[Tensor]) -> None:
        unused = [0] * (_TENSORS - len(grads))
        sizes = [grad.numel() for grad in grads] + unused
        ends = list(accumulate(-(-size // (_THREADS * _PER_THREAD)) for size in sizes))
        pointers = [grad.data_ptr() for grad in grads] + unused
        scalars = (self.scale.data_ptr(), self.found_inf.data_ptr())
        packed = struct.pack(f"{_TENSORS}P{_TENSORS}q2P{_TENSORS}i", *pointers, *sizes, *scalars, *ends)
        self._kernels["unscale"].launch(ends[-1], _THREADS, packed, [self.scale], [*grads, self.found_inf])

    @torch.no_grad()
    def _finish_with_ops(self, loss: Tensor, lr_table: LrTable, row: Tensor) -> None:
        settings, skipped = self._settings, self.found_inf != 0
        row[:4] = torch.stack([loss, self.scale, lr_table.lrs[0], skipped.float()])
        streak = (self.streak + 1) * ~skipped
        grow = streak >= settings.growth_interval
        grown = torch.where(grow, self.scale * settings.growth, self.scale)
        scale = torch.where(skipped, self.scale * settings.backoff, grown)
        self.scale.copy_(scale.clamp(self.lowest, self._highest))
        self.streak.copy_(streak * ~grow)
        self.found_inf.zero_()
        lr_table.applied.add_(~skipped)
        lr_table.look_up()
