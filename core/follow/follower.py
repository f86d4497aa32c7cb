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
from ..graphs.undo import storage_id
from ..stepping.following import active
from ..stepping.optimizers import GraphedOptimizer
from . import _torch, causes
from .calls import handles, recorder, wrappers
from .calls.arguments import tensors_of
from .calls.context import (
    AUTOCAST,
    GRAD,
    UNUSUAL,
    context_reader,
)
from .calls.handles import Handle
from .calls.kinds import DATA, KINDS, NUMBER_READS, READ_ONLY, VIEWS, CallKind, is_slicing, name_of
from .calls.listening import UnseenListener
from .calls.matching import MISS, PLAIN
from .calls.observing import is_dense
from .calls.recording import RecordedCall
from .calls.stretch import Stretch
from .costs import Costs
from .launching import interior
from .launching.early_reads import EarlyReads
from .launching.plans import remember_memory
from .launching.sharing import SECOND_ORDER, Sharing
from .launching.store import GraphStore
from .launching.updates import Updates
from .stretch_runner import StretchRunner, as_recorded

MOST_CALLS = 20_000  # in one stretch
MOST_RECORDED = 200_000  # calls in all; then the recordings start over
_LISTENS = 2

_QUERY, _AUTOGRAD_QUERY, _GRAD = CallKind.QUERY, CallKind.AUTOGRAD_QUERY, CallKind.GRAD


