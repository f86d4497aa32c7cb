"""A step function, each call of which is sealed, followed or eager, with the same effect."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ..config.schema import Graph
from ..graphs._torch import abandon_ddp_step, compilations
from ..graphs.backend import backend_for
from ..graphs.nesting import unflatten
from ..protocol.events import Captured, Event, Message, Phase, StepMode, Verified
from ..protocol.findings import Finding
from ..purity._torch import is_compiled
from ..purity.subject import Subject
from ..stepping.edits import Edits
from ..stepping.memory import cache_freed
from ..stepping.optimizer_set import OptimizerSet
from ..stepping.optimizers import GraphedOptimizer
from ..stepping.owner import StepOwner
from ..stepping.parallel import DDP_WARMUP, is_sharded, untimed_ddps
from ..stepping.peers import Peers
from ..stepping.recognizer import Recognizer
from ..stepping.replay import ArgumentsForm, Replay, StepArguments, row_by_row
from ..stepping.route import Ballot, Poll, Route, Vote, Way, Why, agreed
from ..stepping.sealed_step import SealedStep
from ..stepping.signatures import Sealable, refusal, too_many
from ..stepping.stalls import StallWatch
from .followed_step import FollowedStep
from .python_calls import PythonCalls
from .step_findings import findings_and_fallback
from .verifying import compare_ways, like_the_first, not_verified

WATCHED_WARMUP = 2  # the last calls of the warm-up: one to find the code that runs, one to judge it
MOST_ADOPTIONS = 8  # of new optimizers, that each give sealing another try

_SEALED, _NOTHING = Route(Way.SEALED, Why.PURE), nullcontext()


class GraphedStep:
    """What a sealed call returns is valid until the next call. Use it from one thread."""

    def __init__(
        self,
        fn: Callable[..., Any],
        subject: Subject,
        settings: Graph,
        owner: StepOwner,
        *,
        optimizers: Sequence[GraphedOptimizer] | None = None,
        keeps_grads: bool = True,
        peers: Peers | None = None,
        vote: Vote | None = None,
        compiled: bool = False,
        trusted: Sequence[str] = (),
    ) -> None:
        """`keeps_grads=False` promises that `fn` drops its optimizers' gradients, and owns its arguments.

        With `peers`, either `vote` is asked at each call, or all ranks make the same calls with the same
        variant and call `expect_changes` together. The driver answers for the code under `trusted`.
        """
        self.subject, self._settings, self.owner = subject, settings, owner
        self.peers = peers or Peers()
        self._poll, self._recognize = Poll(self.peers, vote), Recognizer(ArgumentsForm.of)
        self._optimizers = OptimizerSet(subject, optimizers)
        self.optimizers: Sequence[GraphedOptimizer] = self._optimizers.all
        self.backend = backend_for(subject.device, settings.branches)
        give_up = lambda cause: self.owner.give_up(cause)  # noqa: E731 (the owner can change)
        self._stalls = StallWatch(subject.device, settings.timeout, self._publish, self._position, give_up)
        self._edits = Edits(subject, self._publish)
        self._refusal = lambda call: refusal(call.node, call.leaves, subject.device)
        parts = [part for top in subject.modules() for part in top.modules()]
        self._compiled = compiled or any(map(is_compiled, (fn, *subject.roots, *parts)))
        self._ddps, self._sharded = untimed_ddps(parts), is_sharded(parts)
        parallel = bool(self._ddps) or self._sharded
        self._python = PythonCalls(fn, self._optimizers, self.backend, parallel, settings.force)
        self._run = self._python.for_sealing
        self.sealed = SealedStep(
            self._run, subject, settings, self.backend, self.optimizers, self.peers, keeps_grads, trusted,
            self._compiled,
        )  # fmt: skip
        models = [] if self._compiled else subject.modules()
        self._new_follower = partial(FollowedStep, subject.device, self.backend.stream, models, self._stalls)
        self._followed = self._new_follower()
        self._warmup = self._warmup_left = max(settings.warmup, DDP_WARMUP if self._ddps else 1)
        self._adoptions, self._nsight = 0, settings.nsight and subject.device.type == "cuda"
        self._standing: list[Finding] = []
        self._notes: dict[str, Finding] = {}  # by message: why some calls are not sealed
        self._phase, self._wants_graph = "", True
        self.findings: tuple[Finding, ...] = ()
        self.fallback = ""  # why it runs eagerly even in graph mode, if it does
        self.verifying = False  # a viewer has asked; the driver, which has the batches, calls `verify`
        self.held = False  # calls run eagerly for a while, and the graphs are kept
        self.route = Route(Way.EAGER, Why.WARMUP)  # of the last call
        self.mode = StepMode.WARMUP  # how it ran
        self.interrupted = False  # it was also watched, recorded, captured or compiled: do not time it
        self.form: object = (
            None  # of its arguments, unless it was sealed; the same object while they are alike
        )
        self.input_size = 0  # elements in its tensors
        self.counts: Counter[str] = Counter()  # calls: sealed, followed, eager

    @property
    def followed(self) -> bool:
        """Whether the last call ran its Python, and graphs did most of its work."""
        return self.mode == StepMode.GRAPH and self.route.way is Way.FOLLOWED

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Hashable = None, hold: bool = False
    ) -> Any:
        """`variant` is what chooses the graph beside the arguments. `hold` prolongs the warm-up."""
        self.interrupted = False
        call = StepArguments(*self._recognize(args, kwargs), variant)
        route = self.route = self._route(call, hold)
        if route.replay is not None:
            return self._replay(route.replay, call)
        if self._edits.on_trial:
            self._edits.try_out(lambda: call.copied().apply(self._run))
        compiled, warming = compilations(), route.why is Why.WARMUP
        self.form = call.form
        self.mode, self.input_size = StepMode.WARMUP if warming else StepMode.EAGER, call.size
        is_new = route.why in (Why.WARMUP, Why.NEW_SIGNATURE)
        self._enter("compiling" if self._compiled and is_new else "warmup" if warming else "training")
        if route.way is not Way.WATCHED:
            self._optimizers.start_noticing()
        try:
            with self._range(f"{route.way.name.lower()} step") if self._nsight else _NOTHING:
                result = self._run_python(route, call, args, kwargs)
        finally:
            self._optimizers.stop_noticing()
            self.counts["followed" if self.mode == StepMode.GRAPH else "eager"] += 1
        self._warmup_left -= warming and self._warmup_left > 0
        self.interrupted |= compilations() != compiled
        self._poll.may_have_changed = True
        if not self._warmup_left:
            self._edits.keep()
        if self._optimizers.adopt(*self.sealed.take_optimizers()):
            self._adoptions += 1
            self._unseal(self.sealed.reasons if self._adoptions > MOST_ADOPTIONS else ())
        if self._optimizers.obstacle is not None:
            self.report(self._optimizers.obstacle)
        if self.sealed.graphs and compilations() != compiled:
            self._publish(Message("torch.compile compiled the model again, for a batch with no graph yet."))
        return result

    def many(self, block: Tensor, constants: tuple[Hashable, ...], variant: Hashable) -> Any:
        """`fn(row, *constants)` for each row, in one launch, with the results stacked.

        None if that is not possible now: go one row at a time.
        """
        self.interrupted = False
        one = StepArguments.of((block[0], *constants), {}, variant)
        known = self.sealed.known(self.sealed.key_of(one))
        if known is None or not known.replays or (route := self._route(one, False, many=True)).replay is None:
            return None
        call = StepArguments.of((block, *constants), {})
        if len(block) not in known.unrolled:
            made = self._capture(partial(row_by_row, self._run), call, known, len(block))
            known.unrolled[len(block)] = made if isinstance(made, Replay) else None
            for error in [] if isinstance(made, Replay) else made[:1]:
                self._publish(Message(f"Going on with one step a launch: {error.message}", "warning"))
        if (unrolled := known.unrolled[len(block)]) is None:
            return None
        self.route = route
        return self._replay(unrolled, call, len(block))

    def again(self, call: StepArguments) -> Any:
        """Straight after a sealed call, with no user code in between: its graph, on other tensors."""
        assert self.route.replay is not None
        return self._replay(self.route.replay, call)

    def set_mode(self, wants_graph: bool) -> None:
        if not wants_graph:
            self.release()
        self._wants_graph = wants_graph

    def hold(self, held: bool) -> None:
        self.held = held

    def recapture(self) -> bool:
        """Load any edits to the user's code, and capture again, in graph mode. True if there were any."""
        edited = any(self.peers.gather(self._edits.load()))
        self.release()
        if edited or self.sealed.reasons or self._notes:
            self.sealed.unseal(())
            self.sealed.staleness.pardon()
            self.sealed.unfollowable = None
            self._followed = self._new_follower()
            self._notes, self._warmup_left = {}, max(self._warmup_left, self._warmup if edited else 0)
            self._announce()
        self.set_mode(True)
        return edited

    def report(self, *findings: Finding) -> None:
        """The driver's own reasons against sealing. Neither a recapture nor `graph.force` lifts them."""
        if new := [each for each in findings if each not in self._standing]:
            self._standing += new
            self.sealed.start_over()
            self._announce()

    def verify(
        self,
        calls: Sequence[tuple[tuple[Any, ...], dict[str, Any]]],
        variant: Hashable,
        extra: Mapping[str, Tensor],
    ) -> Verified:
        """Run `calls` eagerly and by graphs, from one snapshot, and compare. Nothing is left changed."""
        self.verifying = False
        taken = like_the_first([StepArguments.of(args, kwargs, variant) for args, kwargs in calls])
        route = self._route(taken[0], False) if self._wants_graph else None
        if route is None or (route.replay is None and not self.followed):
            return not_verified(self._position(), in_eager_mode=route is None)
        self._enter("verifying")

        def by_graphs(call: StepArguments) -> Any:
            if route.replay is not None:
                return self.sealed.replay(route.replay, call)
            args, kwargs = unflatten(call.node, call.leaves)
            return self._python.followed(self._followed, args, kwargs, may_watch=False)

        return Verified(self._position(), *compare_ways(self.subject, taken, self._run, by_graphs, extra))

    def release(self) -> None:
        """Free the graphs. They are captured again when needed."""
        self.sealed.release()
        self._followed.release()

    def expect_changes(self) -> None:
        """The user's code has run. To spare meetings, ranks with no `vote` check their graphs only then."""
        self._poll.may_have_changed = True

    def _route(self, call: StepArguments, hold: bool, many: bool = False) -> Route:
        """The one place that decides how a call runs. It captures a graph that is due, unless `many`."""
        sealed, poll = self.sealed, self._poll
        key = sealed.key_of(call)
        route, known, stale, spot_check = self._own_route(call, key, hold), None, None, False
        joint: tuple[int, ...] = ()
        if route.way is Way.SEALED and (known := sealed.known(key)) and poll.may_have_changed:
            stale = sealed.change(None if poll.in_lockstep else known) or sealed.hindrance(known, call)
            spot_check = sealed.spot_check_due
        if self.peers.size > 1:
            ballots = poll.ballots(Ballot(hash(key), route.way.value, stale is not None, spot_check), known)
            if any(each.stale for each in ballots):
                stale = self.peers.pooled([] if stale is None else [stale])[0]
            route, spot_check = agreed(route, ballots), any(each.spot_check for each in ballots)
            joint = () if poll.in_lockstep else tuple(each.signature for each in ballots)
        if stale is not None:
            return self._after_change(stale)
        if known is None or route.way is not Way.SEALED:
            return route
        if spot_check:
            poll.may_have_changed = True  # so that the ranks meet again, if this was only a question
            return Route(Way.WATCHED, Why.SPOT_CHECK)
        if (replay := known.replays.get(joint)) and replay.graph.closed:
            sealed.release()
        elif replay:
            return Route(Way.SEALED, Why.PURE, replay)
        if many:
            return route
        if sealed.graphs >= self._settings.max_graphs:
            return self._not_this_call(Why.NO_ROOM, too_many(self._settings.max_graphs))
        if isinstance(made := self._capture(self._run, call, known, 1), Replay):
            known.replays[joint] = made
            return Route(Way.SEALED, Why.PURE, made)
        self._unseal(made)
        return self._with_python(Why.FINDING) if not self._warmup_left else Route(Way.EAGER, Why.WARMUP)

    def _own_route(self, call: StepArguments, key: Hashable, hold: bool) -> Route:
        """As far as this rank can tell by itself."""
        hopeless = self.sealed.reasons or self._standing
        if self._warmup_left or hold:
            watches = self._wants_graph and 0 < self._warmup_left <= WATCHED_WARMUP
            watches = watches and not (hopeless or self.held or self._refusal(call))
            return Route(Way.WATCHED if watches else Way.EAGER, Why.WARMUP)
        if not self._wants_graph or self.held:
            return Route(Way.EAGER, Why.ASKED)
        if hopeless:
            return self._with_python(Why.FINDING)
        if self.sealed.known(key) is not None:
            return _SEALED
        if problem := self._refusal(call):
            return self._not_this_call(Why.FINDING, problem)
        if self.sealed.full:
            return self._not_this_call(Why.NO_ROOM, too_many(self._settings.max_graphs))
        return Route(Way.WATCHED, Why.NEW_SIGNATURE)

    def _after_change(self, change: Finding) -> Route:
        if self.peers.size == 1 and self.sealed.staleness.may_be_restored(change):
            return Route(Way.EAGER, Why.RESTORING)
        if change.effect == "python" or self.sealed.staleness.is_hopeless():
            self._unseal([change])
            return self._with_python(Why.FINDING)
        self._publish(Message(f"Capturing again: {change.message}"))
        self.sealed.forget()
        return Route(Way.WATCHED, Why.NEW_SIGNATURE)

    def _with_python(self, why: Why) -> Route:
        # FSDP frees and gathers its weights around each module, where no graph can follow.
        return Route(Way.EAGER if self._sharded or self.sealed.unfollowable else Way.FOLLOWED, why)

    def _not_this_call(self, why: Why, note: Finding) -> Route:
        if note.message not in self._notes:
            self._notes[note.message] = replace(note, severity="note", effect="python")
            self._announce()
        return self._with_python(why)

    def _unseal(self, reasons: Sequence[Finding]) -> None:
        self.sealed.unseal(reasons)
        self._announce()

    def _run_python(
        self, route: Route, call: StepArguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        followed, payoff = self._followed, self._followed.payoff
        if route.way is Way.FOLLOWED and (payoff is None or payoff.follows()):
            result = self._python.followed(followed, args, kwargs)
            self.mode = StepMode.GRAPH if followed.replayed else StepMode.EAGER
            self.interrupted |= followed.follower.interrupted
            if followed.has_new_graphs:
                self._publish(followed.take_captured(self._position()))
            if followed.news:
                self._announce()
            return result
        if route.way is Way.FOLLOWED:
            self.route = Route(Way.EAGER, Why.DOES_NOT_PAY)
            followed.make_room()
            if payoff is not None and payoff.aside and not self.fallback:
                self._announce()
            return self._python.eagerly(args, kwargs)
        if payoff is not None:
            payoff.skip()
        if route.why is Why.RESTORING:
            self.sealed.staleness.note_try()
        if route.way is Way.EAGER:
            if self._warmup_left == 1 and self._refusal(call):
                return self.sealed.glance(args, kwargs)
            return self._python.eagerly(args, kwargs, plainly=not self._wants_graph)
        self.interrupted = True
        with cache_freed(self.subject.device):
            result = self.sealed.watch(call, args, kwargs)
        if self.sealed.reasons:
            self._announce()
            if route.why is Why.SPOT_CHECK:
                cause = self.sealed.reasons[0].headline
                self._publish(Message(f"The step is no longer sealed. {cause}", "warning"))
        return result

    def _announce(self) -> None:
        against = [*self._standing, *self.sealed.reasons, *self._notes.values()]
        self.findings, self.fallback = findings_and_fallback(
            against, self.sealed.unfollowable, self._sharded, self._followed, self.optimizers
        )
        self.owner.announce()

    def _replay(self, replay: Replay, call: StepArguments, steps: int = 1) -> Any:
        self.mode, self.input_size = StepMode.GRAPH, replay.input_size
        self.counts["sealed"] += steps
        self.sealed.staleness.replays += steps
        self._enter("training")
        with self._range("replay") if self._nsight else _NOTHING, self._stalls:
            return self.sealed.replay(replay, call)

    def _capture(
        self, fn: Callable[..., Any], call: StepArguments, known: Sealable, steps: int
    ) -> Replay | list[Finding]:
        self._enter("capturing")
        self.interrupted, start = True, time.perf_counter()
        with self._range("capture"):
            made = self.sealed.capture(fn, call, known, whole=steps == 1)
            if isinstance(made, list) and self.backend.gave_up_lanes:
                self._publish(Message(f"Going on without parallel branches: {made[0].message}", "warning"))
                made = self.sealed.capture(fn, call, known, whole=steps == 1)
        if not isinstance(made, Replay):
            for ddp in self._ddps:  # on every rank, since it makes DDP agree on its buckets again
                abandon_ddp_step(ddp)
                self._warmup_left = 3
            return made
        self.sealed.graphs += steps == 1
        nodes, seconds = round(made.graph.nodes / steps), time.perf_counter() - start
        memory = self.backend.memory
        self._publish(Captured(self._position(), nodes, memory, seconds, self.sealed.graphs, steps))
        self._announce()
        if self._nsight:
            torch.cuda.profiler.start()
        return made

    def _enter(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._publish(Phase(phase))

    def _publish(self, event: Event) -> None:
        self.owner.publish(event)

    def _position(self) -> int:
        return self.owner.position

    def _range(self, name: str) -> AbstractContextManager[object]:
        return torch.cuda.nvtx.range(f"cgtop {name}") if self._nsight else _NOTHING
