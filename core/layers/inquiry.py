"""Looks at the real steps after some trouble, until one shows its cause."""

from collections.abc import Callable

from torch import Tensor

from ..stepping.peers import world_size
from .blame import BackwardBlame, Culprit, ForwardBlame
from .diagnosis import Diagnosis, of_loss, of_passing, of_spread
from .look import Look
from .shadowing import Shadowing
from .spare_weights import WeightsCopy
from .tree import ModuleTree
from .trouble import StepRow, Trouble
from .values import Extent
from .wording import CulpritWords

MOST_STEPS = 8
_SUNK = 64  # times below the loss scale at which the trouble began


class Inquiry:
    def __init__(self, trouble: Trouble, spare: WeightsCopy | None, ruined: bool) -> None:
        """`ruined` says that an update has spread NaN through the weights, for which `spare` stands in."""
        self.trouble, self.spare, self._ruined = trouble, spare, ruined
        self._needs_shadows = ruined
        self._found: Diagnosis | None = None
        self._steps = self._lost = self._shadowed_steps = 0
        self.done = False

    def look(self, latest: StepRow, on_gradients: Callable[[list[Tensor]], None]) -> Look:
        """For the step after `latest`."""
        if self.spare is None or not self._needs_shadows:
            return Look(True, on_gradients)
        return Look(True, on_gradients, Shadowing(self.spare, self._fall(latest)))

    def judge(self, look: Look, row: StepRow, tree: ModuleTree) -> None:
        """This waits for the device."""
        self._steps, self._lost = self._steps + 1, self._lost + row.lost
        if look.shadowing is not None and look.shadowing.failed:
            found, enough = None, True
        elif look.shadowing is not None:
            self._shadowed_steps += bool(look.calls)
            found = self._from_shadows(look, look.shadowing, row, tree)
            enough = found is not None or self._found is not None
        elif self._ruined:
            found, enough = None, True
        else:
            found = self._from_step(look, row, tree)
            enough = found is not None and (found.certain or found.event.phase != "forward")
            # It began in backward, so what is wrong in forward now has followed from it.
            sunk = (self.trouble.scale or 0) >= _SUNK * row.scale > 0
            if sunk and self.spare is not None and (found is None or found.event.phase == "forward"):
                self._needs_shadows, enough = True, False
        self._found = found or self._found
        self.done = enough or self._steps >= MOST_STEPS or look.full

    def diagnosis(self) -> Diagnosis:
        if self._found is not None:
            return self._found
        if self._ruined:
            return of_spread(self.trouble, self.spare and self.spare.step, self._shadowed_steps)
        return of_passing(self.trouble, self._steps, self._lost)

    def _from_shadows(
        self, look: Look, shadowing: Shadowing, row: StepRow, tree: ModuleTree
    ) -> Diagnosis | None:
        extents, finite = look.extents.read(), all(each.finite for each in shadowing.losses.read())
        row = row._replace(scale=row.scale * shadowing.boost)
        culprit = ForwardBlame(look, extents).culprit(finite)
        if culprit is None and finite:
            culprit = BackwardBlame(look, extents, self._fall(row)).culprit()
        if culprit is not None:
            return CulpritWords(culprit, tree, row, self.trouble).diagnosis(shadowing.spare.step)
        return None if finite or look.full or not look.calls else self._of_loss(look, extents, row)

    def _from_step(self, look: Look, row: StepRow, tree: ModuleTree) -> Diagnosis | None:
        extents = look.extents.read()
        forward = ForwardBlame(look, extents)
        culprit: Culprit | None = forward.culprit(row.finite) if row.lost or not row.has_loss else None
        if culprit is None and row.finite and (row.lost or self.trouble.scale):
            culprit = BackwardBlame(look, extents, self._fall(row)).culprit()
            culprit = (row.lost and forward.hidden_overflow(culprit)) or culprit
        elif culprit is None and row.finite:
            culprit = forward.near_miss()
        if culprit is not None:
            return CulpritWords(culprit, tree, row, self.trouble).diagnosis()
        return None if row.finite or not look.calls else self._of_loss(look, extents, row)

    def _fall(self, row: StepRow) -> float:
        return max((self.trouble.scale or 0) / (row.scale or 1), 1)

    def _of_loss(self, look: Look, extents: list[Extent], row: StepRow) -> Diagnosis:
        last = look.calls[-1]
        largest = max((extents[at] for at in last.result), key=lambda each: each.largest, default=None)
        found = of_loss(row, self.trouble, last, largest)
        return found._replace(certain=world_size() == 1)  # else the loss may be a mean over the ranks
