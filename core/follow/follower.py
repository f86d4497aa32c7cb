"""The follower: a function mode that answers the calls it knows with handles, and launches them as graphs."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..doctor import rules
from ..doctor.rules import Verdict
from ..stepping.following import active
from ..stepping.optimizers import GraphedOptimizer
from . import _torch, causes
from .calls import handles, recorder, wrappers
from .calls.arguments import tensors_of
from .calls.context import (
    AUTOCAST,
    GRAD,
    STREAM,
    UNUSUAL,
    context_reader,
)
from .calls.handles import Handle
from .calls.host_indices import with_device_indices
from .calls.independence import is_independent, is_plain_view, is_simple_host_call, is_used, needs_no_launch
from .calls.kinds import (
    DATA,
    FLAG_SETTERS,
    KINDS,
    NUMBER_READS,
    READ_ONLY,
    VIEWS,
    CallKind,
    is_slicing,
    name_of,
)
from .calls.listening import UnseenListener
from .calls.matching import ALONE, MISS
from .calls.recording import RecordedCall
from .calls.rejoining import Rejoining
from .calls.stretch import Stretch
from .calls.uploads import UPLOADS, Uploads
from .costs import Costs
from .launching import interior
from .launching.store import GraphStore
from .launching.updates import Updates
from .stretch_runner import StretchRunner

MOST_CALLS = 20_000  # in one stretch
MOST_RECORDED = 200_000  # calls in all; then the recordings start over
MOST_NEW = 50_000  # recorded calls between one entry and its exit; more run eagerly
_LISTENS = 2

_QUERY, _AUTOGRAD_QUERY, _GRAD = CallKind.QUERY, CallKind.AUTOGRAD_QUERY, CallKind.GRAD
_BACKWARD, _READ = CallKind.BACKWARD, CallKind.READ


class Follower(TorchFunctionMode):
    """Enter it around each step, on one thread at a time. When it is left, every tensor is real."""

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        super().__init__()
        self.device = device
        self.store, self.costs = GraphStore(device, stream), Costs()
        self._updates, self._uploads = Updates(self.store), Uploads(device) if device.type == "cuda" else None
        self.met_compiled = False
        self.recorded = 0  # calls
        self.interrupted = False  # it has recorded or captured since this was reset
        self.lock = threading.RLock()
        self.context = context_reader(device)
        self._roots: dict[Hashable, RecordedCall] = {}
        self._openers: set[Any] = set()  # functions that a recording begins with
        self._rejoining = Rejoining()
        self._recorded_before = 0  # the last entry
        self.stretch = Stretch(RecordedCall(), device)
        self._listener = UnseenListener(self.stretch, self._heard)
        self._runner = StretchRunner(self.stretch, self.store, self.costs, self._captured)
        self._sharing, self._early = self._runner.sharing, self._runner.early
        self.on_capture: Callable[[float], None] = lambda seconds: None

    def __enter__(self) -> Self:
        wrappers.install()
        handles.launchers.append(self._launch_for)
        self._outer, active.follower, self._recorded_before = active.follower, self, self.recorded
        _torch.insert_mode(self, 0)
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        _torch.remove_mode(self)
        try:
            if self.stretch.call.depth or self._listener.on:
                with self.lock:
                    self._listener.stop()
                    self._cut(eager="" if kind else None, leaves=True)
        finally:
            active.follower = self._outer
            handles.launchers.remove(self._launch_for)
            wrappers.uninstall()
            self._sharing.forget()
            self.store.events += 1
            self.costs.step_done(timed=not self.interrupted)
        if self.recorded > MOST_RECORDED or self.store.is_clogged():
            self.forget()

    def release(self) -> None:
        """Free the graphs and their memory."""
        for plan in self._runner.plans:
            plan.release()
        self.store.release()

    def forget(self) -> None:
        """The recordings too."""
        self.release()
        self._runner.plans, self.recorded = [], 0
        self.record_anew()

    def record_anew(self) -> None:
        """Launch what is pending, and no graph of today's after that."""
        with self.lock:
            self._cut(eager="")
            self.store.unused += self.store.graphs
            self._roots, self._rejoining = {}, Rejoining()
            self.stretch.start(self._root())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, stretch = KINDS.get(func), self.stretch
        if self._uploads and args and type(args[0]) is Tensor and args[0].is_cpu and not self._listener.on:
            if func in UPLOADS and Handle not in types and not args[0].requires_grad:
                stretch.disturbed = True
                return self._uploads(func, args, kwargs or {})
            if (kind is None or kind is _READ) and not kwargs and is_simple_host_call(args):
                stretch.disturbed = True
                return func(*args)
        if kind is None:
            if not self._listener.on:
                with self.lock:
                    result = self._match(func, args, kwargs)
                if result is not MISS:
                    return result
                is_view = func in VIEWS and Handle not in types and not stretch.real and args
                if is_view and stretch.views is None and is_plain_view(func, args[0]):
                    self.store.events += func == DATA
                    return func(*args, **kwargs or {})
        elif kind is _QUERY or kind is _AUTOGRAD_QUERY or kind is _GRAD:
            if kind is _GRAD:
                stretch.disturbed = True
            if Handle not in types:
                return func(*args, **kwargs) if kwargs else func(*args)
            if kind is _QUERY or (kind is _AUTOGRAD_QUERY and not stretch.call.hides_requires_grad):
                with _torch.no_subclasses():
                    return func(*args, **kwargs) if kwargs else func(*args)
        elif func is _torch.ASSERT and args and type(args[0]) is bool:
            return func(*args, **kwargs or {})
        elif not (stretch.call.depth or self._listener.on or Handle in types):
            if func in NUMBER_READS:
                stretch.disturbed = True
                return func(self._early.on_host(args[0]))
            if kind is _READ or func in FLAG_SETTERS:
                stretch.disturbed = True
                self.store.events += kind is not _READ
                return func(*args, **kwargs or {})
        with self.lock:
            listened = self._listener.on and self._listener.stop()
            try:
                if kind is None and listened and (result := self._match(func, args, kwargs)) is not MISS:
                    return result
                return self._unmatched(func, kind, args, kwargs or {}, listened)
            finally:
                if stretch.real:
                    self._listener.start()

    def _match(self, func: Any, args: Any, kwargs: Any) -> Any:
        stretch = self.stretch
        if not (call := stretch.call).depth:
            if func not in self._openers:
                return MISS
            call = self._start()
        if (children := call.children.get(func)) is None or stretch.real:
            return MISS
        context = self.context()
        for child in children:
            result = child.test(args, kwargs, stretch, context)
            if result is not MISS:
                if result is ALONE:
                    stretch.disturbed = True
                    return self._run(func, args, kwargs or {}, tensors_of(args, kwargs))
                if child.unseen_next is not None:
                    self.split(*child.unseen_next)
                elif child.listens:
                    child.listens -= 1
                    self._listener.start()
                return result
        return MISS

    def _start(self) -> RecordedCall:
        stretch = self.stretch
        stretch.call = stretch.root = self._root()
        stretch.clears = 0
        return stretch.call

    def _root(self) -> RecordedCall:
        settings = self._runner.settings = _torch.kernel_settings()
        return self._roots.get(settings) or self._roots.setdefault(settings, RecordedCall())

    def _unmatched(
        self, func: Any, kind: CallKind | None, args: Any, kwargs: dict[str, Any], listened: bool
    ) -> Any:
        stretch = self.stretch
        was_disturbed, stretch.disturbed = stretch.disturbed, True
        if kind is _BACKWARD:
            return self._backward(func, args, kwargs)
        if func is Tensor.__getitem__ and (moved := self._with_device_indices(args)):
            result = self._match(func, moved, kwargs)
            return self._unmatched(func, kind, moved, kwargs, listened) if result is MISS else result
        tensors = tensors_of(args, kwargs)
        own = any(type(each) is Handle for each in tensors) or (
            stretch.real and any(stretch.slot_of(each) is not None for each in tensors)
        )
        if not own and needs_no_launch(stretch, func, kind, args, kwargs, tensors):
            if func in NUMBER_READS:
                args = (self._early.on_host(args[0]),)
            self.store.events += func == DATA
            result = func(*args, **kwargs)
            if stretch.views is not None and func != DATA and (func in VIEWS or is_slicing(func, args)):
                stretch.views.append((func, args, kwargs, result))
                stretch.disturbed = was_disturbed
            return result
        if kind is CallKind.HOOK:
            # On a write in place, torch cannot move a retained gradient off a node with several outputs.
            used = own and (func is Tensor.retain_grad or is_used(stretch, args[0]))
            self.split(name_of(func), causes.HOOK, causes.HISTORY_WANTED if used else None)
            self._sharing.used({id(args[0])})
            self.store.events += 1
            return interior.add_hook(func, *args, **kwargs)
        context = self.context()
        if context[STREAM] and self._uploads:
            self._uploads.other_stream_met()
        if kind is None and not stretch.call.depth:
            self._start()
        if kind is CallKind.READ:
            new: Any = rules.READ
        elif kind is not None or context[UNUSUAL]:
            new = recorder.HOST_EFFECT if kind else causes.UNUSUAL_CONTEXT
        else:
            new = recorder.describe(func, args, kwargs, context, self.device)
        verdict = new if isinstance(new, Verdict) else recorder.refusal(stretch, new)
        if verdict is None and stretch.call.depth and self._ends_before(new):
            self._cut()
            result = self._match(func, args, kwargs)
            return self._unmatched(func, kind, args, kwargs, True) if result is MISS else result
        has_room = self.recorded - self._recorded_before < MOST_NEW
        if verdict is None and sys.getprofile() is None and has_room:
            return self._record(new, own, listened)
        if verdict is None:
            self._cut(eager=causes.PROFILED if has_room else causes.TOO_MANY_NEW)
            return self._run(func, args, kwargs, tensors)
        if not own and func in READ_ONLY and is_independent(stretch, tensors):
            return self._run(func, args, kwargs, tensors)
        pending, start = stretch.call.depth, perf_counter()
        self._cut()
        if func in NUMBER_READS:
            args = (self._early.on_host(args[0]),)
        try:
            if kind is None:
                return self._run(func, args, kwargs, tensors)
            if kind is not CallKind.READ:
                self._count_eager(tensors, ops=0)
            return func(*args, **kwargs)
        finally:
            if pending or verdict.code == "dynamic-shape":
                self.costs.split(name_of(func), verdict, perf_counter() - start)

    def _with_device_indices(self, args: Any) -> Any:
        uploads, device = self._uploads, self.device
        with _torch.no_function_modes():
            return with_device_indices(
                args, device, lambda index: uploads(Tensor.to, (index, device), {}) if uploads else index
            )

    def _ends_before(self, new: recorder.NewCall) -> bool:
        stretch = self.stretch
        if stretch.call.depth >= MOST_CALLS or stretch.draws.broken():
            return True
        return stretch.views is None and self._rejoining.before_call(stretch.call, new)  # or a door has asked

    def rejoin(self, what: Hashable) -> None:
        """Before a module's call."""
        if self._rejoining.before(self.stretch.call, what):
            self._listener.stop()
            self._cut()

    def _record(self, new: recorder.NewCall, own: bool, listened: bool) -> Any:
        stretch = self.stretch
        if stretch.call.depth and not stretch.real:
            stretch.call.listens = 0 if listened else _LISTENS  # what came since that call went unheard
            with _torch.no_function_modes():
                self._runner.become_real()
        self.interrupted = True
        self.recorded += 1
        if not stretch.call.depth:
            self._openers.add(new.func)
        try:
            result, verdict = recorder.record(stretch, new)
        except BaseException:
            self._cut()
            raise
        if verdict is None:
            self.store.eager_ops += stretch.call.ops * (3 if stretch.call.learns else 1)
        elif own or new.func not in READ_ONLY or not is_independent(stretch, new.tensors):
            self._cut()
            self._count_eager(new.tensors)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self._count_eager(tensors)
        return func(*args, **kwargs)

    def _count_eager(self, tensors: Sequence[Tensor], ops: int = 1) -> None:
        context = self.context()
        with _torch.no_function_modes():
            learning = [each for each in tensors if each.requires_grad] if context[GRAD] else []
        self.store.eager_ops += 3 * ops if learning else ops  # backward takes about two ops for each
        self.store.events += 1
        self._sharing.used(set(map(id, learning)))
        if context[AUTOCAST]:
            self._sharing.note_cast(learning)

    def _backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        graphs, outer, active.follower = self.store.graphs, active.follower, None
        try:
            return self._runner.backward(func, args, kwargs)
        finally:
            active.follower = outer
            self.interrupted |= graphs != self.store.graphs

    def split(self, name: str, verdict: Verdict, eager: str | None = None) -> None:
        """Launch what is pending, and charge the user's line with it."""
        if self.stretch.call.depth:
            start = perf_counter()
            self._cut(eager=eager)
            self.costs.split(name, verdict, perf_counter() - start)

    @contextmanager
    def aside(self, what: str = "", name: str = "", ops: int = 0) -> Iterator[None]:
        """Launch what is pending, and leave the mode for a while, for work worth `ops` eager ops."""
        on_stack = _torch.is_on_stack(self)
        with self.lock:
            self._listener.stop()
            self.split(name, causes.ASIDE[what]) if what else self._cut()
        self.store.eager_ops += 3 if what else ops
        self.store.events += bool(what or ops)
        self.stretch.disturbed = True
        if what:
            self.met_compiled |= what == "compiled"
            self._sharing.used_unseen()
        place = _torch.remove_mode(self) if on_stack else 0
        outer, active.follower = active.follower, None
        try:
            yield
        finally:
            active.follower = outer
            if on_stack:
                _torch.insert_mode(self, place)

    def update(self, optimizer: GraphedOptimizer, attempt: Callable[[], None]) -> None:
        stretch, store = self.stretch, self.store
        if stretch.call.depth or self._listener.on:
            with self.lock:
                self._listener.stop()
                self._cut()
        store.eager_ops += 2  # a GPU launches a fused update and its count
        store.events += 1
        stretch.disturbed, graphs = True, store.graphs
        outer, active.follower = active.follower, None
        try:
            with _torch.no_function_modes():
                if not self._updates.as_graphs or self.context()[UNUSUAL]:
                    attempt()
                elif (written := self._updates.run(optimizer, attempt)) is not None:
                    self._early.passed(written)
        finally:
            active.follower = outer
        self.interrupted |= graphs != store.graphs

    def ready_stretch(self) -> Stretch | None:
        """The stretch, if its next calls would only be matched."""
        stretch = self.stretch
        if not stretch.call.depth:
            self._start()
        return None if stretch.real or self._listener.on or stretch.call.hides_requires_grad else stretch

    def casts_cleared(self) -> None:
        stretch = self.stretch
        stretch.clears += stretch.call.depth > 0
        self._sharing.casts_cleared()

    def _launch_for(self, handle: Tensor) -> None:
        """Something that the mode does not see uses a handle: another thread, or C++."""
        with self.lock:
            stretch = self.stretch
            if not stretch.real and stretch.slot_of(handle) is not None:
                stretch.call.unseen_next = "a call", causes.UNSEEN
                self._cut(eager="")

    def _cut(self, eager: str | None = None, *, backward: bool = False, leaves: bool = False) -> None:
        """End the stretch. `eager` is why it must not be a graph this time; it may be empty."""
        if self.stretch.call.depth:
            with _torch.no_function_modes():
                self._runner.end(eager, backward, leaves)

    def _captured(self, seconds: float) -> None:
        self.interrupted = True
        self.on_capture(seconds)

    def _heard(self, name: str) -> None:
        with self.lock:
            self.stretch.call.unseen_next = cause = causes.unseen(name)
            self.split(*cause)
