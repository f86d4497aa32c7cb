"""From the gradients to new weights: by cgtop's kernel where it can, or else by the optimizer's `step`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim

from ..graphs._torch import local_part
from ..graphs.backend import capturing
from ..graphs.driver import DriverError
from ..graphs.opaque import opaque, own_ops
from ..kernels.casts import WeightCopies
from ..kernels.update import KINDS, Clipping
from ..stepping.following import active, unfollowed
from ..stepping.optimizers import GraphedOptimizer
from .gradients import LastGradients
from .lr_table import SCHEDULED_KEYS, LrTable
from .options import AUTOCAST_DTYPES, Options
from .scaler import Scaler

Scalars = dict[str, Tensor]
HOOKED = "the optimizer runs code of yours"


class EngineOptimizer(GraphedOptimizer):
    def __init__(
        self,
        optimizer: optim.Optimizer,
        device: torch.device,
        options: Options,
        scaler: Scaler,
        table: LrTable,
    ) -> None:
        super().__init__(optimizer, device, table.lrs)
        self._scaler, self._table, self._clip = scaler, table, options.clip_grad_norm
        self._norm = torch.zeros_like(scaler.scale)
        self.gradients = LastGradients()
        self._all_lrs = table.lrs
        self.copies: WeightCopies | None = None
        self._own_step = optimizer.step  # while `step` is the stand-in
        if device.type == "cuda" and (dtype := AUTOCAST_DTYPES[options.precision]):
            try:
                self.copies = WeightCopies(device, dtype)
            except DriverError as error:
                self.no_kernel = str(error)
        # The tape puts the table's values into the groups.
        self._reads_table = device.type != "cuda" or self._kernel is not None
        # A momentum that starts at 0 has no state yet, and a damped one starts in torch's kernel.
        self._reads_table &= type(optimizer) in KINDS and all(
            group["momentum"] and not group["dampening"]
            for group in optimizer.param_groups
            if "momentum" in group
        )
        if self._kernel is not None:
            self._kernel.keeps_momentum = self._reads_table and table.ahead

    @property
    def follows_schedule(self) -> bool:
        """Whether a replay gets all that the scheduler has been seen to change beside the lr."""
        table = self._table
        return self._reads_table and table.ahead and table.moved_keys <= SCHEDULED_KEYS and self._is_stock()

    @property
    def updated(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def push_lrs(self) -> None:
        """The step's Python may have written one. Between two steps, the trainer looks."""
        table = self._table
        if not self._replaced or capturing(self._device):
            return
        with own_ops():
            if table.edited() or (table.ahead and not self._is_stock()):
                with unfollowed(ops=0):
                    table.notice()
                    table.keep_in_step(HOOKED)
        if self._all_lrs is not table.lrs:  # there is a new group
            self._all_lrs = table.lrs
            with unfollowed(ops=0):
                self._lrs = list(table.lrs.unbind())

    def attach(self) -> None:
        self._own_step = self.optimizer.step
        super().attach()

    def untouched_check(self) -> Callable[[], bool]:
        untouched, stock, moved = super().untouched_check(), self._is_stock(), len(self._table.moved_keys)
        return lambda: untouched() and self._is_stock() == stock and len(self._table.moved_keys) == moved

    def frozen(self) -> dict[Any, object]:
        values = super().frozen()
        if self._kernel is not None:
            values[0, "step"] = "torch's" if self._is_stock() else "one with hooks"
        if self._table.moved_keys and self.follows_schedule:
            values.update({place: "the schedule's" for place in values if place[1] in self._table.moved_keys})
        return values

    def descend(self, scalars: Scalars, agree: Callable[[Scalars], Scalars] | None) -> Scalars:
        """Check, unscale, clip and update. `agree` makes any rank's overflow everyone's."""

        self.push_lrs()

        def attempt() -> None:
            self._descend(lambda: scalars.update(agree(scalars)) if agree else None)

        if (follower := active.follower) is not None and self._wants_kernel() and agree is None:
            follower.update(self, attempt)
        else:
            attempt()
        return scalars if self._clip is None else scalars | {"grad_norm": self._norm}

    def _descend(self, agree: Callable[[], None]) -> None:
        if self._wants_kernel():
            with unfollowed(ops=2), own_ops(), torch.no_grad():
                if self._by_kernel(agree):
                    return
        self._by_step(agree)

    def _wants_kernel(self) -> bool:
        return self._kernel is not None and self._is_stock()

    def _is_stock(self) -> bool:
        return self._runs_only_torch(self._own_step if self._replaced else self.optimizer.step)

    def _by_kernel(self, agree: Callable[[], None]) -> bool:
        kernel, scaler, table = self._kernel, self._scaler, self._table
        self._notice_new_state()
        if kernel is None or (work := kernel.work()) is None:
            return False
        if self.copies is not None:
            work = [list(map(self.copies.narrowed, group)) for group in work]
        scale, found_inf = (scaler.scale, scaler.found_inf) if scaler.enabled else (None, None)
        clipping = None if self._clip is None else Clipping(self._norm, self._clip)
        if scaler.enabled or clipping:
            kernel.check(work, scale, found_inf, clipping.norm if clipping else None)
        agree()
        scheduled = table.settings if table.per_step else None
        kernel.apply(
            work, self._lrs, scale=scale, found_inf=found_inf, clipping=clipping, scheduled=scheduled
        )
        slots = [each for group in work for each in group]
        if self.copies is not None:
            self.copies.made(slots)
        self._primed.update(id(each.weight) for each in slots)
        self.gradients.note([(each.weight, each.grad) for each in slots], scaled=True)
        return True

    def _by_step(self, agree: Callable[[], None]) -> None:
        scaler, optimizer, updated = self._scaler, self.optimizer, self.updated
        if scaler.enabled:
            with unfollowed(ops=1):
                scaler.unscale([local_part(p.grad) for p in updated if p.grad is not None])
        agree()
        if self._clip is not None:
            norm = nn.utils.clip_grad_norm_(updated, self._clip)
            self._norm.copy_(getattr(norm, "full_tensor", norm.detach)())
        self.gradients.note(((each, each.grad) for each in updated), scaled=False)
        self._show_schedule()
        if scaler.enabled:
            vars(optimizer)["found_inf"] = scaler.found_inf
        try:
            optimizer.step()
        finally:
            vars(optimizer).pop("found_inf", None)

    def _show_schedule(self) -> None:
        """Torch's update reads the groups. On a GPU this call is eager, and then the host takes over."""
        if self._table.moved_keys and self.follows_schedule:
            with unfollowed(ops=0):
                opaque(self._table.show_settings)
        self._reads_table &= self._kernel is None
