"""Whether a call leaves its optimizers alone. A replay gives each update what stood before the call."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from ..graphs._torch import local_part
from ..graphs.undo import storage_id
from ..protocol.codes import finding
from ..protocol.findings import Finding
from .optimizers import GraphedOptimizer, takes_device_lr
from .overrides import overriding

_FIX = "Change it between calls, or use one optimizer for each setting."


class _Moment(NamedTuple):
    settings: object
    state: dict[int, object]  # by id

    @classmethod
    def of(cls, optimizer: GraphedOptimizer) -> "_Moment":
        groups = optimizer.optimizer.param_groups
        lrs = [lr if isinstance(lr := group.get("lr"), int | float) else id(lr) for group in groups]
        memory = [[storage_id(local_part(each)) for each in group["params"]] for group in groups]
        return cls((optimizer.frozen(), lrs, memory), {id(each): each for each in optimizer.state_tensors()})


def bypassed(optimizers: Sequence[GraphedOptimizer], updates: Counter[int]) -> list[Finding]:
    """Only an update that comes by the optimizer's own `step` attribute takes its lr from the device."""
    message = "The step calls {}'s `step` by another name, and a graph would freeze its learning rate."
    fix = "Write `optimizer.step()` in the step."
    return [
        finding("frozen-hyperparameter", message.format(type(each.optimizer).__name__), fix=fix)
        for each in optimizers
        if takes_device_lr(each.optimizer) and updates[id(each.optimizer)] > len(each.attempts)
    ]


@contextmanager
def noting_changes(optimizers: Sequence[GraphedOptimizer]) -> Iterator[list[Finding]]:
    """The list is filled by the end of the block. A change that is undone again counts too."""
    found: dict[GraphedOptimizer, Finding] = {}
    last = {each: _Moment.of(each) for each in optimizers}
    findings: list[Finding] = []

    def look(optimizer: GraphedOptimizer) -> None:
        old, new = last[optimizer], _Moment.of(optimizer)
        last[optimizer] = new
        if old.settings != new.settings or not old.state.keys() <= new.state.keys():
            name = type(optimizer.optimizer).__name__
            message = f"The step changes {name}'s settings, parameters or state round an update."
            found[optimizer] = finding("frozen-hyperparameter", message, fix=_FIX)

    with ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(overriding(vars(each), after_update=partial(look, each)))
        yield findings
    for each in optimizers:
        look(each)
    findings += found.values()
