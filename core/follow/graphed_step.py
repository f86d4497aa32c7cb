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
from torch.nn.parallel import DistributedDataParallel

from ..config.schema import Graph
from ..graphs._torch import abandon_ddp_step, compilations, stop_ddp_timing
from ..graphs.backend import backend_for
from ..graphs.nesting import flatten, unflatten
from ..protocol.events import Captured, Event, Message, Phase, StepMode, Verified
from ..protocol.findings import Finding, dearest_first
from ..purity._torch import is_compiled
from ..purity.subject import Subject
from ..stepping.edits import Edits
from ..stepping.optimizer_set import OptimizerSet
from ..stepping.optimizers import GraphedOptimizer
from ..stepping.owner import StepOwner
from ..stepping.parallel import DDP_WARMUP, is_sharded
from ..stepping.peers import Peers
from ..stepping.replay import Replay, StepArguments
from ..stepping.route import Ballot, Route, Vote, Way, Why, agreed
from ..stepping.sealed_step import SealedStep
from ..stepping.signatures import Sealable, refusal, too_many
from ..stepping.stalls import StallWatch
from .followed_step import FollowedStep
from .verifying import compare_ways

WATCHED_WARMUP = 2  # the last calls of the warm-up: one to find the code that runs, one to judge it
MOST_ADOPTIONS = 8  # of new optimizers, that each give sealing another try


