"""A call that no recording has: it runs at once, or is recorded, or runs after the pending ones."""

import sys
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch import Tensor

from ..doctor import rules
from ..doctor.rules import Verdict
from ..stepping.following import active
from . import _torch, causes
from .calls import recorder
from .calls.arguments import tensors_of
from .calls.context import UNUSUAL, context_reader
from .calls.handles import Handle
from .calls.host_indices import with_device_indices
from .calls.independence import is_independent, is_used, needs_no_launch
from .calls.kinds import DATA, NUMBER_READS, READ_ONLY, SET_DATA, VIEWS, CallKind, is_slicing, name_of
from .calls.looping import starts_another_round
from .calls.matching import MISS
from .calls.stretch import Stretch
from .calls.uploads import Uploads
from .launching import interior
from .launching.printing import PRINTS, as_plainly_printed
from .launching.sharing import DATA_REPLACED
from .matcher import Matcher
from .stretch_runner import StretchRunner

MOST_CALLS = 20_000  # in one stretch
MOST_NEW = 50_000  # recorded calls between a follower's entry and its exit; more run eagerly
_LISTENS = 2


class Misses:
    def __init__(
        self, stretch: Stretch, matcher: Matcher, runner: StretchRunner, uploads: Uploads | None
    ) -> None:
        self._stretch, self._matcher, self._runner, self._uploads = stretch, matcher, runner, uploads
        self._context = context_reader(stretch.device)
        self.recorded = self.recorded_before = 0  # calls: in all, and before that entry

    def __call__(
        self, func: Any, kind: CallKind | None, args: Any, kwargs: dict[str, Any], listened: bool
    ) -> Any:
        stretch = self._stretch
        was_disturbed, stretch.disturbed = stretch.disturbed, True
        if self._uploads:
            self._uploads.before_use()
        if kind is CallKind.BACKWARD:
            return self._backward(func, args, kwargs)
        if func is Tensor.__getitem__ and (moved := self._with_device_indices(args)):
            result = self._matcher.match(func, moved, kwargs)
            return self(func, kind, moved, kwargs, listened) if result is MISS else result
        tensors = tensors_of(args, kwargs)
        own = any(type(each) is Handle for each in tensors) or (
            stretch.real and any(stretch.slot_of(each) is not None for each in tensors)
        )
        if not own and needs_no_launch(stretch, func, kind, args, kwargs, tensors):
            args = self._for_reading(func, args)
            self._runner.store.events += func == DATA
            result = func(*args, **kwargs)
            if stretch.views is not None and func != DATA and (func in VIEWS or is_slicing(func, args)):
                stretch.views.append((func, args, kwargs, result))
                stretch.disturbed = was_disturbed
            return result
        if kind is CallKind.HOOK:
            # On a write in place, torch cannot move a retained gradient off a node with several outputs.
            used = own and (func is Tensor.retain_grad or is_used(stretch, args[0]))
            self._runner.split(name_of(func), causes.HOOK, causes.HISTORY_WANTED if used else None)
            self._runner.sharing.used({id(args[0])})
            self._runner.store.events += 1
            return interior.add_hook(func, *args, **kwargs)
        context = self._context()
        if kind is None and not stretch.call.depth:
            self._matcher.start()
        if kind is CallKind.READ:
            new: Any = rules.READ
        elif kind is not None or context[UNUSUAL]:
            new = recorder.HOST_EFFECT if kind else causes.UNUSUAL_CONTEXT
        else:
            new = recorder.describe(func, args, kwargs, context, self._stretch.device)
        verdict = new if isinstance(new, Verdict) else recorder.refusal(stretch, new)
        if verdict is None and stretch.call.depth and self._ends_before(new):
            self._runner.cut()
            result = self._matcher.match(func, args, kwargs)
            return self(func, kind, args, kwargs, True) if result is MISS else result
        has_room = self.recorded - self.recorded_before < MOST_NEW
        if verdict is None and sys.getprofile() is None and has_room:
            return self._record(new, own, listened)
        if verdict is None:
            self._runner.cut(eager=causes.PROFILED if has_room else causes.TOO_MANY_NEW)
            return self._run(func, args, kwargs, tensors)
        if not own and func in READ_ONLY and is_independent(stretch, tensors):
            return self._run(func, args, kwargs, tensors)
        pending, start = stretch.call.depth, perf_counter()
        replaces = func == SET_DATA
        self._runner.cut(DATA_REPLACED if replaces and own and is_used(stretch, args[0]) else None)
        if replaces:
            self._runner.sharing.data_replaced(args[0])
        args = self._for_reading(func, args)
        try:
            if kind is None:
                return self._run(func, args, kwargs, tensors)
            if kind is not CallKind.READ:
                self._runner.count_eager(tensors, ops=0)
            return func(*args, **kwargs)
        finally:
            if pending or verdict.code == "dynamic-shape":
                self._runner.costs.split(name_of(func), verdict, perf_counter() - start)

    def _for_reading(self, func: Any, args: Any) -> Any:
        if func in NUMBER_READS or (func is Tensor.__format__ and not args[0].dim()):
            return self._runner.early.on_host(args[0]), *args[1:]
        if func in PRINTS and not self._context()[UNUSUAL]:
            with _torch.no_function_modes(), suppress(RuntimeError):  # a view's `grad_fn` can be invalid
                return as_plainly_printed(args[0]), *args[1:]
        return args

    def _with_device_indices(self, args: Any) -> Any:
        uploads, device = self._uploads, self._stretch.device
        with _torch.no_function_modes():
            return with_device_indices(
                args, device, lambda index: uploads(Tensor.to, (index, device), {}) if uploads else index
            )

    def _ends_before(self, new: recorder.NewCall) -> bool:
        stretch = self._stretch
        if stretch.call.depth >= MOST_CALLS or stretch.draws.broken():
            return True
        if stretch.views is not None:  # inside a module, whose door has asked
            return False
        if starts_another_round(stretch, new):
            return True
        if rejoins := self._matcher.rejoining.before_call(stretch.call, new):
            stretch.call.ends_before = (new.func, *stretch.call.ends_before[:3])
        return rejoins

    def _record(self, new: recorder.NewCall, own: bool, listened: bool) -> Any:
        stretch = self._stretch
        if stretch.call.depth and not stretch.real:
            stretch.call.listens = 0 if listened else _LISTENS  # what came since that call went unheard
            with _torch.no_function_modes():
                self._runner.become_real()
        self._runner.interrupt()
        self.recorded += 1
        if not stretch.call.depth:
            self._matcher.openers.add(new.func)
        try:
            result, verdict = recorder.record(stretch, new)
        except BaseException:
            self._runner.cut()
            raise
        if verdict is None:
            self._runner.store.eager_ops += stretch.call.ops * (3 if stretch.call.learns else 1)
        elif own or new.func not in READ_ONLY or not is_independent(stretch, new.tensors):
            self._runner.cut()
            self._runner.count_eager(new.tensors)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self._runner.count_eager(tensors)
        return func(*args, **kwargs)

    def _backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        runner = self._runner
        graphs, outer, active.follower = runner.store.graphs, active.follower, None
        try:
            return runner.backward(func, args, kwargs)
        finally:
            active.follower = outer
            runner.interrupted |= graphs != runner.store.graphs
