"""torchmetrics inside the step. A metric keeps its state in Python, so it is updated after each call."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from ..control.guest import GuestStep
from ..graphs.nesting import map_tensors
from ..purity.places import is_plumbing
from ..stepping.overrides import overriding
from .refusal import refusal

_MESSAGE = (
    "This line needs a torchmetrics value or reset inside the step, and a metric's state lives in Python."
)
_FIX = (
    "Update it on a line of its own, `self.metric(x, y)`, and log the object: `self.log(name, self.metric)`."
)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Metric | MetricCollection):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _drops_result(frame: FrameType | None) -> bool:
    """Whether the call that the frame is making is a statement of its own."""
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return False
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(later).opname == "POP_TOP"


class DeferredMetric:
    """For one call of the step. Once the step needs the metric's value, all goes through at once."""

    def __init__(self, metric: nn.Module, guest: GuestStep) -> None:
        self._metric, self._guest = metric, guest
        self._waiting: list[list[Any]] = []
        self._direct = False

    def methods(self) -> dict[str, Callable[..., Any]]:
        names = ("update", "forward", "compute", "reset")
        return {name: partial(self._call, name, getattr(self._metric, name)) for name in names}

    @torch.compiler.disable
    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._direct and (name == "update" or (name == "forward" and _drops_result(sys._getframe(1)))):
            args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self._waiting.append([method, args, kwargs])
            self._guest.defer(partial(self._unless_done, method), *args, **kwargs)
            return None
        if not self._direct:
            self._direct = True
            self._guest.refuse(refusal(_MESSAGE, _FIX))
            for earlier, its_args, its_kwargs in self._waiting:
                earlier(*its_args, **its_kwargs)
        return method(*args, **kwargs)

    def _unless_done(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not self._direct:
            method(*args, **kwargs)


@contextmanager
def metrics_deferred(module: nn.Module, guest: GuestStep) -> Iterator[None]:
    with ExitStack() as stack:
        for metric in {id(each): each for each in _outermost(module)}.values():
            stack.enter_context(overriding(vars(metric), **DeferredMetric(metric, guest).methods()))
        yield
