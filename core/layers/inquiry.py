"""Looks at the real steps after some trouble, until one shows its cause."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..stepping.peers import world_size
from .blame import BackwardBlame, Culprit, ForwardBlame
from .diagnosis import Diagnosis, of_loss, of_passing, of_spread
from .look import Look
from .spare_weights import SideRun, WeightsCopy
from .tree import ModuleTree
from .trouble import StepRow, Trouble
from .wording import CulpritWords

MOST_STEPS = 8
_SUNK = 64  # times below the loss scale at which the trouble began


class Exhibit:
    """One step, looked at. Give `around` to an Interception."""

    def __init__(self, look: Look, aside: SideRun | None) -> None:
        self.look, self.aside = look, aside

    def around(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return (self.aside or self.look).around(module, run, args, kwargs)

    def close(self) -> None:
        self.look.close()
        if self.aside is not None:
            self.aside.look.close()


class Inquiry:
    def __init__(self, trouble: Trouble, spare: WeightsCopy | None, ruined: bool) -> None:
        """`ruined` says that an update has spread NaN through the weights, for which `spare` stands in."""
        self.trouble, self.spare, self._ruined = trouble, spare, ruined
        self._goes_aside = ruined
        self._found: Diagnosis | None = None
        self._steps = self._lost = self._steps_aside = 0
        self.done = False

    def exhibit(self, on_gradients: Callable[[list[Tensor]], None]) -> Exhibit:
        look, spare = Look(True, on_gradients), self.spare if self._goes_aside else None
        return Exhibit(look, None if spare is None else SideRun(spare, look, self.trouble.scale or 1.0))

    def judge(self, exhibit: Exhibit, row: StepRow, tree: ModuleTree) -> None:
        """This waits for the device."""
        self._steps, self._lost = self._steps + 1, self._lost + row.lost
        if exhibit.aside is not None:
            self._steps_aside += bool(exhibit.aside.look.calls)
            found = self._from_aside(exhibit.aside, row, tree)
            enough = found is not None or self._found is not None
        elif self._ruined:
            found, enough = None, True
        else:
            found = self._from_step(exhibit.look, row, tree)
            enough = found is not None and (found.certain or found.event.phase != "forward")
            # It began in backward, so what is wrong in forward now has followed from it.
            sunk = (self.trouble.scale or 0) >= _SUNK * row.scale > 0
            if sunk and self.spare is not None and (found is None or found.event.phase == "forward"):
                self._goes_aside, enough = True, False
        self._found = found or self._found
        self.done = enough or self._steps >= MOST_STEPS or exhibit.look.full

    def diagnosis(self) -> Diagnosis:
        if self._found is not None:
            return self._found
        if self._ruined:
            return of_spread(self.trouble, self.spare and self.spare.step, self._steps_aside)
        return of_passing(self.trouble, self._steps, self._lost)

    def _from_aside(self, aside: SideRun, row: StepRow, tree: ModuleTree) -> Diagnosis | None:
        extents = aside.look.extents.read()
        culprit = ForwardBlame(aside.look, extents).culprit(True)
        culprit = culprit or BackwardBlame(aside.look, extents, 1).culprit()
        if culprit is None:
            return None
        row = row._replace(scale=self.trouble.scale or 1.0)
        return CulpritWords(culprit, tree, row, self.trouble).diagnosis(aside.spare.step)

    def _from_step(self, look: Look, row: StepRow, tree: ModuleTree) -> Diagnosis | None:
        extents = look.extents.read()
        forward = ForwardBlame(look, extents)
        fall = max((self.trouble.scale or 0) / (row.scale or 1), 1)
        culprit: Culprit | None = forward.culprit(row.finite) if row.lost or not row.has_loss else None
        if culprit is None and row.finite and (row.lost or self.trouble.scale):
            culprit = BackwardBlame(look, extents, fall).culprit()
            culprit = (row.lost and forward.hidden_overflow(culprit)) or culprit
        elif culprit is None and row.finite:
            culprit = forward.near_miss()
        if culprit is not None:
            return CulpritWords(culprit, tree, row, self.trouble).diagnosis()
        if row.finite or not look.calls:
            return None
        last = look.calls[-1]
        largest = max((extents[at] for at in last.result), key=lambda each: each.largest, default=None)
        found = of_loss(row, self.trouble, last, largest)
        return found._replace(certain=world_size() == 1)  # else the loss may be a mean over the ranks
