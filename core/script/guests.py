"""A script that graphs steps of its own, by `graphed` or in Lightning's loop. They are part of its run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor

from ..control.guest import GuestStep
from ..graphs.nesting import own_copy
from ..protocol.events import Message
from ..purity._torch import without_function_modes
from ..stepping.following import active, unfollowed
from .boundaries import Boundaries
from .manual_fit import ManualFit


class Guests:
    """A guest's Python may be skipped, so what a stand-in finds in it is reported after each call."""

    def __init__(self, boundaries: Boundaries) -> None:
        self._at, self._control = boundaries, boundaries.control
        self._guest: GuestStep | None = None  # that is being called
        self._known = 0  # steps of the run's, when its setup was last shown
        self._manual: ManualFit | None = None
        self.in_fit = False  # Lightning's loop has the steps

    @property
    def has_the_steps(self) -> bool:
        return self.in_fit or self._guest is not None

    @contextmanager
    def fitting(self, manual: bool) -> Iterator[None]:
        self._at.dismiss()
        self._at.steps.finish()
        self.in_fit = True
        self._manual = ManualFit(self._at.steps, self._control.rows) if manual else None
        try:
            yield
        finally:
            self.in_fit, self._manual = False, None

    @contextmanager
    def calling(self, guest: GuestStep) -> Iterator[None]:
        if self._guest is not None or not self._at.claim():
            yield
            return
        if not self.in_fit:
            self._before(guest)
        self._guest, self._at.in_guest = guest, True
        try:
            with unfollowed(ops=1):
                yield
        finally:
            self._guest, self._at.in_guest = None, False
        if not self.in_fit:
            self._after(guest)
        elif self._manual is not None:
            with self._at.safely:
                self._manual.report(guest)

    def backward_done(self, loss: Tensor, scale: Tensor | None) -> None:
        guest = self._guest
        if guest is None:
            return
        if self._manual is not None:
            self._manual.backward_done(guest, self._unscaled(loss, scale))
        elif self.in_fit or any(each.attempts for each in guest.optimizers):
            pass  # Lightning's step returns its loss, and one after an update is another optimizer's
        elif (value := self._unscaled(loss, scale)) is not None:
            guest.defer(self._note_loss, value)

    def clipped(self, norm: Tensor) -> None:
        if self._guest is not None and self._manual is not None:
            self._manual.clipped(self._guest, norm)
        elif self._guest is not None:
            self._guest.defer(self._note_norm, norm)

    def after_call(self, fn: Callable[..., object], *args: object) -> None:
        """From inside a guest's step, and again after each call that skips its Python."""
        if self._guest is not None:
            with torch.no_grad():
                self._guest.defer(fn, *own_copy(args))

    def updating(self) -> AbstractContextManager[None]:
        """Around an update through Lightning's wrapper of an optimizer."""
        if self._guest is None or self._manual is None:
            return nullcontext()
        return self._manual.updating(self._guest)

    def training_step_done(self) -> None:
        if self._guest is not None and self._manual is not None:
            self._manual.defer_updates(self._guest)

    def _note_loss(self, loss: Tensor) -> None:
        self._at.backward_done(self._control.rows.owned(loss), loss.device)

    def _note_norm(self, norm: Tensor) -> None:
        rows = self._control.rows
        if self.in_fit:
            rows.row.setdefault("grad_norm", rows.owned(norm))
        else:
            self._at.steps.clipped(rows.owned(norm))

    def _before(self, guest: GuestStep) -> None:
        at, control = self._at, self._control
        if at.follows:
            at.follows = False
            control.publish(Message("The script uses `graphed`, so only what it wraps is replayed."))
        at.dismiss()
        if guest.run is not control:
            guest.move_to(control)
        if len(control.steps) != self._known:
            self._known = len(control.steps)
            at.show(
                guest.subject.device, [model for each in control.steps for model in each.subject.modules()]
            )
        if guest.peers.size > 1:
            at.peers = guest.peers
        at.attend_if_asked()
        at.stopper.stop_if_between()
        if torch.is_grad_enabled() and not at.steps.lead.awaits_others:
            at.steps.close()
        control.rows.updated = set()

    def _after(self, guest: GuestStep) -> None:
        at, updated = self._at, self._control.rows.updated
        with at.safely:
            for each in [each for each in guest.optimizers if id(each.optimizer) in updated]:
                at.update_done(each.optimizer, {})
        at.pass_if_due()

    def _unscaled(self, loss: Tensor, scale: Tensor | None) -> Tensor | None:
        """A copy. It is a torch op of the step's, unless the step is followed and its graphs have run."""
        with nullcontext() if active.follower is None else without_function_modes():
            if loss.numel() != 1 or loss.is_complex():
                return None
            if active.follower is not None and scale is None and loss.is_cuda:
                return cast(Tensor, self._control.rows.scalar(loss))
            return loss.detach() * 1 if scale is None else loss.detach() / scale
