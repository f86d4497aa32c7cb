"""Sealing a whole call: watch real calls, capture those shown to be pure, and guard what they read."""

import gc
import time
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import Parameter

from ..config.schema import Graph
from ..doctor.explain import explain
from ..graphs._torch import compilations, local_part
from ..graphs.backend import Backend
from ..graphs.conditional import branches_taken, rehearsing
from ..graphs.undo import storage_id
from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.places import Site, fenced
from ..purity.sealing import Guard, Impurity, Watcher
from ..purity.subject import Subject
from ._torch import forget_stages, stages_of
from .gradients import any_held, presence
from .op_log import OpLog
from .optimizers import GraphedOptimizer
from .peers import Peers
from .replay import Reached, Replay, StepArguments, Writes
from .signatures import Sealable
from .staleness import Staleness
from .steadiness import bypassed, noting_changes

STRIKES = 2  # watched calls in a row that are not pure; the first may only have made something that lasts
MOST_WATCHED = 400  # with no verdict, as when a loss scale has far to fall before the first update
SPOT_CHECK_SECONDS = (10.0, 60.0)  # before the first, and between later ones

_CODES = {"changes": "host-state", "reads": "host-state", "calls": "side-effect", "too-large": "unexamined"}
_EXACT_TYPE = "This line asks for a tensor's exact class, which is another while the step is followed."
_SPLIT_SCALER = "GradScaler's `unscale_`, `step` and `update` are partly inside the graphed function."


def _as_finding(impurity: Impurity) -> Finding:
    message = f"{impurity.message[:1].upper()}{impurity.message[1:]}".rstrip(".") + "."
    return Site(impurity.file, impurity.line).finding(_CODES[impurity.kind], message, fix=impurity.fix)


def _named_in(call: StepArguments, guard: Guard | None) -> set[int]:
    """The arguments that the step could know again, by `is` or as a dict's key."""
    return set() if guard is None else guard.reached.intersection(map(id, call.leaves))


def _gradients_of(call: StepArguments) -> list[int]:
    return [id(each.grad) for each in call.leaves if each.is_leaf]


