"""The `lr` command, for optimizers whose schedule is the user's."""

from collections.abc import Sequence
from enum import Enum

from ..stepping.optimizers import GraphedOptimizer


class LrChange(Enum):
    """What came of the command, in the words that a viewer gets."""

    SCALED = "and the schedule goes on from there"
    ASSIGNED = "until the script or a scheduler assigns another"
    AT_ZERO = "the schedule is at 0, which no factor can change"
    NO_OPTIMIZER = "no graphed step has an optimizer"


def set_first_lr(optimizers: Sequence[GraphedOptimizer], lr: float) -> LrChange:
    """Several steps may share the first optimizer, each through a wrapper of its own."""
    if not optimizers:
        return LrChange.NO_OPTIMIZER
    optimizer = optimizers[0].optimizer
    if not (scheduled := float(optimizer.param_groups[0].get("lr") or 0)):
        return LrChange.AT_ZERO
    alike = [each for each in optimizers if each.optimizer is optimizer]
    if any(each.takes_factor for each in alike):
        for each in alike:
            each.factor = lr / scheduled
        return LrChange.SCALED
    for group in optimizer.param_groups:
        group["lr"] *= lr / scheduled
    return LrChange.ASSIGNED
