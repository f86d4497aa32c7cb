"""The follower: a function mode that answers the calls it knows with handles, and launches them as graphs."""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..stepping.following import active
from ..stepping.optimizers import GraphedOptimizer
from . import _torch, causes
from .calls import handles, wrappers
from .calls.arguments import tensors_of
from .calls.context import (
    UNUSUAL,
    context_reader,
)
from .calls.handles import Handle
from .calls.independence import is_host_call, is_plain_view
from .calls.kinds import (
    DATA,
    FLAG_SETTERS,
    HOST_USES,
    KINDS,
    NUMBER_READS,
    VIEWS,
    CallKind,
    is_slicing,
)
from .calls.listening import UnseenListener
from .calls.matching import MISS
from .calls.patched import C_FUNCTIONS, genuine, unpatched
from .calls.recording import RecordedCall
from .calls.stretch import Stretch
from .calls.uploads import UPLOADS, Uploads
from .costs import Costs
from .launching.printing import PRINTS
from .launching.store import GraphStore
from .launching.updates import Updates
from .matcher import Matcher
from .misses import Misses
from .stretch_runner import StretchRunner

MOST_RECORDED = 200_000  # calls in all; then the recordings start over

_QUERY, _AUTOGRAD_QUERY, _GRAD, _READ = CallKind.QUERY, CallKind.AUTOGRAD_QUERY, CallKind.GRAD, CallKind.READ
_INDEX = Tensor.__getitem__


class _Aside:
    def __init__(self, follower: "Follower") -> None:
        self._follower = follower

    def __enter__(self) -> None:
        self._place = _torch.remove_mode(self._follower) if _torch.is_on_stack(self._follower) else None
        self._outer, active.follower = active.follower, None

    def __exit__(self, *_: object) -> None:
        active.follower = self._outer
        if self._place is not None:
            _torch.insert_mode(self._follower, self._place)