class SealedStep:
    """With `peers`, all ranks call each method together. `reasons` say why the call is not sealed."""

    def __init__(
        self,
        run: Callable[..., Any],
        subject: Subject,
        settings: Graph,
        backend: Backend,
        optimizers: Sequence[GraphedOptimizer],
        peers: Peers,
        keeps_grads: bool,
        trusted: Sequence[str],
        compiled: bool,
    ) -> None:
        self._run, self.subject, self._settings, self._backend = run, subject, settings, backend
        self._optimizers, self._peers, self._keeps_grads, self._trusted = (
            optimizers,
            peers,
            keeps_grads,
            trusted,
        )
        self._modules = subject.modules()
        self._compiled = compiled
        self.staleness = Staleness(optimizers)
        self.reasons: list[Finding] = []
        self.objections: list[Finding] = []  # the driver's, from inside the call that is being watched
        self.returned: Sequence[object] = ()  # by that call: the tensors and containers that a replay copies
        self.ran_backward: bool | None = None  # in the call that has just run, if that was looked at
        self.judges_ops = True  # False: someone else has found that one graph can hold them
        self.unfollowable: Finding | None = None  # what a watched call has shown against following
        self.graphs = 0
        self.lasting: set[int] = set()  # ids of the captured call's state, to be given back as it is
        self.scalers: Sequence[torch.amp.GradScaler] = ()  # enabled ones; a driver that knows them says so
        self._reached_optimizers: Sequence[torch.optim.Optimizer] = ()
        self._last: Replay | None = None
        self._sealable: dict[Hashable, Sealable] = {}
        self._asked: tuple[Hashable, Sealable | None] = None, None
        self._spot_check = float("inf")
        self.start_over()

    def start_over(self) -> None:
        self.release()
        self._sealable = {}
        self._parameters = self._learning(None)
        self._strikes = self._watched = 0
        self._new_watcher()

    def _new_watcher(self) -> None:
        run = self._run
        self._watcher = Watcher(
            lambda *args, **kwargs: run(*args, **kwargs),
            device=self.subject.device,
            roots=self.subject.roots,
            opaque=self.subject.opaque,
            trusted=self._trusted,
        )

    def forget(self) -> None:
        """Watch and capture again. What is known of the code stays."""
        self.release()
        self._sealable = {}

    def release(self) -> None:
        self._backend.release()
        for each in self._sealable.values():
            each.replays, each.unrolled = {}, {key: None for key, one in each.unrolled.items() if one is None}
        self._asked = None, None
        self.graphs, self._last, self._spot_check = 0, None, float("inf")

    def key_of(self, call: StepArguments) -> Hashable:
        return call.form, call.variant, presence(self._parameters)

    def known(self, key: Hashable) -> Sealable | None:
        if key != self._asked[0]:  # quicker than its hash
            if (known := self._sealable.get(key)) is None:
                return None
            self._asked = key, known
        return self._asked[1]

    @property
    def full(self) -> bool:
        most = self._settings.max_graphs
        return self.graphs >= most or len(self._sealable) > 2 * most  # some signatures never come again

    @property
    def keeps_some_grads(self) -> bool:
        return bool(self._parameters)

    def changed_tensors(self) -> list[Tensor]:
        """Those that outlive a sealed call, and that it changes in place."""
        return [one for each in self._sealable.values() for one in each.reached.changed]

    @property
    def spot_check_due(self) -> bool:
        return time.monotonic() > self._spot_check

    def watch(self, call: StepArguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call for real. If it is pure, its signature is sealable from then on."""
        key, log, built, branched = (
            self.key_of(call),
            OpLog(self.subject.device, self._backend.in_order()),
            compilations(),
            branches_taken(),
        )
        known = self._sealable.get(key)
        stages, self.objections = [stages_of(each) for each in self.scalers], []
        grads = [each.grad is not None and storage_id(local_part(each.grad)) for each in self._parameters]
        given = _gradients_of(call)
        for optimizer in self._optimizers:
            optimizer.bystanders = self._parameters
        with noting_changes(self._optimizers) as changes, rehearsing(), log:
            result, verdict = fenced(self._watcher, args, kwargs, key)
        if compilations() != built:  # the compiler's Python is no part of the step
            verdict = [Impurity("unsettled", "it was compiled", "", "", 0)]
            self._new_watcher()
        if place := self._watcher.type_check:
            note = Site(*place).finding("unsupported", _EXACT_TYPE, fix="Use isinstance(x, torch.Tensor).")
            self.unfollowable = replace(note, severity="note", effect="eager")
        log.comparable &= branches_taken() == branched and not self._compiled
        self.ran_backward, self._watched = log.ran_backward, self._watched + 1
        guard = verdict if isinstance(verdict, Guard) else None
        impurities = [] if isinstance(verdict, Guard) or self._settings.force else verdict
        against = [*(log.obstacles.values() if self.judges_ops else ()), *self.objections]
        against += [_as_finding(each) for each in impurities if each.kind != "unsettled"]
        returned, self.returned = self.returned, ()
        if not against and not impurities and not self._settings.force:  # those name a line, and these cannot
            against += changes + bypassed(self._optimizers, self._watcher.updates)
            against += self._lost_in_copies(call, given, returned, guard, log)
        against += [one for each in self._optimizers for one in each.findings if one.severity == "error"]
        if stages != [stages_of(each) for each in self.scalers]:
            against.append(
                finding("unsupported", _SPLIT_SCALER, fix="Move all three into it, or all out of it.")
            )
        if known is not None and (difference := known.log.difference(log)):
            against.append(
                finding(
                    "replay-differs", f"A spot check found {difference}, though no guard had seen a change."
                )
            )
        settled = not impurities and compilations() == built and all(each.ready for each in self._optimizers)
        settled = self._reaches_nothing_new(guard) and settled
        against, settled = self._peers.pooled(against), all(self._peers.gather(settled))
        self._strikes = self._strikes + 1 if against else 0
        if against and known is not None:  # its graph must not run again
            self._strikes = STRIKES
        if against and self._strikes >= STRIKES:
            self.unseal(against)
        elif self._watched > MOST_WATCHED:
            self.unseal(
                [finding("unexamined", f"The step has not settled in {MOST_WATCHED} watched calls.", fix=" ")]
            )
        elif settled and not against and known is None:
            self._watched = 0
            if not self._sealable:
                self.staleness.accept()
            self.staleness.also(
                each for each in self._reached_optimizers if id(each) in self._watcher.updates
            )
            reached = self._reached(guard, log)
            added_to = [
                each for each, grad in zip(self._parameters, grads, strict=True) if grad in log.written
            ]
            writes, named = Writes(call, reached, log), _named_in(call, guard)
            self._sealable[key] = Sealable(guard, log, reached, writes, added_to, named)
        if known is not None:
            self._watched, self._spot_check = 0, time.monotonic() + SPOT_CHECK_SECONDS[1]
        return result

    def glance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call that cannot be sealed, and note only whether it runs a backward."""
        with OpLog(self.subject.device, self._backend.in_order()) as log:
            result = self._run(*args, **kwargs)
        self.ran_backward = log.ran_backward
        return result

    def take_optimizers(self) -> tuple[Sequence[torch.optim.Optimizer], Container[int]]:
        """Those that the last watched call could reach, and the ids of the stock ones that it stepped."""
        reached, self._reached_optimizers = self._reached_optimizers, ()
        return reached, self._watcher.updates

    def unseal(self, reasons: Iterable[Finding]) -> None:
        self.reasons = [replace(each, severity="note", effect="python") for each in reasons]
        self.start_over()

    def capture(
        self, fn: Callable[..., Any], call: StepArguments, known: Sealable, whole: bool
    ) -> Replay | list[Finding]:
        """`whole` says that `fn` is one call, whose ops must be those that were watched."""
        for optimizer in self._optimizers:
            optimizer.push_lrs()
        self.lasting = self._lasting(known.reached.tensors)
        log, errors = OpLog(self.subject.device) if whole else None, []
        try:
            replay = fenced(Replay, self._backend, fn, call, known.reached, log)
        except Exception as error:
            errors = [
                explain(
                    error, {id(part): path for top in self._modules for path, part in top.named_modules()}
                )
            ]
        else:
            errors = list(log.obstacles.values()) if log is not None and self.judges_ops else []
            if log is not None and not self._settings.force and (difference := known.log.difference(log)):
                errors.append(
                    finding("replay-differs", f"The capture launched {difference}, so it is not trusted.")
                )
        if errors := self._peers.pooled(errors):
            for scaler in self.scalers:
                forget_stages(scaler)
            gc.collect()  # the traceback's frames hold the capture's tensors, and so its pool
            return errors
        self._spot_check = min(self._spot_check, time.monotonic() + SPOT_CHECK_SECONDS[0])
        return replay

    def change(self, known: Sealable | None) -> Finding | None:
        """In what the graphs of `known` have frozen; with None, in what any have."""
        guards = [known.guard] if known else [each.guard for each in self._sealable.values()]
        return self.staleness.change(guards)

    def hindrance(self, known: Sealable, call: StepArguments) -> Finding | None:
        """What this very call would lose if it were replayed."""
        lent = None if self._last is None else self._last.gradients
        if known.writes.loses_one(call):
            message = "An argument shares its memory with a tensor that the step changes in place."
            fix = "Pass a clone, if they need not be shared."
        elif not (self._keeps_grads or self._parameters):
            return None
        elif not _named_in(call, known.guard) <= known.named:  # the capture has tried the other way round
            message = "An argument is at times a tensor that the step also reaches by another name."
            fix = "Pass a clone, if the step need not tell them apart."
        elif (lent and lent.kept()) or (self._peers.size == 1 and any_held(known.added_to, lent)):
            message = "The script keeps a gradient, which a replay would not leave as plain PyTorch does."
            fix = "Keep `grad.clone()`, or a number computed from it."
        else:
            return None
        return replace(finding("unsupported", message, fix=fix), effect="python")

    def replay(self, replay: Replay, call: StepArguments) -> Any:
        for optimizer in self._optimizers:
            optimizer.push_lrs()
        if replay is not self._last:
            if self._last is not None:
                self._last.gradients.withdraw(replay.gradients)
            self._last = replay
        return replay(call)

    def _lost_in_copies(
        self,
        call: StepArguments,
        given: list[int],
        returned: Sequence[object],
        guard: Guard | None,
        log: OpLog,
    ) -> list[Finding]:
        """A replay works on copies of the arguments, and gives copies of its results."""
        if given != _gradients_of(call):
            message = "The step leaves a gradient on one of its arguments."
            return [finding("unsupported", message, fix="Give `x.detach().requires_grad_()` the gradient.")]
        if not log.restrided.isdisjoint(storage_id(local_part(each)) for each in call.leaves):
            message = "The step calls `as_strided` on an argument, and so may reach the memory beside it."
            return [finding("unsupported", message, fix="Use `unfold`, or call it on a clone.")]
        lasting = self._lasting(self._tensors(guard) if returned else ())
        returned = [each for each in returned if id(each) not in lasting]
        state = [*call.leaves, *self._tensors(guard)] if returned else []
        state += [each.grad for each in state if each.is_leaf and each.grad is not None]
        memory = {storage_id(local_part(each)) for each in state}
        if any(
            storage_id(local_part(each)) in memory
            if isinstance(each, Tensor)
            else guard is not None and id(each) in guard.reached
            for each in returned
        ):
            message = (
                "The step gives back an argument, a gradient, a container that it keeps, "
                "or a view of its state."
            )
            return [finding("unsupported", message, fix="Return a copy of it.")]
        return []

    def _lasting(self, tensors: Iterable[Tensor]) -> set[int]:
        return {id(each) for each in tensors if each.device == self.subject.device and each.is_leaf}

    def _reaches_nothing_new(self, guard: Guard | None) -> bool:
        """The gradients and scalers that count must be known before the call that is judged."""
        scalers = self.scalers
        if guard is not None:
            self._reached_optimizers = guard.optimizers
            self.scalers = [each for each in guard.scalers if each.is_enabled()]
        known = set(map(id, self._parameters))
        if new := [each for each in self._learning(guard) if id(each) not in known]:
            self.release()
            self._parameters, self._sealable = self._parameters + new, {}
        return not new and all(each in scalers for each in self.scalers)

    def _learning(self, guard: Guard | None) -> list[Tensor]:
        """The tensors whose `.grad` outlives a call."""
        found = self._tensors(guard)
        if not self._keeps_grads:
            dropped = {id(one) for each in self._optimizers for one in each.members()}
            found = [each for each in found if id(each) not in dropped and each.is_leaf]
            return [each for each in found if each.requires_grad or each.grad is not None]
        # A frozen weight may be thawed inside the call, or be given a gradient by hand.
        return [
            each
            for each in found
            if each.is_leaf and (each.requires_grad or isinstance(each, Parameter) or each.grad is not None)
        ]

    def _tensors(self, guard: Guard | None) -> list[Tensor]:
        if guard is None:
            found = [t for each in self._modules for t in (*each.parameters(), *each.buffers())]
        else:
            found = guard.tensors
        updated = (each for optimizer in self._optimizers for each in optimizer.members())
        return list({id(each): each for each in (*found, *updated) if isinstance(each, Tensor)}.values())

    def _reached(self, guard: Guard | None, log: OpLog) -> Reached:
        tensors = [each for each in self._tensors(guard) if each.device == self.subject.device]
        plain = [each for each in tensors if each.layout == torch.strided and not each.is_inference()]
        # An optimizer's state is its own affair, and counting it up would take three times as long.
        own = {id(one) for each in self._optimizers for one in each.state_tensors()}
        changed = [
            each for each in plain if storage_id(local_part(each)) in log.written and id(each) not in own
        ]
        generators = [
            each for each in log.generators.values() if each.device.type == self.subject.device.type
        ]
        return Reached(tensors, changed, self._parameters, generators)
