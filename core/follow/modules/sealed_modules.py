"""Finds the largest pure modules of a followed step, and skips their Python while their guards hold."""

import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from ...graphs._torch import dynamo_callback, unseen_by_dynamo
from ...graphs.nesting import flatten
from ...protocol.codes import finding
from ...protocol.findings import Finding
from ...purity._torch import is_compiled
from ...purity.sealing import Guard, Watcher
from ...stepping.following import active
from ...stepping.recognizer import Recognizer
from .. import _torch
from ..calls import wrappers
from ..calls.context import INFERENCE, UNUSUAL
from ..calls.looping import comes_round_to
from ..calls.matching import MISS
from ..follower import Follower
from .skip import FEWEST_CALLS, Outset, Skip, signature_of

FIRST_WATCH = 24  # followed calls; a short run would not earn back the time that watching takes
MOST_WATCHED = 12  # calls in one round of watching
MOST_SIGNATURES = 8  # of one module
IDLE = 8  # calls in which a module is never called, before its parts are tried in its place
MOST_FAILURES = 32  # in a row, of a guard or of a skip, before it is given up
MOST_CHANGES = 3  # of a module's guards, before its parts are tried in its place
MOST_SPLITS = 2  # calls in a row that no skip could stand for, before its parts are tried in its place
UNSETTLED_CALLS = 3  # in a row before a watch, which would miss a call that comes only now and then
SPOT_CHECK = 512  # jumps between two real calls


@dataclass(eq=False)
class _Signature:
    watcher: Watcher
    guard: Guard | None = None
    failures: int = 0


class SealedModules:
    def __init__(self, follower: Follower, modules: Iterable[nn.Module]) -> None:
        self.follower = follower
        self.skipped = 0  # module calls
        self.watching: int | None = None  # the thread
        self.inside = False  # of a module that is being watched or learned
        self.unsettled = False  # in this step, some call could be sealed if it were watched
        self._doors: dict[int, _Door] = {}
        self._placed: list[_Door] = []
        self._add_doors(modules)
        self._wait, self._rest, self._watched = FIRST_WATCH, FIRST_WATCH, 0
        self._calls = self._unsettled_calls = 0
        self.findings: list[Finding] = []

    def due(self, replays: bool) -> bool:
        """Whether to watch the next call, not follow it. That is no use to a step that hardly `replays`."""
        if self._wait > 0 or not self._doors or self.follower.met_compiled:
            return False
        return self._watched > 0 or (replays and self._unsettled_calls >= UNSETTLED_CALLS)

    def open(self) -> None:
        """Put each module's door in place, until `close`."""
        self.unsettled, self._placed = False, [] if self.follower.met_compiled else list(self._doors.values())
        for door in self._placed:
            door.module.__dict__.setdefault(_torch.MODULE_CALL, door)

    def close(self) -> None:
        for door in self._placed:
            if door.module.__dict__.get(_torch.MODULE_CALL) is door:
                del door.module.__dict__[_torch.MODULE_CALL]
        if self.watching is not None:
            return
        self._wait, self._calls = self._wait - 1, self._calls + 1
        self._unsettled_calls = self._unsettled_calls + 1 if self.unsettled else 0
        if self._calls <= 8 * IDLE and self._calls % IDLE == 0:
            for door in (each for each in self._placed if not each.called):  # the script may call its parts
                self.give_up(door)

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._unsettled_calls, self.watching = 0, threading.get_ident()
        wrappers.install()  # a guard must meet the same functions later
        self.open()
        try:
            yield
        finally:
            self.close()
            wrappers.uninstall()
            self.watching, self._watched = None, self._watched + 1
            if not (self.unsettled and self._doors) or self._watched >= MOST_WATCHED:
                self._watched, self._wait, self._rest = 0, self._rest, 8 * self._rest

    def give_up(self, door: "_Door") -> None:
        if self._doors.pop(id(door.module), None) is not None:
            door.given_up = True
            self.unsettled |= self._add_doors(door.module.children())

    def differed(self, door: "_Door") -> None:
        message = (
            f"A spot check found that {type(door.module).__name__} makes other calls than it did, though "
            "no guard had seen a change. Its Python runs again from now on."
        )
        self.findings.append(replace(finding("replay-differs", message), severity="note", effect="python"))
        self.follower.costs.news = True
        self.give_up(door)

    def _add_doors(self, modules: Iterable[nn.Module]) -> bool:
        before = len(self._doors)
        for module in modules:
            parts = list(module.modules())
            if is_compiled(module) or isinstance(module, nn.DataParallel | torch.jit.ScriptModule):
                continue
            # Purity trusts DDP's Python only in a call that is sealed whole.
            if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(
                isinstance(each, DistributedDataParallel) or is_compiled(each) for each in parts
            ):
                self._add_doors(module.children())
            elif parts[1:] or not type(module).__module__.startswith("torch.nn."):
                self._doors.setdefault(id(module), _Door(self, module))
        return len(self._doors) > before


