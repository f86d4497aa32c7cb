"""The optimizers of a step: those that it was seen to reach, and any that a later call turns out to use."""

import threading
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.subject import Subject
from ._torch import GLOBAL_PRE_HOOKS
from .optimizers import GraphedOptimizer

MOST_OPTIMIZERS = 16

_ELSEWHERE = finding(
    "unsupported",
    "An optimizer with a weight on another device runs as written, and a graph would freeze its settings.",
    fix="Move all its weights to the step's device.",
)


def _parameters(optimizer: Optimizer) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


def _is_on(optimizer: Optimizer, device: torch.device) -> bool:
    """Any other updates as it would without cgtop."""
    return all(each.device == device for group in optimizer.param_groups for each in group["params"])


class OptimizerSet:
    def __init__(self, subject: Subject, given: Sequence[GraphedOptimizer] | None) -> None:
        self._device, self._fixed = subject.device, given is not None
        own = (each for each in subject.optimizers if _is_on(each, subject.device))
        self.all = list(given or (GraphedOptimizer(each, subject.device) for each in own))
        self.obstacle: Finding | None = None  # to sealing
        self._noticed: dict[int, Optimizer] = {}
        self._thread, reference = 0, weakref.ref(self)

        def notice(optimizer: Optimizer, *_: object) -> None:
            if this := reference():
                this._note(optimizer)

        self._notice = notice

    def call_attached(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        attached = []
        try:
            for optimizer in self.all:
                optimizer.attach()
                attached.append(optimizer)
            return fn(*args, **kwargs)
        finally:
            while attached:
                attached.pop().detach()

    def start_noticing(self) -> None:
        if not self._fixed:
            self._thread = threading.get_ident()
            GLOBAL_PRE_HOOKS[-id(self)] = (
                self._notice
            )  # the same key and value each time, since guards see them

    def stop_noticing(self) -> None:
        GLOBAL_PRE_HOOKS.pop(-id(self), None)

    def _note(self, optimizer: Optimizer) -> None:
        if threading.get_ident() == self._thread and all(
            each.optimizer is not optimizer for each in self.all
        ):
            self._noticed[id(optimizer)] = optimizer

    def adopt(self, reached: Sequence[Optimizer], stepped: Container[int]) -> bool:
        """Those, and the noticed ones. One that trains the weights of an idle one has replaced it."""
        if not (self._noticed or reached):
            return False
        ran, self._noticed = self._noticed, {}
        found = ran | {id(each): each for each in reached}
        known = {id(each.optimizer) for each in self.all}
        # One with no groups of its own, such as Lightning's, only passes calls on to another.
        known |= {key for key, each in found.items() if "param_groups" not in vars(each)}
        elsewhere = {key for key in found.keys() - known if not _is_on(found[key], self._device)}
        if not self._fixed and any(key in ran or key in stepped for key in elsewhere):
            self.obstacle = _ELSEWHERE
        known |= elsewhere
        noticed = [] if self._fixed else [each for key, each in found.items() if key not in known]
        if noticed and len(self.all) >= MOST_OPTIMIZERS:  # the step makes its own each time
            self.all[1:] = [each for each in self.all[1:] if each.attempts]
        for optimizer in noticed:
            new, weights = GraphedOptimizer(optimizer, self._device), _parameters(optimizer)
            old = next(
                (each for each in self.all if not each.attempts and weights & _parameters(each.optimizer)),
                None,
            )
            if old is None:
                self.all.append(new)
            else:
                new.factor, self.all[self.all.index(old)] = old.factor, new
        return bool(noticed)