class GraphedStep:
    """What a sealed call returns is valid until the next call. Use it from one thread."""

    _graphs_shown: int  # of the follower's
    _capturing: float  # seconds spent on the others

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
        """`keeps_grads=False` promises that `fn` starts and ends with no gradients, and owns its arguments.

        With `peers`, either `vote` is asked at each call, or all ranks make the same calls with the same
        variant and call `expect_changes` together. The driver answers for the code under `trusted`.
        """
        self._fn, self.subject, self._settings, self.owner = fn, subject, settings, owner
        self.peers, self._vote, self._may_have_changed = peers or Peers(), vote, True
        self._optimizers = OptimizerSet(subject, optimizers)
        self.optimizers: Sequence[GraphedOptimizer] = self._optimizers.all
        self.backend = backend_for(subject.device)
        give_up = lambda cause: self.owner.give_up(cause)  # noqa: E731 (the owner can change)
        self._stalls = StallWatch(subject.device, settings.timeout, self._publish, self._position, give_up)
        self._edits = Edits(subject, self._publish)
        models = self._models = subject.modules()
        parts = [part for top in models for part in top.modules()]
        self._compiled = compiled or any(map(is_compiled, (fn, *subject.roots, *parts)))
        self._ddps = [part for part in parts if isinstance(part, DistributedDataParallel)]
        for ddp in self._ddps:
            stop_ddp_timing(ddp)
        self._sharded = is_sharded(parts)
        self.sealed = SealedStep(
            self._run, subject, settings, self.backend, self.optimizers, self.peers, keeps_grads, trusted,
            self._compiled,
        )  # fmt: skip
        self._new_follower()
        self._warmup = self._warmup_left = max(settings.warmup, DDP_WARMUP if self._ddps else 1)
        self._adoptions = 0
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
        call = StepArguments.of(args, kwargs, variant)
        route = self.route = self._route(call, hold)
        if route.replay is not None:
            return self._replay(route.replay, call)
        self._edits.try_out(lambda: call.copied().apply(self._run))
        compiled, warming = compilations(), route.why is Why.WARMUP
        self.mode, self.input_size = StepMode.WARMUP if warming else StepMode.EAGER, call.size
        is_new = route.why in (Why.WARMUP, Why.NEW_SIGNATURE)
        self._enter("compiling" if self._compiled and is_new else "warmup" if warming else "training")
        try:
            with (
                self._range(f"{route.way.name.lower()} step"),
                self._optimizers.noticing(route.way is not Way.WATCHED),
            ):
                result = self._run_python(route, call, args, kwargs)
        finally:
            self.counts["followed" if self.mode == StepMode.GRAPH else "eager"] += 1
        self._warmup_left -= warming and self._warmup_left > 0
        self.interrupted |= compilations() != compiled
        self._may_have_changed = True
        if not self._warmup_left:
            self._edits.keep()
        if self._optimizers.adopt(self.sealed.take_optimizers()):
            self._adoptions += 1
            self._unseal(self.sealed.reasons if self._adoptions > MOST_ADOPTIONS else ())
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
            made = self._capture(self._run_rows, call, known, len(block))
            known.unrolled[len(block)] = made if isinstance(made, Replay) else None
            for error in [] if isinstance(made, Replay) else made[:1]:
                self._publish(Message(f"Going on with one step a launch: {error.message}", "warning"))
        if (unrolled := known.unrolled[len(block)]) is None:
            return None
        self.route = route
        return self._replay(unrolled, call, len(block))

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
            self._new_follower()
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
        taken = [StepArguments.of(args, kwargs, variant) for args, kwargs in calls]
        taken = [call for call in taken if call.signature == taken[0].signature]
        route = self._route(taken[0], False) if self._wants_graph else None
        if route is None or (route.replay is None and not self.followed):
            why = (
                "the run is in eager mode" if route is None else "no graph has run a batch of this shape yet"
            )
            return Verified(self._position(), False, f"Not verified: {why}.", False)
        self._enter("verifying")

        def by_graphs(call: StepArguments) -> Any:
            if route.replay is not None:
                return self.sealed.replay(route.replay, call)
            with self._follower_stream():
                return self._followed(partial(call.apply, self._run_in_place), may_watch=False)[0]

        same, message = compare_ways(
            self.subject, taken, lambda call: call.apply(self._run), by_graphs, extra
        )
        return Verified(self._position(), same, message)

    def release(self) -> None:
        """Free the graphs. They are captured again when needed."""
        self.sealed.release()
        self._followed.follower.release()

    def expect_changes(self) -> None:
        """The user's code has run. To spare meetings, ranks with no `vote` check their graphs only then."""
        self._may_have_changed = True

    def _route(self, call: StepArguments, hold: bool, many: bool = False) -> Route:
        """The one place that decides how a call runs. It captures a graph that is due, unless `many`."""
        sealed = self.sealed
        key = sealed.key_of(call)
        route = self._own_route(call, key, hold)
        known = sealed.known(key) if route.way is Way.SEALED else None
        stale = self._staleness(known, call)
        own = Ballot(hash(key), route.way.value, stale is not None, bool(known) and sealed.spot_check_due)
        ballots = self._ballots(own, known)
        if any(each.stale for each in ballots):
            return self._after_change(self.peers.pooled([] if stale is None else [stale])[0])
        route = agreed(route, ballots)
        if known is None or route.way is not Way.SEALED:
            return route
        if any(each.spot_check for each in ballots):
            self._may_have_changed = True  # so that the ranks meet again, if this was only a question
            return Route(Way.WATCHED, Why.SPOT_CHECK)
        joint = tuple(each.signature for each in ballots) if self._vote and len(ballots) > 1 else ()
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
            watches = (
                self._wants_graph and not (hopeless or self.held) and 0 < self._warmup_left <= WATCHED_WARMUP
            )
            watches = watches and refusal(call.node, call.leaves, self.subject.device) is None
            return Route(Way.WATCHED if watches else Way.EAGER, Why.WARMUP)
        if not self._wants_graph or self.held:
            return Route(Way.EAGER, Why.ASKED)
        if hopeless:
            return self._with_python(Why.FINDING)
        if self.sealed.known(key) is not None:
            return Route(Way.SEALED, Why.PURE)
        if problem := refusal(call.node, call.leaves, self.subject.device):
            return self._not_this_call(Why.FINDING, problem)
        if self.sealed.full:
            return self._not_this_call(Why.NO_ROOM, too_many(self._settings.max_graphs))
        return Route(Way.WATCHED, Why.NEW_SIGNATURE)

    def _staleness(self, known: Sealable | None, call: StepArguments) -> Finding | None:
        if known is None or not self._may_have_changed:
            return None
        in_lockstep = self.peers.size > 1 and self._vote is None
        return self.sealed.change(None if in_lockstep else known) or self.sealed.hindrance(known, call)

    def _ballots(self, own: Ballot, known: Sealable | None) -> list[Ballot]:
        if self.peers.size == 1:
            return [own]
        if self._vote is not None:
            return self._vote(own)
        if known is None or not self._may_have_changed:
            return [own._replace(spot_check=False)]
        self._may_have_changed = False
        return self.peers.gather(own)

    def _after_change(self, change: Finding) -> Route:
        if change.effect == "python" or self.sealed.staleness.is_hopeless():
            self._unseal([change])
            return self._with_python(Why.FINDING)
        self._publish(Message(f"Capturing again: {change.message}"))
        self.sealed.forget()
        return Route(Way.WATCHED, Why.NEW_SIGNATURE)

    def _with_python(self, why: Why) -> Route:
        # FSDP frees and gathers its weights around each module, where no graph can follow.
        if self._sharded or self.sealed.unfollowable:
            return Route(Way.EAGER, why)
        return Route(Way.FOLLOWED, why)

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
        payoff = self._followed.payoff
        if route.way is Way.FOLLOWED and (payoff is None or payoff.follows()):
            return self._follow(args, kwargs)
        if route.way is Way.FOLLOWED:
            self.route = Route(Way.EAGER, Why.DOES_NOT_PAY)
            if self._followed.follower.store.graphs:  # or an eager call would need its memory beside theirs
                self._followed.follower.release()
            if payoff is not None and payoff.aside and not self.fallback:
                self._announce()
            with self._follower_stream():
                return self._run_in_place(*args, **kwargs)
        if payoff is not None:
            payoff.skip()
        if route.way is Way.EAGER:
            if self._warmup_left == 1 and refusal(call.node, call.leaves, self.subject.device):
                return self.sealed.glance(args, kwargs)
            with self._follower_stream():
                return self._run_in_place(*args, **kwargs)
        self.interrupted = True
        result = self.sealed.watch(call, args, kwargs)
        if self.sealed.reasons:
            self._announce()
            if route.why is Why.SPOT_CHECK:
                self._publish(
                    Message(f"The step is no longer sealed. {self.sealed.reasons[0].headline}", "warning")
                )
        return result

    def _follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        followed = self._followed
        with self._follower_stream():
            result, news = followed(partial(self._run_in_place, *args, **kwargs))
        self.mode = StepMode.GRAPH if followed.replayed else StepMode.EAGER
        self.interrupted |= followed.follower.interrupted
        store = followed.follower.store
        if store.graphs > self._graphs_shown and not followed.follower.interrupted:
            seconds, self._capturing = self._capturing, 0.0
            self._publish(Captured(self._position(), store.nodes, store.memory, seconds, store.graphs))
        if not followed.follower.interrupted:
            self._graphs_shown = store.graphs
        if news:
            self._announce()
        return result

    def _new_follower(self) -> None:
        self._followed = FollowedStep(
            self.subject.device, self.backend.stream, [] if self._compiled else self._models
        )
        self._followed.follower.store.around_launch = self._stalls
        self._followed.follower.on_capture = self._note_capture
        self._graphs_shown, self._capturing = 0, 0.0

    def _note_capture(self, seconds: float) -> None:
        self._capturing += seconds

    def _announce(self) -> None:
        followed = self._followed
        lines = {each.place for each in followed.findings if each.place}
        python = [*self._standing, *self.sealed.reasons, *self._notes.values()]
        python = [
            replace(each, severity="note", effect="python", seconds=followed.seconds) for each in python
        ]
        found = [*followed.findings, *(each for each in python if each.place not in lines)]
        found += [one for each in self.optimizers for one in each.findings if one.severity == "note"]
        cause = python[0] if python and self._sharded else followed.fallback
        cause = (python and self.sealed.unfollowable) or cause
        found += [cause] if cause is not None and cause not in found else []
        self.findings, self.fallback = (
            dearest_first(list(dict.fromkeys(found))),
            "" if cause is None else cause.headline,
        )
        self.owner.announce()

    def _replay(self, replay: Replay, call: StepArguments, steps: int = 1) -> Any:
        self.mode, self.input_size = StepMode.GRAPH, replay.input_size
        self.counts["sealed"] += steps
        self.sealed.staleness.replays += steps
        self._enter("training")
        with self._range("replay"), self._stalls:
            return self.sealed.replay(replay, call)

    def _capture(
        self, fn: Callable[..., Any], call: StepArguments, known: Sealable, steps: int
    ) -> Replay | list[Finding]:
        self._enter("capturing")
        self.interrupted, start = True, time.perf_counter()
        with self._range("capture"):
            made = self.sealed.capture(fn, call, known, whole=steps == 1)
        if not isinstance(made, Replay):
            for ddp in self._ddps:  # on every rank, since it makes DDP agree on its buckets again
                abandon_ddp_step(ddp)
                self._warmup_left = 3
            return made
        self.sealed.graphs += steps == 1
        nodes, seconds = round(made.graph.nodes / steps), time.perf_counter() - start
        self._publish(
            Captured(self._position(), nodes, self.backend.memory, seconds, self.sealed.graphs, steps)
        )
        self._announce()
        if self._settings.nsight and self.subject.device.type == "cuda":
            torch.cuda.profiler.start()
        return made

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with self.backend.on_own_stream(), self._optimizers.attached():
            return self._fn(*args, **kwargs)

    def _run_in_place(self, *args: Any, **kwargs: Any) -> Any:
        with self._optimizers.attached():
            return self._fn(*args, **kwargs)

    def _follower_stream(self) -> AbstractContextManager[None]:
        """Autograd nodes that outlive a call, as DDP's do, must be made on the stream that sealing uses."""
        lasting = self._ddps or self._sharded or self._settings.force
        return self.backend.on_own_stream() if lasting else nullcontext()

    def _run_rows(self, block: Tensor, *constants: Hashable) -> Any:
        results = [flatten(self._run(row, *constants)) for row in block.unbind()]
        columns = zip(*(leaves for leaves, _ in results), strict=True)
        return unflatten(results[0][1], map(torch.stack, columns))

    def _enter(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._publish(Phase(phase))

    def _publish(self, event: Event) -> None:
        self.owner.publish(event)

    def _position(self) -> int:
        return self.owner.position

    def _range(self, name: str) -> AbstractContextManager[object]:
        on = self._settings.nsight and self.subject.device.type == "cuda"
        return torch.cuda.nvtx.range(f"cgtop {name}") if on else nullcontext()
