"""torchmetrics inside the step. A metric keeps its state in Python, so it is updated after each call."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from ..graphs.nesting import map_tensors
from ..purity._torch import has_forward_hooks
from ..purity.names import nested_in
from ..purity.places import author_of_class
from ..purity.sealing.bytecode import Chain, read
from .callers import drops_result, may_catch
from .postponed import Postponed, default_dtype, uncompiled

_NEEDED = (
    "This line needs a torchmetrics value or reset inside the step, and a metric's state lives in Python.",
    "Update it on a line of its own, `self.metric(x, y)`, and log the object: `self.log(name, self.metric)`.",
)
_TRIED = (
    "This line updates a torchmetrics metric inside a `try`, which must see the update's errors.",
    "Move the update out of the `try`.",
)
_ANY_MODULE = frozenset(dir(nn.Module())) - {"forward", "__dict__", "__reduce_ex__"}
# By a metric's id, while a step runs. Nothing is kept in the metric, which the step may copy.
_steps: dict[int, "_MetricsOfStep"] = {}


def stock_metrics(module: nn.Module) -> list[nn.Module]:
    """Those whose update depends on nothing but its arguments. Wrappers may draw numbers or run a network."""
    compared = set(_named_beside_type(type(module)))

    def is_stock(part: nn.Module) -> bool:
        home = type(part).__module__
        return (
            isinstance(part, Metric | MetricCollection)
            and home.startswith("torchmetrics.")
            and not home.startswith("torchmetrics.wrappers.")
            and not has_forward_hooks(part)
            and all(map(_is_stock_code, filter(callable, vars(part).values())))
            and type(part).__name__ not in compared
        )

    return [each for each in module.modules() if all(map(is_stock, each.modules()))]


def _is_stock_code(fn: object) -> bool:
    fn = fn.__func__ if isinstance(fn, MethodType) else fn
    if isinstance(fn, FunctionType):
        return fn.__globals__.get("__name__", "").startswith("torchmetrics.")
    return isinstance(fn, BuiltinFunctionType)


def _named_beside_type(kind: type) -> Iterator[str]:
    """As in `type(metric) is MeanMetric`, which would see the subclass that a metric has in a step."""
    members = (
        each for base in kind.__mro__ if author_of_class(base) == "user" for each in vars(base).values()
    )
    methods = (inspect.unwrap(each) for each in members if isinstance(each, FunctionType))
    for outer in (each.__code__ for each in methods if isinstance(each, FunctionType)):
        for code in (outer, *nested_in(outer)):
            for line in read(code).lines.values() if "type" in code.co_names else ():
                if Chain("global", "type") in line.chains:
                    yield from line.names()


def is_postponed(value: object) -> bool:
    return id(value) in _steps


@contextmanager
def updates_postponed(metrics: list[nn.Module], postponed: Postponed, device_type: str) -> Iterator[None]:
    step = _MetricsOfStep(metrics, postponed, device_type)
    try:
        yield
    finally:
        step.release()


class _MetricsOfStep:
    """Each metric has a subclass that tells of any look at its state, until the first such look."""

    def __init__(self, metrics: list[nn.Module], postponed: Postponed, device_type: str) -> None:
        self._classes: list[tuple[nn.Module, type]] = [(each, type(each)) for each in metrics]
        self._postponed, self._device_type = postponed, device_type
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
        if not self._classes:
            pass
        elif name != "update" and not drops_result(sys._getframe(1)):
            self.catch_up()
        elif may_catch(sys._getframe(1)):
            self._postponed.catch_up(*_TRIED)
        else:
            args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            later = partial(_call_in, _Precision.now(self._device_type), method)
            return self._postponed.add(later, *args, **kwargs)
        return method(*args, **kwargs)


class _Precision(NamedTuple):
    device_type: str
    autocasts: bool
    cast: torch.dtype
    default: torch.dtype

    @staticmethod
    def now(device_type: str) -> "_Precision":
        autocasts, cast = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        return _Precision(device_type, autocasts, cast, torch.get_default_dtype())


def _call_in(then: _Precision, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if then == _Precision.now(then.device_type):
        return method(*args, **kwargs)
    with torch.autocast(then.device_type, then.cast, then.autocasts), default_dtype(then.default):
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
