"""torchmetrics inside the step. A metric keeps its state in Python, so it is updated after each call."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from ..graphs.nesting import map_tensors
from ..purity._torch import has_forward_hooks
from ..purity.places import is_plumbing
from .postponed import Postponed, uncompiled

_NEEDED = (
    "This line needs a torchmetrics value or reset inside the step, and a metric's state lives in Python.",
    "Update it on a line of its own, `self.metric(x, y)`, and log the object: `self.log(name, self.metric)`.",
)
_ANY_MODULE = frozenset(dir(nn.Module())) - {"forward", "__dict__"}
# By a metric's id, while a step runs. Nothing is kept in the metric, which the step may copy.
_steps: dict[int, "_MetricsOfStep"] = {}


def stock_metrics(module: nn.Module) -> list[nn.Module]:
    """Those whose update depends on nothing but its arguments. Wrappers may draw numbers or run a network."""

    def is_stock(part: nn.Module) -> bool:
        home = type(part).__module__
        return (
            isinstance(part, Metric | MetricCollection)
            and home.startswith("torchmetrics.")
            and not home.startswith("torchmetrics.wrappers.")
            and not has_forward_hooks(part)
        )

    return [each for each in module.modules() if all(map(is_stock, each.modules()))]


def is_postponed(value: object) -> bool:
    return id(value) in _steps


@contextmanager
def updates_postponed(metrics: list[nn.Module], postponed: Postponed) -> Iterator[None]:
    step = _MetricsOfStep(metrics, postponed)
    try:
        yield
    finally:
        step.release()


class _MetricsOfStep:
    """Each metric has a subclass that tells of any look at its state, until the first such look."""

    def __init__(self, metrics: list[nn.Module], postponed: Postponed) -> None:
        self._classes: list[tuple[nn.Module, type]] = [(each, type(each)) for each in metrics]
        self._postponed = postponed
        postponed.before_catching_up = self.release
        for metric, kind in self._classes:
            _steps[id(metric)] = self
            object.__setattr__(metric, "__class__", _telling(kind))

    def release(self) -> None:
        classes, self._classes = self._classes, []
        for metric, kind in classes:
            object.__setattr__(metric, "__class__", kind)
            del _steps[id(metric)]

    def catch_up(self) -> None:
        self._postponed.catch_up(*_NEEDED)

    @uncompiled
    def call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._classes and (name == "update" or _drops_result(sys._getframe(1))):
            args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            return self._postponed.add(method, *args, **kwargs)
        self.catch_up()
        return method(*args, **kwargs)


@cache
def _telling(kind: Any) -> type:
    @uncompiled
    def attribute(metric: nn.Module, name: str) -> Any:
        if name in ("update", "forward"):
            return partial(_steps[id(metric)].call, name, object.__getattribute__(metric, name))
        if name not in _ANY_MODULE:
            _steps[id(metric)].catch_up()
        return kind if name == "__class__" else object.__getattribute__(metric, name)

    def assign(metric: nn.Module, name: str, value: object) -> None:
        _steps[id(metric)].catch_up()
        setattr(metric, name, value)

    # `parameters()` hashes each module, and a metric's own hash reads its state.
    members = {"__getattribute__": attribute, "__setattr__": assign, "__hash__": object.__hash__}
    return type(kind)(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def _drops_result(frame: FrameType | None) -> bool:
    """Whether the call that the frame is making is a statement of its own."""
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and _pops_after(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _pops_after(code: CodeType, offset: int) -> bool:
    return next(each for each in dis.get_instructions(code) if each.offset > offset).opname == "POP_TOP"