class _Door:
    """Stands where `Module.compile` puts its function, for the length of a step."""

    def __init__(self, owner: SealedModules, module: nn.Module) -> None:
        self._owner, self.module, self._run = owner, module, _torch.plain_call(module)
        self._signatures: dict[Hashable, _Signature] = {}
        self._recognize = Recognizer(signature_of)
        self._asked: tuple[Hashable, _Signature | None] = None, None
        self._changes = self._splits = 0
        self.called = self.given_up = self._has_odd_arguments = False

    @unseen_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._run(*args, **kwargs)
        owner, follower = self._owner, self._owner.follower
        caller = sys._getframe(1).f_locals.get("self", self.module)
        if caller is not self.module:  # a copy of its attributes has taken this along
            return _torch.plain_call(caller)(*args, **kwargs)
        self.called = True
        if owner.inside or self.given_up or dynamo_callback() is not None:
            return self._run(*args, **kwargs)
        if owner.watching == threading.get_ident():
            return self._watch(args, kwargs)
        if active.follower is not follower or not _torch.modes_enabled() or not _torch.is_on_stack(follower):
            return self._run(*args, **kwargs)
        place = _torch.remove_mode(follower)
        try:
            with follower.lock:
                result, known, entry = self._jump(args, kwargs)
        finally:
            _torch.insert_mode(follower, place)
        if result is not MISS:
            return result
        if entry:
            return self._learn(known, entry, args, kwargs)
        return self._run(*args, **kwargs) if self._signatures else self._probe(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module with a `__getstate__` of its own takes this along. Its copy gets none."""
        return type(None), ()

    def _probe(self, args: Any, kwargs: Any) -> Any:
        """Watching costs eager steps, and following shows for free that most modules are not worth it."""
        owner, follower = self._owner, self._owner.follower
        stretch, recorded = follower.stretch, follower.recorded
        depth, stretch.views, stretch.disturbed, owner.inside = stretch.call.depth, [], False, True
        try:
            result = self._run(*args, **kwargs)
        finally:
            stretch.views, owner.inside = None, False
        if follower.recorded == recorded and torch.is_grad_enabled():
            fails = stretch.disturbed or self._has_odd_arguments or stretch.call.depth - depth < FEWEST_CALLS
            self._splits = self._splits + 1 if fails else 0
            if self._splits >= MOST_SPLITS:
                owner.give_up(self)
        return result

    def _key(self, args: Any, kwargs: Any) -> tuple[Hashable | None, list[torch.Tensor]]:
        follower = self._owner.follower
        context = follower.context()
        try:
            tensors, signature = self._recognize(args, kwargs)
        except ValueError:  # nested too deep
            return None, []
        self._has_odd_arguments = signature is None
        if signature is None or context[UNUSUAL] or context[INFERENCE]:
            return None, tensors
        torch.autocast_increment_nesting()
        casts = torch.autocast_decrement_nesting(), torch.get_autocast_dtype(follower.device.type)
        return (signature, context, casts, torch.is_autocast_cache_enabled()), tensors

    def _watch(self, args: Any, kwargs: Any) -> Any:
        owner = self._owner
        with _torch.no_function_modes():
            key, _ = self._key(args, kwargs)
        if key is None and not self._signatures:
            owner.give_up(self)
        if key is not None and key not in self._signatures and len(self._signatures) < MOST_SIGNATURES:
            self._signatures[key] = _Signature(
                Watcher(self._run, device=owner.follower.device, opaque=[self])
            )
        if (known := self._signatures.get(key)) is None or known.guard is not None:
            return self._run(*args, **kwargs)
        owner.inside = True
        try:
            result, verdict = known.watcher(args, kwargs)
        finally:
            owner.inside = False
        if isinstance(verdict, Guard):
            known.guard = verdict
        elif all(each.kind == "unsettled" for each in verdict):
            owner.unsettled = True
        else:
            owner.give_up(self)
        return result

    def _jump(self, args: Any, kwargs: Any) -> tuple[Any, Any, Outset | None]:
        """The result, or MISS and perhaps the start of a skip to learn."""
        owner = self._owner
        with _torch.no_function_modes():
            key, tensors = self._key(args, kwargs)
        if (last := owner.follower.stretch.call).depth and not last.has_met_weights:
            owner.follower.rejoin((self, key))
        elif last.depth and comes_round_to(owner.follower.stretch, self.module):
            owner.follower.launch_pending()
        if key != self._asked[0] or self._asked[1] is None:  # quicker than its hash
            self._asked = key, self._signatures.get(key)
        known = self._asked[1]
        if known is None or known.guard is None:
            has_room = known is not None or len(self._signatures) < MOST_SIGNATURES
            owner.unsettled |= has_room if key is not None else not self._signatures
            return MISS, None, None
        if (stretch := owner.follower.ready_stretch()) is None:
            return MISS, None, None
        if known.guard.changed():
            if self._fails(known):
                del self._signatures[key]
                self._asked = None, None
                self._changes += 1
                if self._changes >= MOST_CHANGES:
                    owner.give_up(self)
            return MISS, None, None
        with _torch.no_function_modes():
            skip = stretch.call.skips.get(known)
            if skip and skip.drops_casts and owner.follower.has_casts:  # that may end the stretch
                return MISS, None, None
            if skip and skip.taken < SPOT_CHECK and (result := skip.take(stretch, tensors)) is not MISS:
                known.failures, owner.skipped = 0, owner.skipped + 1
                return result, None, None
            return MISS, known, Outset.of(stretch, tensors)

    def _learn(self, known: Any, entry: Outset, args: Any, kwargs: Any) -> Any:
        owner, follower = self._owner, self._owner.follower
        stretch, recorded = follower.stretch, follower.recorded
        stretch.views, stretch.disturbed, owner.inside = [], False, True
        try:
            result = self._run(*args, **kwargs)
        finally:
            views, stretch.views, owner.inside = stretch.views, None, False
        old, skip = entry.call.skips.pop(known, None), None
        with follower.lock, _torch.no_function_modes():
            if not stretch.disturbed:
                given = (args, kwargs), flatten((args, kwargs))[0]
                with suppress(Exception):  # mostly Unskippable; in any case the call has run in full
                    skip = entry.call.skips[known] = Skip(stretch, entry, known.guard, given, views, result)
        checked = old is not None and old.taken >= SPOT_CHECK
        if checked and (skip is None or skip.end is not old.end):
            owner.differed(self)
        elif (skip is None or (old and not checked)) and follower.recorded == recorded and self._fails(known):
            owner.give_up(self)
        return result

    def _fails(self, known: _Signature) -> bool:
        known.failures += 1
        return known.failures > MOST_FAILURES