class Follower(TorchFunctionMode):
    """Enter it around each step, on one thread at a time. When it is left, every tensor is real."""

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        super().__init__()
        self.device = device
        self.store, self.costs = GraphStore(device, stream), Costs()
        self._updates, self._uploads = Updates(self.store), Uploads(device) if device.type == "cuda" else None
        self.met_compiled = False
        self.lock = threading.RLock()
        self.context = context_reader(device)
        self.stretch = stretch = Stretch(RecordedCall(), device)
        self._listener = UnseenListener(stretch, self._heard)
        self._runner = runner = StretchRunner(stretch, self.store, self.costs)
        self._sharing, self._early, self._cut = runner.sharing, runner.early, runner.cut
        self._matcher = Matcher(stretch, runner, self._listener, self._uploads)
        self._match, self._misses = self._matcher.match, Misses(stretch, self._matcher, runner, self._uploads)

    @property
    def recorded(self) -> int:
        """Calls."""
        return self._misses.recorded

    @property
    def interrupted(self) -> bool:
        """It has recorded or captured since this was reset."""
        return self._runner.interrupted

    @interrupted.setter
    def interrupted(self, value: bool) -> None:
        self._runner.interrupted = value

    @property
    def has_casts(self) -> bool:
        """Calls that have run have left some in autocast's cache."""
        return self._sharing.has_casts

    def __enter__(self) -> Self:
        wrappers.install()
        handles.launchers.append(self._launch_for)
        self._outer, active.follower = active.follower, self
        self._misses.recorded_before = self._misses.recorded
        _torch.insert_mode(self, _torch.modes_in_blocks())  # their Python runs, and their ends pop the top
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
        self._runner.plans, self._misses.recorded = [], 0
        self.record_anew()

    def record_anew(self) -> None:
        """Launch what is pending, and no graph of today's after that."""
        with self.lock:
            self._cut(eager="")
            self.store.unused += self.store.graphs
            self._matcher.forget()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type(func) not in C_FUNCTIONS and func not in genuine:
            func = unpatched(func, sys._getframe(1))
        kind, stretch = KINDS.get(func), self.stretch
        if kind is None:
            if not self._listener.on:
                if Handle not in types and (result := self._at_once(func, args, kwargs)) is not MISS:
                    return result
                with self.lock:
                    if (result := self._match(func, args, kwargs)) is not MISS:
                        return result
        elif kind is _QUERY or kind is _AUTOGRAD_QUERY or kind is _GRAD:
            if kind is _GRAD:
                stretch.disturbed = True
                if type(args[-1]) is Handle:  # C++ would take it, and it could never become a plain tensor
                    self.launch_pending()
            if Handle not in types:
                return func(*args, **kwargs) if kwargs else func(*args)
            if kind is _QUERY or (kind is _AUTOGRAD_QUERY and not stretch.call.hides_requires_grad):
                with _torch.no_subclasses():
                    return func(*args, **kwargs) if kwargs else func(*args)
        elif func is _torch.ASSERT and args and type(args[0]) is bool:
            return func(*args, **kwargs or {})
        elif not (self._listener.on or Handle in types):
            if self._uploads and (kind is _READ or func in HOST_USES) and is_host_call(args, kwargs):
                stretch.disturbed = True
                return func(*args, **kwargs) if kwargs else func(*args)
            if self._uploads:
                self._uploads.before_use()
            if func in NUMBER_READS and not stretch.call.depth:
                stretch.disturbed = True
                return func(self._early.on_host(args[0]))
            if ((kind is _READ and func not in PRINTS) or func in FLAG_SETTERS) and not stretch.call.depth:
                stretch.disturbed = True
                if kind is not _READ:
                    self.store.events += 1
                    self._early.passed(())
                return func(*args, **kwargs or {})
        with self.lock:
            listened = self._listener.on and self._listener.stop()
            try:
                if kind is None and listened and (result := self._match(func, args, kwargs)) is not MISS:
                    return result
                return self._misses(func, kind, args, kwargs or {}, listened)
            finally:
                if stretch.real:
                    self._listener.start()

    def _at_once(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The commonest calls that no recording has and no pending call affects. Else MISS."""
        stretch = self.stretch
        if self._uploads and args and (type(args[0]) is not Tensor or args[0].is_cpu):
            if func in UPLOADS and type(args[0]) is Tensor and not args[0].requires_grad:
                stretch.disturbed = True
                return self._uploads(func, args, kwargs or {})
            if is_host_call(args, kwargs):
                stretch.disturbed = True
                return func(*args, **kwargs) if kwargs else func(*args)
        is_view = (func in VIEWS and args and not tensors_of(args[1:], kwargs)) or (
            func is _INDEX and is_slicing(func, args)
        )
        if is_view and not stretch.real and stretch.views is None and is_plain_view(func, args[0]):
            self.store.events += func == DATA
            return func(*args, **kwargs) if kwargs else func(*args)
        return MISS

    def rejoin(self, what: Hashable) -> None:
        """Before a module's call."""
        if self._matcher.rejoining.before(self.stretch.call, what):
            self._listener.stop()
            self._cut()

    def aside(self, what: str = "", name: str = "", ops: int = 0, given: object = None) -> "_Aside":
        """Launch what is pending, and give a context without the mode, for work worth `ops` eager ops.

        `given` is its arguments, if they are known.
        """
        if self.stretch.call.depth or self._listener.on:
            with self.lock:
                self._listener.stop()
                self._runner.split(name, causes.ASIDE[what]) if what else self._cut()
        self.store.eager_ops += 3 if what else ops
        self.store.events += bool(what or ops)
        self.stretch.disturbed = True
        if what:
            self.met_compiled |= what == "compiled"
            self._sharing.used_unseen(given)
        return _Aside(self)

    def update(self, optimizer: GraphedOptimizer, attempt: Callable[[], None]) -> None:
        stretch, store = self.stretch, self.store
        if stretch.call.depth or self._listener.on:
            self.launch_pending()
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

    def keep_early_reads(self) -> None:
        """After an exit, or work `aside`, that counted up the version of whatever it wrote to."""
        self._early.passed(())

    def ready_stretch(self) -> Stretch | None:
        """The stretch, if its next calls would only be matched."""
        stretch = self.stretch
        if not stretch.call.depth:
            self._matcher.start()
        return None if stretch.real or self._listener.on or stretch.call.hides_requires_grad else stretch

    def launch_pending(self) -> None:
        with self.lock:
            self._listener.stop()
            self._cut()

    def launch_writes(self) -> None:
        """Another thread is about to be woken, and may read what the pending calls write to."""
        if self.stretch.call.written_outside and _torch.modes_enabled() and _torch.is_on_stack(self):
            self.launch_pending()

    def casts_cleared(self) -> None:
        """Just before autocast drops them."""
        stretch = self.stretch
        if self._sharing.shares_a_cast(stretch):
            self.launch_pending()
        stretch.clears += stretch.call.depth > 0
        self._sharing.casts_cleared()

    def _launch_for(self, handle: Tensor) -> None:
        """Something that the mode does not see uses a handle: another thread, or C++."""
        with self.lock:
            stretch = self.stretch
            if not stretch.real and stretch.slot_of(handle) is not None:
                stretch.call.unseen_next = "a call", causes.UNSEEN
                self._cut(eager="")

    def _heard(self, name: str) -> None:
        with self.lock:
            self.stretch.call.unseen_next = cause = causes.unseen(name)
            self._runner.split(*cause)
