"""The graphed step: warmup, diagnosis, a graph for each signature, and eager fallback."""

import gc
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..config.schema import Graph
from ..doctor.forecast.doctor import Doctor
from ..doctor.verify import verify
from ..graphs._torch import abandon_ddp_step, compilations, stop_ddp_timing
from ..graphs.backend import backend_for
from ..graphs.conditional import rehearsing
from ..graphs.nesting import flatten, unflatten
from ..protocol.events import Captured, Event, Message, Phase, StepMode, Verified
from ..protocol.findings import Finding
from ..purity._torch import is_compiled
from ..purity.snapshot import Snapshot
from ..purity.subject import Subject
from .edits import Edits
from .failure import describe_failure
from .fallback import Fallback
from .optimizers import GraphedOptimizer
from .owner import StepOwner
from .peers import Peers
from .replay import Replay, StepArguments
from .route import Consult, Route, WhyEager
from .signatures import Known, Signatures, refusal
from .staleness import Staleness
from .stalls import StallWatch

DDP_WARMUP = 11  # DDP rebuilds its buckets and times itself over its first ten steps


class GraphedStep:
    """Calls `fn`, eagerly or by replay, with the same effect on tensors either way.

    What a replay returns is valid until the next call. Use it from one thread.
    """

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
        lockstep: bool = False,
        compiled: bool = False,
        review: Callable[[Sequence[Finding]], Sequence[Finding]] = tuple,
    ) -> None:
        """`keeps_grads=False` promises that `fn` starts and ends with no gradients.
        With `peers`, all ranks must capture in the same call. `lockstep` sees to that, if all make the same
        calls with the same variant and call `expect_changes` together."""
        self._fn, self.subject, self._settings, self.owner = fn, subject, settings, owner
        self._keeps_grads, self.peers, self._review = keeps_grads, peers or Peers(), review
        self._lockstep = self.peers if lockstep else Peers()
        self._may_have_changed = True
        self.optimizers: Sequence[GraphedOptimizer] = optimizers or [
            GraphedOptimizer(each, subject.device) for each in subject.optimizers
        ]
        self.backend = backend_for(subject.device)
        self._stalls = StallWatch(
            subject.device,
            settings.timeout,
            self._publish,
            self._position,
            lambda cause: self.owner.give_up(cause),
        )
        self._doctor = Doctor(subject)
        self._edits = Edits(subject, self._publish)
        self._staleness = Staleness(self._doctor, self.optimizers)
        self._signatures = Signatures(settings.max_graphs)
        self._standing: list[Finding] = []
        models = subject.modules()
        self._compiled = compiled or any(map(is_compiled, (fn, *subject.roots, *models)))
        self._ddps = [m for top in models for m in top.modules() if isinstance(m, DistributedDataParallel)]
        for ddp in self._ddps:
            stop_ddp_timing(ddp)
        self._warmup = self._warmup_left = max(settings.warmup, DDP_WARMUP if self._ddps else 1)
        self._phase = ""
        self._fallback = Fallback(settings.force, lambda: self.owner.announce())
        self._wants_graph = True
        self.verifying = False  # a viewer has asked; the driver, which has the batches, calls `verify`
        self.why_eager: WhyEager | None = None  # of the last call
        self.generation = 0  # counts the times that all diagnoses were dropped
        self.mode = StepMode.WARMUP  # how the last call ran
        self.interrupted = False  # the last call also diagnosed, captured or compiled: do not time it
        self.input_size = 0  # elements in the last call's tensors

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._fallback.findings

    @property
    def fallback(self) -> str:
        """Why the step cannot be replayed, if it cannot."""
        return "" if self._fallback.cause is None else self._fallback.cause.headline

    def __call__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        variant: Hashable = None,
        consult: Consult | None = None,
    ) -> Any:
        """`variant` is whatever else, beside the arguments, chooses the graph. Or `consult` gives it."""
        call, replay, self.why_eager = self._route(args, kwargs, variant, consult)
        if replay is not None:
            return self._replay(replay, call)
        return self._eager(partial(self._run, *args, **kwargs), call)

    def _route(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Hashable, consult: Consult | None
    ) -> Route:
        """The one place that decides how a call runs. It captures a graph that is due."""
        why = self._hindrance()
        if consult is not None:
            why, variant = consult(why)
        self.interrupted = False
        call = StepArguments.of(args, kwargs, variant)
        if why is not None:
            return Route(call, None, why)
        if replay := self._signatures.replay_for(call):
            return Route(call, replay, None)
        if problem := refusal(call.node, call.leaves, self.subject.device):
            self._fallback.add([problem], hard=True)
            return Route(call, None, WhyEager.FINDING)
        known = self._signatures.get(call)
        if known is None or not known.warm:
            return Route(call, None, WhyEager.NEW_SIGNATURE)
        if not self._signatures.has_room(known):
            return Route(call, None, WhyEager.NO_ROOM)
        replay = self._diagnose_and_capture(call, known)
        return Route(call, replay, None if replay else WhyEager.FINDING)

    def many(self, block: Tensor, constants: tuple[Hashable, ...], variant: Hashable) -> Any:
        """`fn(row, *constants)` for each row, in one launch, with the results stacked.

        None if that is not possible now: go one row at a time.
        """
        self.interrupted = False
        one = StepArguments.of((block[0], *constants), {}, variant)
        known = self._signatures.get(one)
        if known is None or not known.replays or self._hindrance() or not known.replays:
            return None
        call = StepArguments.of((block, *constants), {})
        if len(block) not in known.unrolled:
            known.unrolled[len(block)], errors = self._capture(self._run_rows, call, known, len(block))
            for error in errors[:1]:
                self._publish(Message(f"Going on with one step a launch: {error.message}", "warning"))
        unrolled = known.unrolled[len(block)]
        return None if unrolled is None else self._replay(unrolled, call)

    def set_mode(self, wants_graph: bool) -> None:
        if not wants_graph:
            self.release()
        self._wants_graph = wants_graph

    def recapture(self) -> bool:
        """Load any edits to the user's code, and capture again, in graph mode. True if there were any."""
        edited = any(self.peers.gather(self._edits.load()))
        self.release()
        if edited or self._fallback.cause is not None:
            self._start_over(self._warmup if edited else 0)
            self._staleness.pardon()
            self._fallback.start_over(self._standing)
        self.set_mode(True)
        return edited

    def report(self, *findings: Finding) -> None:
        """Add the driver's own findings. They outlast recaptures, and `graph.force` does not lift them."""
        self._standing += [each for each in findings if each not in self._standing]
        self._fallback.add(findings, hard=True)

    def verify(
        self,
        calls: Sequence[tuple[tuple[Any, ...], dict[str, Any]]],
        variant: Hashable,
        extra: Mapping[str, Tensor],
    ) -> Verified:
        """Run `calls` eagerly and by replay, from one snapshot, and compare. Nothing is left changed."""
        self.verifying = False
        taken = [StepArguments.of(args, kwargs, variant) for args, kwargs in calls]
        taken = [call for call in taken if call.signature == taken[0].signature]
        known = self._signatures.get(taken[0])
        if self._warmup_left or known is None or not known.warm:
            return Verified(
                self._position(), False, "Not verified: this batch shape has not been warmed up.", False
            )
        self._enter("verifying")
        if self._signatures.graphs:
            self._hindrance()  # drops stale graphs
        replay, temporary = self._signatures.replay_for(taken[0]), False
        if replay is None:
            snapshot, temporary = Snapshot(self.subject), True
            replay, _ = self._capture(self._run, taken[0], known, 0)
            snapshot.restore()
            if replay is None:
                return Verified(self._position(), False, "Not verified: the step cannot be captured.", False)

        def losses(run: Callable[[StepArguments], Any]) -> list[Tensor]:
            firsts = (flatten(run(call.copied()))[0][:1] for call in taken)
            return [tensor.detach().flatten()[:1].clone() for first in firsts for tensor in first]

        mode = self.mode
        eager = partial(losses, lambda call: call.apply(self._run))
        try:
            same, message = verify(self.subject, eager, partial(losses, partial(self._replay, replay)), extra)
        except RuntimeError as error:  # such as a shape that follows the data, on the tape
            same, message = False, f"The replay raised: {describe_failure(error)}"
        self.mode = mode
        if temporary:
            self.release()
        return Verified(self._position(), same, message)

    def release(self) -> None:
        """Free the graphs. They are captured again when needed."""
        self.backend.release()
        self._signatures.drop_graphs()

    def forget(self) -> None:
        """Free the graphs, and diagnose again before the next capture."""
        self.release()
        self._start_over(self._warmup_left)

    def _hindrance(self) -> WhyEager | None:
        """What keeps any call from using a graph now. Drops the graphs that have gone stale."""
        if self._warmup_left or not self._wants_graph or self._fallback.cause is not None:
            if self._signatures.graphs:
                self.release()
            if self._warmup_left:
                return WhyEager.WARMUP
            return WhyEager.FINDING if self._wants_graph else WhyEager.ASKED
        if self._signatures.graphs and self._signatures.any_closed():
            self.release()
        look, self._may_have_changed = self._may_have_changed, self._lockstep.size == 1
        if self._signatures.graphs and look and (change := self._staleness.change(self._lockstep)):
            self.forget()
            if self._staleness.hopeless:
                self._fallback.add([change], hard=True)
                return WhyEager.FINDING
            self._publish(Message(f"Capturing again: {change.message}"))
        return None

    def expect_changes(self) -> None:
        """The user's code has run. In lockstep, graphs are checked only after that, to spare meetings."""
        self._may_have_changed = True

    def _start_over(self, warmup: int) -> None:
        self.generation += 1
        self._doctor.forget()
        self._signatures.clear()
        self._warmup_left = max(self._warmup_left, warmup)

    def _replay(self, replay: Replay, call: StepArguments) -> Any:
        for optimizer in self.optimizers:
            optimizer.push_lrs()
        self.mode, self.input_size = StepMode.GRAPH, replay.input_size
        self._enter("training")
        with self._range("replay"), self._stalls:
            return replay(call)

    def _eager(self, run: Callable[[], Any], call: StepArguments) -> Any:
        self._edits.try_out(lambda: call.copied().apply(self._run))
        known = (
            self._signatures.add(call) if self._fallback.cause is None or self._warmup_left else Known(True)
        )
        warming, compiled = self._warmup_left > 0, compilations()
        self.mode, self.input_size = StepMode.WARMUP if warming else StepMode.EAGER, call.size
        self._enter("compiling" if self._compiled and not known.warm else "warmup" if warming else "training")
        with self._range("eager step"), nullcontext() if known.warm else rehearsing():
            result = self._doctor.watch(run) if warming else run()
        self._warmup_left -= warming
        self.interrupted |= compilations() != compiled
        if self._signatures.graphs:
            self._staleness.after_step()
        self.expect_changes()
        if not known.warm:
            settled = compilations() == compiled and all(each.ready for each in self.optimizers)
            known.warm = all(self._lockstep.gather(settled))
        if self._signatures.graphs and compilations() != compiled:
            self._publish(Message("torch.compile compiled the model again, for a batch with no graph yet."))
        if self._wants_graph and (note := self._signatures.too_many()):
            self._fallback.add([note])
        return result

    def _diagnose_and_capture(self, call: StepArguments, known: Known) -> Replay | None:
        self._fallback.add((each for optimizer in self.optimizers for each in optimizer.findings), hard=True)
        if not known.examined:
            self._enter("diagnosing")
            self.interrupted, probe = True, call.copied()
            diagnosis = self._doctor.examine(partial(probe.apply, self._run), probe.leaves)
            known.examined, known.generators = True, diagnosis.generators
            self._fallback.add(self.peers.pooled(self._review(diagnosis.findings)))
            self._edits.keep()
        if self._fallback.cause is None:
            replay, errors = self._capture(self._run, call, known, 1)
            self._fallback.add(errors, hard=True)
            if replay is not None:
                known.replays.append(replay)
                self._signatures.recount()
                return replay
        self.release()
        return None

    def _capture(
        self, fn: Callable[..., Any], call: StepArguments, known: Known, steps: int
    ) -> tuple[Replay | None, list[Finding]]:
        """`steps` is 0 for a graph that will not train."""
        self._enter("capturing")
        self.interrupted, start = True, time.perf_counter()
        for optimizer in self.optimizers:
            optimizer.push_lrs()
        snapshot, errors = Snapshot(self.subject), []
        try:
            with self._range("capture"):
                replay = Replay(self.backend, fn, call, known.generators, self._parameters(), self._stepped)
        except Exception as error:
            errors = [self._doctor.explain(error)]
        if errors := self.peers.pooled(errors):
            snapshot.restore()
            gc.collect()  # the traceback's frames hold the capture's tensors, and so its pool
            for ddp in self._ddps:  # on every rank, since it makes DDP agree on its buckets again
                abandon_ddp_step(ddp)
                self._warmup_left = 3
            return None, errors
        replay.keep_alive = snapshot  # an eager step may rebind a cached tensor that this graph reads
        if self._signatures.graphs:
            self._staleness.after_step()
            self.expect_changes()
        else:
            self._staleness.accept()
        if steps:
            nodes, graphs = round(replay.graph.nodes / steps), self._signatures.graphs + (steps == 1)
            seconds = time.perf_counter() - start
            self._publish(Captured(self._position(), nodes, self.backend.memory, seconds, graphs, steps))
            if self._settings.nsight and self.subject.device.type == "cuda":
                torch.cuda.profiler.start()
        return replay, []

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with self.backend.on_own_stream(), ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.attached())
            return self._fn(*args, **kwargs)

    def _run_rows(self, block: Tensor, *constants: Hashable) -> Any:
        results = [flatten(self._run(row, *constants)) for row in block.unbind()]
        columns = zip(*(leaves for leaves, _ in results), strict=True)
        return unflatten(results[0][1], map(torch.stack, columns))

    def _parameters(self) -> list[Tensor]:
        if not self._keeps_grads:
            return []
        owned = [p for module in self.subject.modules() for p in module.parameters()]
        updated = [
            p for each in self.subject.optimizers for group in each.param_groups for p in group["params"]
        ]
        return list(dict.fromkeys(owned + updated))

    def _stepped(self) -> set[int]:
        return set().union(*(optimizer.stepped() for optimizer in self.optimizers))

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
