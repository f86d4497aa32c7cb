"""A script that graphs steps of its own, by `graphed` or in Lightning's loop. They are part of its run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..control.guest import GuestStep
from ..control.rows import Value
from ..protocol.events import Message
from ..stepping.following import unfollowed
from .boundaries import Boundaries


class Guests:
    """A guest's Python may be skipped, so what a stand-in finds in it is reported after each call."""

    def __init__(self, boundaries: Boundaries) -> None:
        self._at, self._control = boundaries, boundaries.control
        self._guest: GuestStep | None = None  # that is being called
        self._known = 0  # steps of the run's, when its setup was last shown
        self._summed: Value = 0.0  # in the open row
        self.in_fit = False  # Lightning's loop counts the steps
        self.wants_loss = True

    @property
    def has_the_steps(self) -> bool:
        return self.in_fit or self._guest is not None

    @contextmanager
    def fitting(self, wants_loss: bool) -> Iterator[None]:
        self._at.dismiss()
        self._at.steps.finish()
        self.in_fit, self.wants_loss = True, wants_loss
        try:
            yield
        finally:
            self.in_fit, self.wants_loss = False, True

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

    def backward_done(self, loss: Tensor, scale: Tensor | None) -> None:
        guest = self._guest
        if guest is None or not self.wants_loss or loss.numel() != 1 or loss.is_complex():
            return
        if not any(each.attempts for each in guest.optimizers):  # a later loss is another optimizer's
            guest.defer(self._note_loss, loss.detach() * 1 if scale is None else loss.detach() / scale)

    def clipped(self, norm: Tensor) -> None:
        if self._guest is not None:
            self._guest.defer(self._note_norm, norm)

    def _note_loss(self, loss: Tensor) -> None:
        rows = self._control.rows
        if self.in_fit:
            value = rows.owned(loss)
            rows.row["loss"] = self._summed = (
                self._summed + value if rows.row.get("loss") is self._summed else value
            )
        else:
            self._at.backward_done(rows.owned(loss), loss.device)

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