class Follower(TorchFunctionMode):
    """Enter it around each step, on one thread at a time. When it is left, every tensor is real."""

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        super().__init__()
        self.device = device
        self.store, self.costs = GraphStore(device, stream), Costs()
        self._updates = Updates(self.store)
        self.met_compiled = False
        self.recorded = 0  # calls
        self.interrupted = False  # it has recorded or captured since this was reset
        self.lock = threading.RLock()
        self.context = context_reader(device)
        self._roots: dict[Hashable, RecordedCall] = {}
        self._settings: Hashable = None
        self.stretch = Stretch(self._root(), device)
        self._sharing, self._early = Sharing(), EarlyReads(self.store)
        self._listener = UnseenListener(self.stretch, self._heard)
        self._runner = StretchRunner(self.store, self.costs, self._sharing, self._early, self._captured)
        self.on_capture: Callable[[float], None] = lambda seconds: None

    def __enter__(self) -> Self:
        wrappers.install()
        handles.launchers.append(self._launch_for)
        self._outer, active.follower = active.follower, self
        _torch.insert_mode(self, 0)
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        _torch.remove_mode(self)
        try:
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
        if self.recorded > MOST_RECORDED or (self.store.unused and not self.store.has_room()):
            self.forget()

    def release(self) -> None:
        """Free the graphs and their memory."""
        for plan in self._runner.plans:
            plan.release()
        self.store.release()

    def forget(self) -> None:
        """The recordings too."""
        self.release()
        self._roots, self._runner.plans, self.recorded = {}, [], 0
        self.stretch.start(self._root())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = KINDS.get(func)
        if kind is None:
            if not self._listener.on:
                with self.lock:
                    result = self._match(func, args, kwargs)
                if result is not MISS:
                    return result
        elif kind is _QUERY or kind is _AUTOGRAD_QUERY or kind is _GRAD:
            if kind is _GRAD:
                self.stretch.disturbed = True
            if Handle not in types:
                return func(*args, **kwargs) if kwargs else func(*args)
            if kind is _QUERY or (kind is _AUTOGRAD_QUERY and not self.stretch.call.hides_requires_grad):
                with _torch.no_subclasses():
                    return func(*args, **kwargs) if kwargs else func(*args)
        with self.lock:
            listened = self._listener.stop()
            try:
                if kind is None and listened and (result := self._match(func, args, kwargs)) is not MISS:
                    return result
                return self._unmatched(func, kind, args, kwargs or {}, listened)
            finally:
                if self.stretch.real:
                    self._listener.start()

    def _match(self, func: Any, args: Any, kwargs: Any) -> Any:
        stretch = self.stretch
        call = stretch.call if stretch.call.depth else self._start()
        if (children := call.children.get(func)) is None or stretch.real:
            return MISS
        context = self.context()
        for child in children:
            result = child.test(args, kwargs, stretch, context)
            if result is not MISS:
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
        settings = self._settings = _torch.kernel_settings()
        return self._roots.get(settings) or self._roots.setdefault(settings, RecordedCall())

    def _unmatched(
        self, func: Any, kind: CallKind | None, args: Any, kwargs: dict[str, Any], listened: bool
    ) -> Any:
        stretch = self.stretch
        was_disturbed, stretch.disturbed = stretch.disturbed, True
        if kind is CallKind.BACKWARD:
            return self._backward(func, args, kwargs)
        tensors = tensors_of(args, kwargs)
        own = any(type(each) is Handle for each in tensors) or (
            stretch.real and any(stretch.slot_of(each) is not None for each in tensors)
        )
        if not own and self._needs_no_launch(func, kind, args, kwargs, tensors):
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
            used = own and (func is Tensor.retain_grad or self._is_used(args[0]))
            self.split(name_of(func), causes.HOOK, causes.HISTORY_WANTED if used else None)
            self._sharing.used({id(args[0])})
            return interior.add_hook(func, *args, **kwargs)
        context = self.context()
        if kind is CallKind.READ:
            new: Any = rules.READ
        elif kind is not None or context[UNUSUAL]:
            new = recorder.HOST_EFFECT if kind else causes.UNUSUAL_CONTEXT
        else:
            new = recorder.describe(func, args, kwargs, context, self.device)
        verdict = new if isinstance(new, Verdict) else recorder.refusal(stretch, new)
        if (
            verdict is None
            and stretch.call.depth
            and (stretch.call.depth >= MOST_CALLS or stretch.draws.broken())
        ):
            self._cut()
            result = self._match(func, args, kwargs)
            return self._unmatched(func, kind, args, kwargs, True) if result is MISS else result
        if verdict is None and sys.getprofile() is None:
            return self._record(new, own, listened)
        if verdict is None:
            self._cut(eager=causes.PROFILED)
            return self._run(func, args, kwargs, tensors)
        if not own and func in READ_ONLY and self._is_independent(tensors):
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

    def _needs_no_launch(
        self, func: Any, kind: CallKind | None, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> bool:
        """For a call on real tensors only."""
        if kind is CallKind.READ:
            return self._is_independent(tensors)
        if func in VIEWS or is_slicing(func, args):
            return (
                not (args[0].requires_grad and torch.is_grad_enabled())
                or func == DATA
                or name_of(func) == "detach"
            )
        if self.device.type == "cpu" or any(each.device.type != "cpu" for each in tensors):
            return False
        target = kwargs.get("device") or _torch.default_device()
        return bool(tensors) or target is None or torch.device(target).type == "cpu"

    def _is_independent(self, tensors: list[Tensor]) -> bool:
        """Whether a call that only reads these may run ahead of the pending ones."""
        stretch = self.stretch
        if not stretch.call.depth:
            return True
        if not all(type(each) in PLAIN and is_dense(each) for each in tensors):
            return False
        written = {storage_id(stretch.outside[at]) for at in stretch.call.written_outside}
        return written.isdisjoint(map(storage_id, tensors))

    def _is_used(self, tensor: Tensor) -> bool:
        """By a pending call, or through another view of its memory."""
        last, slot = self.stretch.call, self.stretch.slot_of(tensor)
        return slot is not None and any(slot in call.sources for call in last.path())

    def _record(self, new: recorder.NewCall, own: bool, listened: bool) -> Any:
        stretch = self.stretch
        if stretch.call.depth and not stretch.real:
            stretch.call.listens = 0 if listened else _LISTENS  # what came since that call went unheard
            self._become_real()
        self.interrupted = True
        self.recorded += 1
        try:
            result, verdict = recorder.record(stretch, new)
        except BaseException:
            self._cut()
            raise
        if verdict is None:
            self.store.eager_ops += stretch.call.ops * (3 if stretch.call.learns else 1)
        elif own or new.func not in READ_ONLY or not self._is_independent(new.tensors):
            self._cut()
            self._count_eager(new.tensors)
        return result

    def _become_real(self) -> None:
        stretch = self.stretch
        live = stretch.live()
        try:
            with _torch.no_function_modes(), as_recorded(self.context(), stretch.call.context, self.device):
                results = stretch.run_eagerly(live)
        except BaseException:
            stretch.abandon(live)
            stretch.start(stretch.root)
            raise
        self.store.eager_ops += sum(call.ops * (3 if call.learns else 1) for call in stretch.call.path())
        self.store.events += 1
        stretch.real, stretch.handles = True, {}
        for slot, tensor in results.items():
            stretch.note_result(tensor, slot)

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
        inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        again = bool(kwargs.get("create_graph"))
        asked = any(self.stretch.slot_of(each) is not None for each in tensors_of(inputs))
        self._cut(eager=SECOND_ORDER if again else causes.HISTORY_WANTED if asked else None, backward=True)
        if again:
            self._sharing.differentiated_twice()
        elif not kwargs.get("retain_graph"):
            self._sharing.forget()
        outer, active.follower = active.follower, None
        graphs = self.store.graphs
        try:
            # Handing a few nodes to another thread would take longer than they do.
            with torch.autograd.set_multithreading_enabled(False):
                return interior.differentiate(func, args, kwargs)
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
        self.met_compiled |= what == "compiled"
        place = _torch.remove_mode(self) if on_stack else 0
        outer, active.follower = active.follower, None
        try:
            yield
        finally:
            active.follower = outer
            if on_stack:
                _torch.insert_mode(self, place)

    def update(self, optimizer: GraphedOptimizer, attempt: Callable[[], None]) -> None:
        graphs = self.store.graphs
        with _torch.no_function_modes():
            as_graph = self.device.type == "cuda" and not self.context()[UNUSUAL]
            self._updates.run(optimizer, attempt) if as_graph else attempt()
        self.interrupted |= graphs != self.store.graphs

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
                self._end_stretch(eager, backward, leaves)

    def _end_stretch(self, eager: str | None, backward: bool, leaves: bool) -> None:
        stretch = self.stretch
        last = stretch.call
        try:
            shared = self._sharing.stretch_uses(stretch)
            if stretch.real:
                remember_memory(last, stretch.outside)
                self.store.events += 1
            else:
                live = stretch.live()
                try:
                    with as_recorded(self.context(), stretch.call.context, self.device):
                        eager = eager if eager is not None else shared or last.eager_for
                        if eager is None and _torch.kernel_settings() != self._settings:
                            eager = causes.OTHER_SETTINGS
                        self._runner.run(stretch, live, eager, backward, leaves)
                except BaseException:
                    stretch.abandon(live)
                    raise
            self._sharing.note_cut(stretch)
        finally:
            stretch.start(stretch.root)

    def _captured(self, seconds: float) -> None:
        self.interrupted = True
        self.on_capture(seconds)

    def _heard(self, name: str) -> None:
        with self.lock:
            self.stretch.call.unseen_next = name, causes.UNSEEN
            self.split(name, causes.UNSEEN)
