"""The steps of a Lightning fit under manual optimization, where a batch may hold any number of updates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from ..control.guest import GuestStep
from ..control.rows import Rows
from ..stepping.optimizers import GraphedOptimizer
from .steps import ScriptSteps


class ManualFit:
    """A batch's Python may be skipped, so what it does is deferred, and told to `steps` in order after it."""

    def __init__(self, steps: ScriptSteps, rows: Rows) -> None:
        self._steps, self._rows = steps, rows
        self._done: list[Callable[[], object]] = []  # by the batch
        self._seen: dict[
            int, tuple[object, int]
        ] = {}  # by optimizer: its list of updates, and how many of them
        self._updating = False

    # Inside the batch

    def backward_done(self, guest: GuestStep, loss: Tensor | None) -> None:
        self.defer_updates(guest)
        guest.defer(self._note_loss, loss)

    def clipped(self, guest: GuestStep, norm: Tensor) -> None:
        self.defer_updates(guest)
        guest.defer(self._note_norm, norm)

    @contextmanager
    def updating(self, guest: GuestStep) -> Iterator[None]:
        """An update is listed as it begins, and its closure's backward comes before it."""
        self.defer_updates(guest)
        self._updating = True
        try:
            yield
        finally:
            self._updating = False
        self.defer_updates(guest)

    def defer_updates(self, guest: GuestStep) -> None:
        """By the optimizers' own lists, since a module may go round Lightning's wrapper."""
        for each in () if self._updating else guest.optimizers:
            attempts, seen = self._seen.get(id(each), (None, 0))
            for _ in each.attempts[seen if attempts is each.attempts else 0 :]:  # each call has a new list
                guest.defer(partial(self._note_update, each))
            self._seen[id(each)] = each.attempts, len(each.attempts)

    # After it

    def report(self, guest: GuestStep) -> None:
        done, self._done, rows = self._done, [], self._rows
        for name in ("loss", "grad_norm"):
            if name in rows.row:
                rows.row[f"logged/{name}"] = rows.row.pop(name)
        for tell in done:
            tell()
            if not rows.callers and self._steps.count > rows.steps:  # a further step of the same batch
                rows.called(guest.step, frozenset())
        self._steps.close()

    def _note_loss(self, loss: Tensor | None) -> None:
        self._done.append(partial(self._steps.backward, None if loss is None else self._rows.owned(loss)))

    def _note_norm(self, norm: Tensor) -> None:
        self._done.append(partial(self._steps.clipped, self._rows.owned(norm)))

    def _note_update(self, graphed: GraphedOptimizer) -> None:
        self._done.append(partial(self._update, graphed))

    def _update(self, graphed: GraphedOptimizer) -> None:
        turn = self._steps.lead.takes_turn(graphed.optimizer)
        if not turn and self._steps.count == self._rows.steps:
            self._rows.row.pop("lr", None)  # the first optimizer's, at the step's first batch
        self._steps.update(graphed.optimizer, turn, {}, graphed.factor)
