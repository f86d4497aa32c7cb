"""From the rows of a run to a diagnosis of each trouble that they show."""

import math
from collections import deque
from collections.abc import Callable

from torch import Tensor

from ..protocol.events import Overflow, Steps
from .batches import BatchLog
from .diagnosis import Diagnosis, of_batch
from .holding import Holder
from .inquiry import MOST_STEPS, Inquiry
from .look import Look
from .spare_weights import SpareWeights
from .tree import ModuleTree
from .trouble import Trouble, TroubleWatch
from .values import HALF_MAX

CALM_STEPS = 200  # sound ones in a row, which end a trouble
_FIRST_GAP, _GAP_GROWTH = 50, 4  # steps before the next inquiry, after two with the same answer
_BATCH = "", "forward", "batch"


class Detective:
    def __init__(self, holder: Holder, report: Callable[[Diagnosis], None]) -> None:
        self._holder, self._report = holder, report
        self.troubles, self.batches, self.spare = TroubleWatch(), BatchLog(), SpareWeights()
        self.inquiry: Inquiry | None = None
        self.looks: deque[tuple[int, Look]] = deque()  # with their steps, whose rows have yet to come
        self._last_answer: object = None
        self._gap = 0
        self._told: Diagnosis | None = None  # the last

    @property
    def busy(self) -> bool:
        return self.troubles.found is not None

    def see(self, steps: Steps) -> None:
        self.batches.published(steps.last, self.troubles.watch(steps))

    def go_on(self, tree: ModuleTree) -> None:
        """While it is `busy`, once the rows that can be had have come. This waits for the device."""
        trouble = self.troubles.found
        assert trouble is not None
        if self.inquiry is None:
            if found := self._bad_batch(trouble):
                self._conclude(found)
                return
            ruined = not self.troubles.scaled and self.spare.are_ruined(tree.trained)
            self.inquiry = Inquiry(trouble, self.spare.before(trouble.since), ruined)
        inquiry, looks = self.inquiry, self.looks
        while looks and not inquiry.done:
            step, look = looks[0]
            row = self.troubles.row(step)
            if row is None and step > self.troubles.latest.step and len(looks) < MOST_STEPS:
                return
            looks.popleft()
            inquiry.judge(look, row or self.troubles.latest._replace(step=step, has_loss=False), tree)
        if inquiry.done:
            self._conclude(inquiry.diagnosis())

    def look(
        self, done: int, on_gradients: Callable[[list[Tensor]], None], ended: Callable[[Look, int], None]
    ) -> None:
        """At the next step."""
        assert self.inquiry is not None
        look = self.inquiry.look(self.troubles.latest, on_gradients)

        def keep(step: int, seconds: float) -> None:
            look.close()
            if step > done:
                self.looks.append((step, look))
                ended(look, step)

        self._holder.visit(done, look.around, keep)

    def give_up(self, tree: ModuleTree) -> None:
        """No more steps will come."""
        if self.busy:
            self.go_on(tree)
        if self.inquiry is not None:
            self._conclude(self.inquiry.diagnosis())

    def explained(self, diagnosis: Diagnosis) -> None:
        """By this rank or another."""
        event, scaled = diagnosis.event, self.troubles.scaled
        answer = event.module, event.phase, event.cause
        self._gap = max(self._gap * _GAP_GROWTH, _FIRST_GAP) if answer == self._last_answer else 0
        self._last_answer, quiet = answer, self.troubles.latest.step + self._gap
        if event.cause == "batch" and scaled and self.inquiry is None:  # it tells nothing of the next skip
            self.troubles.settle(0, quiet=quiet)
        else:
            self.troubles.settle(CALM_STEPS, math.inf if diagnosis.certain or not scaled else quiet, quiet)
        self._close()

    def forget(self) -> None:
        """All that refers to the model."""
        self.inquiry = None
        self.looks.clear()
        self.spare.drop()

    def start_afresh(self) -> None:
        """The code has been edited, so what goes wrong now is news."""
        self.troubles.settle(0)
        self._last_answer, self._gap, self._told = None, 0, None
        self._close()

    def _close(self) -> None:
        self.inquiry = None
        self.looks.clear()
        self.batches.forget()

    def _bad_batch(self, trouble: Trouble) -> Diagnosis | None:
        scaled = self.troubles.scaled
        if trouble.scale and self._last_answer == _BATCH:  # a bad one now and then does not sink the scale
            return None
        bad = self.batches.bad_value(trouble.since, trouble.step, HALF_MAX if scaled else 3.4e38)
        return bad and of_batch(bad, self.batches.steps_an_epoch, scaled)

    def _conclude(self, diagnosis: Diagnosis) -> None:
        self.explained(diagnosis)
        told = self._told
        repeats = self._gap and told and diagnosis.event.since < told.event.step + _FIRST_GAP
        if told and _follows_from(diagnosis.event, told.event):
            return
        if not (repeats and told and told.certain >= diagnosis.certain):
            self._told = diagnosis
            self._report(diagnosis)


def _follows_from(event: Overflow, earlier: Overflow) -> bool:
    """Once the loss scale has sunk so far that huge gradients fit, they wreck the weights."""
    in_forward = event.phase == "forward" and event.cause != "batch"
    soon = event.since < earlier.step + _FIRST_GAP
    return in_forward and soon and bool(earlier.module) and earlier.phase != "forward"
