"""A scheduler that steps inside the step: it does so there for show, and in earnest after each call."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..protocol.codes import finding
from ..protocol.findings import Finding
from ._torch import LAST_LRS, with_inner_schedulers
from .optimizers import GraphedOptimizer
from .overrides import overriding
from .spies import Spy, unforeseeable
from .surveys import Source

_FIX = "Call scheduler.step() outside the step, or after the step's last update."


def lr_sources(optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> Iterator[Source]:
    def group(optimizer: Optimizer, index: int) -> dict[str, Any]:
        return optimizer.param_groups[index]

    for optimizer in optimizers:
        for index in (index for index, each in enumerate(optimizer.param_groups) if "lr" in each):
            yield Source("lr", partial(group, optimizer, index), "lr")
    for scheduler in schedulers:
        if "last_epoch" in vars(scheduler):
            yield Source("last_epoch", partial(vars, scheduler), "last_epoch")
        for index in range(len(getattr(scheduler, LAST_LRS, ()))):
            yield Source("get_last_lr()", partial(getattr, scheduler, LAST_LRS), index)


class Schedulers:
    def __init__(
        self,
        schedulers: Sequence[LRScheduler],
        optimizers: Sequence[GraphedOptimizer],
        defer: Callable[..., None],
        report: Callable[[Finding], None],
    ) -> None:
        inner = {id(one) for each in schedulers for one in with_inner_schedulers(each)[1:]}
        self.outermost = [each for each in schedulers if id(each) not in inner]
        self._optimizers, self._defer, self._report = optimizers, defer, report

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            for scheduler in self.outermost:
                step = partial(self._step, scheduler, scheduler.step, stack)
                stack.enter_context(overriding(vars(scheduler), step=step))
            yield

    def _step(
        self, scheduler: LRScheduler, step: Callable[..., None], undo: ExitStack, *args: Any, **kwargs: Any
    ) -> None:
        groups = scheduler.optimizer.param_groups
        if isinstance(scheduler, ReduceLROnPlateau) or any(isinstance(g["lr"], Tensor) for g in groups):
            why = "reads its metric" if isinstance(scheduler, ReduceLROnPlateau) else "fills a tensor lr"
            message = f"{type(scheduler).__name__} {why} on the host, inside the step."
            self._report(finding("frozen-hyperparameter", message, fix="Step it outside the step."))
            if not any(type(group["lr"]) is Spy for group in groups):
                step(*args, **kwargs)
            return
        for state in (*groups, *map(vars, with_inner_schedulers(scheduler))):
            undo.callback(_put_back, state, dict(state))
        for each in self._optimizers:
            if each.optimizer is scheduler.optimizer:
                undo.callback(self._check_order, scheduler, each, len(each.attempts))
        self._defer(step, *args, **kwargs)
        if type(spy := groups[0]["lr"]) is Spy:
            # What the step goes on to read cannot be foretold, so no survey that asks for it may hold.
            unknown = Spy(spy.value, unforeseeable, "lr", spy.questions)
            for group in groups:
                group["lr"] = unknown
            vars(scheduler).update({LAST_LRS: [unknown] * len(groups), "last_epoch": unknown})
            return
        with warnings.catch_warnings(action="ignore"):  # it notices that `optimizer.step` is wrapped
            step(*args, **kwargs)

    def _check_order(self, scheduler: LRScheduler, optimizer: GraphedOptimizer, before: int) -> None:
        if len(optimizer.attempts) > before:
            message = f"{type(scheduler).__name__} changes the lr before an update of the same call."
            self._report(finding("frozen-hyperparameter", message, fix=_FIX))


def _put_back(state: dict[str, Any], saved: dict[str, Any]) -> None:
    state.clear()
    state.update(saved)
