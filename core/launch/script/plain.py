"""The bench's plain run: it counts a script's steps and keeps their losses, and changes nothing."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ...script import _torch
from ...script.lead import Lead
from ...script.standins import StandIns
from ...script.steps import MOST_WAITING

Original = Callable[..., Any]
_OWN_WAYS_IN = [f"{__name__.rsplit('.', 3)[0]}.{name}" for name in ("own_loop", "lightning")]


class PlainCounter:
    """A step and its loss are what they are in a run, so that the two can be compared."""

    def __init__(self, after_step: Callable[[int], None]) -> None:
        self.uses_cgtop = False
        self._after_step, self._lead = after_step, Lead()
        self._steps: list[list[Tensor]] = []
        self._losses: list[Tensor] = []  # since the last update
        self._scaler: GradScaler | None = None
        self._updating = self._in_backward = self._by_backward = False
        self._stand_ins = stand_ins = StandIns()
        stand_ins.put(torch.autograd, "backward", self._backward)
        stand_ins.put(Optimizer, _torch.OPTIMIZER_MADE, self._optimizer_made)
        stand_ins.put(GradScaler, "scale", self._scale)
        stand_ins.put(
            GradScaler, "step", lambda step, scaler, *a, **k: self._update(partial(step, scaler), *a, **k)
        )

    def finish(self) -> list[float | None]:
        self._stand_ins.remove()
        steps = self._steps or [[each] for each in self._losses]
        # Where an epoch cuts Lightning's accumulation short, a run charts the batches' mean, not their sum.
        has_lightning = "lightning" in sys.modules or "pytorch_lightning" in sys.modules
        fewest = max(1, *map(len, steps)) if has_lightning and steps else 1
        return [sum(each[1:], each[0]).item() if len(each) >= fewest else None for each in steps]

    def _backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if any(name in sys.modules for name in _OWN_WAYS_IN):
            self.uses_cgtop = True
            raise SystemExit
        outer, self._in_backward = self._in_backward, True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._in_backward = outer
        if outer:
            return
        loss = tensors[0] if isinstance(tensors, tuple | list) else tensors
        scaler, self._scaler = self._scaler, None
        if type(loss) is Tensor and loss.numel() == 1 and not loss.is_complex():
            scale = None if scaler is None else _torch.loss_scale(scaler)
            kept = loss.detach().to(torch.float32, copy=True)
            self._losses.append(kept if scale is None else kept / scale)
        if not self._lead.updates:
            self._by_backward |= not self._lead.any_made or len(self._losses) > MOST_WAITING
            if self._by_backward:
                self._steps += [[each] for each in self._losses] or [[]]
                self._losses = []
                self._after_step(len(self._steps))

    def _scale(self, original: Original, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        self._scaler = scaler if scaler.is_enabled() else None
        return original(scaler, *args, **kwargs)

    def _optimizer_made(self, original: Original, optimizer: Optimizer) -> None:
        original(optimizer)
        self._stand_ins.put(type(optimizer), "step", self._update, self._compiled_update)
        self._lead.made(optimizer)

    def _update(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        outer, self._updating = self._updating, True
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            self._updating = outer
        if not outer:
            self._updated(optimizer)
        return result

    def _compiled_update(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if not self._updating:
            self._updated(optimizer)

    def _updated(self, optimizer: Optimizer) -> None:
        losses, self._losses = self._losses, []
        if not self._lead.takes_turn(optimizer):
            self._steps += [*([] for _ in range(self._lead.missed)), losses]
            self._lead.missed = 0
            self._after_step(len(self._steps))
