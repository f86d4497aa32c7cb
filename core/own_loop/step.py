"""One function that `graphed` was given: what it trains, and where, is learnt from its calls."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..config.parameters import parameters_of
from ..config.schema import Graph
from ..control.enclosing import Enclosing
from ..control.guest import GuestStep
from ..control.run_control import RunControl
from ..graphs.nesting import Constant, constants, flatten
from ..protocol.codes import finding
from ..purity.snapshot import Snapshot
from ..purity.subject import Subject
from ..stepping.following import unfollowed
from ..stepping.route import Way
from .inside import running
from .run import Run, Steering

T = TypeVar("T")

MOST_REBUILDS = 16
_STATEFUL = (nn.Module, Optimizer, GradScaler, LRScheduler, FunctionType)


class _Self(Constant):
    """The object whose method is graphed, as an argument that a graph may be keyed on."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Self) and other.value is self.value


class Stats:
    """How the calls of a graphed function have run."""

    def __init__(self, current: Callable[[], Counter[str]]) -> None:
        self._current = current
        self.earlier: Counter[str] = Counter()

    def _count(self, way: str) -> int:
        return self.earlier[way] + self._current()[way]

    sealed = property(lambda self: self._count("sealed"))
    followed = property(lambda self: self._count("followed"))
    eager = property(lambda self: self._count("eager"))
    calls = property(lambda self: self.sealed + self.followed + self.eager)

    def __repr__(self) -> str:
        return (
            f"Stats(calls={self.calls}, sealed={self.sealed}, followed={self.followed}, eager={self.eager})"
        )


class OwnStep:
    def __init__(self, fn: Callable[..., Any], optimizers: Sequence[Optimizer], settings: Graph) -> None:
        self._fn, self._optimizers, self._settings = fn, optimizers, settings
        self._is_method = isinstance(fn, FunctionType) and [*parameters_of(fn)][:1] == ["self"]
        self._passed: dict[int, object] = {}  # modules and the like among the arguments
        self._guest: GuestStep | None = None
        self._outdated = True
        self._form: object = None  # of the last arguments that were looked through
        self._rebuilds = 0
        self.stats = Stats(lambda: self._guest.step.counts if self._guest else Counter())
        self._outside_watch = Steering(RunControl(None))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if running.guest is not None:  # part of another graphed function's graph
            return self._fn(*args, **kwargs)
        if self._is_method and args:
            args = (_Self(args[0]), *args[1:])
        steering, script = Run.current or self._outside_watch, Enclosing.script
        guest = self._guest
        if guest is None or self._outdated:
            with unfollowed(ops=0):
                guest = self._guest = self._build(args, kwargs, (script or steering).control)
        # Outside `watch`, rows would serve only to meet other ranks.
        guest.reports = script is not None or steering is not self._outside_watch or guest.peers.size > 1
        if script is None and (guest.reports or guest.run is not steering.control):
            steering.before(guest)
        device = guest.subject.device.type
        # An `autocast` inside the step takes its defaults from the last two.
        kind = (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device),
            torch.get_autocast_dtype(device),
            torch.is_autocast_cache_enabled(),
        )
        if script is None:
            result = guest(args, kwargs, kind)
        else:
            with script.calling(guest):
                result = guest(args, kwargs, kind)
        # The first call with any new argument runs its Python.
        if guest.step.route.way is not Way.SEALED and guest.step.form is not self._form:
            self._form = guest.step.form
            self._notice_new(guest, args, kwargs)
        return result

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        running.guest = self._guest
        try:
            return self._fn(*(each.value if isinstance(each, _Self) else each for each in args), **kwargs)
        finally:
            running.guest = None

    def _new_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[object]:
        for each in constants(flatten((args, kwargs))[1]):
            value = each.value if isinstance(each, _Self) else each
            if isinstance(each, (_Self, *_STATEFUL)) and id(value) not in self._passed:
                yield value

    def _notice_new(self, guest: GuestStep, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (new := list(self._new_in(args, kwargs))):
            return
        if self._rebuilds < MOST_REBUILDS:
            self._passed.update((id(each), each) for each in new)
            self._outdated = True
        else:
            message = "The step keeps being given new modules or functions, and a graph is tied to one set."
            guest.step.report(finding("unsupported", message, fix="Make them once, outside the loop."))

    def _build(self, args: tuple[Any, ...], kwargs: dict[str, Any], run: RunControl) -> GuestStep:
        self._passed.update((id(each), each) for each in list(self._new_in(args, kwargs)))
        roots = (self._fn, *self._passed.values())
        snapshot = Snapshot(Subject(torch.device("cpu"), roots), glance=True)
        reached = [*self._optimizers, *roots, *(value for _, value in snapshot.bindings())]
        reached += [one for each in reached if type(each) is tuple for one in each]
        tensors = [
            group["params"][0] for each in self._optimizers for group in each.param_groups if group["params"]
        ]
        tensors += [
            *flatten((args, kwargs))[0],
            *(held.tensor for held in snapshot.inventory.tensors.values()),
        ]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        if (old := self._guest) is not None:
            old.run.dismiss(old)
            self.stats.earlier += old.step.counts
            self._rebuilds += 1
        self._outdated = False
        return GuestStep(
            self._call,
            Subject(device, roots, _of_type(Optimizer, reached), placed_by_user=True),
            self._settings,
            run,
            scalers=_of_type(GradScaler, reached),
        )


def _of_type(kind: type[T], things: Sequence[Any]) -> tuple[T, ...]:
    return tuple({id(each): each for each in things if issubclass(type(each), kind)}.values())
