"""A graphed step as a guest in someone else's loop: a user's script, or Lightning's."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from ..config.schema import Graph
from ..graphs.backend import capturing
from ..graphs.nesting import first_foreign
from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.subject import Subject
from ..stepping._torch import scale_of, stages_of
from ..stepping.graphed_step import GraphedStep
from ..stepping.optimizers import GraphedOptimizer
from ..stepping.outcome import Deferred, StepResult
from ..stepping.parallel import FSDP_ON_TAPE, Parallel
from ..stepping.peers import Peers
from ..stepping.replay import StepArguments
from ..stepping.route import WhyEager
from ..stepping.schedulers import Schedulers, lr_sources
from ..stepping.surveys import Paths, Source, Survey, explained, take_survey
from .run_control import RunControl

_SPLIT_SCALER = "GradScaler's `unscale_`, `step` and `update` are partly inside the graphed function."
_MISSES_SHOWN = 4  # in a row: fewer come of a number that changes now and then


def checked_settings(warmup: int, max_graphs: int, force: bool, timeout: float | None) -> Graph:
    for name, value, least in (("warmup", warmup, 0), ("max_graphs", max_graphs, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"`{name}` is a whole number from {least} up, not {value!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"`timeout` is a number of seconds above 0, or None for no limit, not {timeout!r}")
    return Graph(warmup=warmup, max_graphs=max_graphs, force=force, timeout=timeout)


def _settings_of(scaler: GradScaler) -> tuple[float, ...]:
    return scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()


class GuestStep:
    """Gives results that stay valid, follows the numbers that the loop changes, and reports to `run`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        subject: Subject,
        settings: Graph,
        run: RunControl,
        *,
        scalers: Sequence[GradScaler] = (),
        schedulers: Sequence[LRScheduler] = (),
        sources: Callable[[], Iterable[Source]] = tuple,
        trusted: tuple[str, ...] = (),
        review: Callable[[Finding], Finding] = lambda found: found,
    ) -> None:
        """`sources` are the loop's numbers beside the lrs, and files under `trusted` may read them."""
        self._fn, self.subject, self.run = fn, subject, run
        self._sources, self._trusted = sources, trusted
        self.scaler = next((each for each in scalers if each.is_enabled()), None)
        self.optimizers: Sequence[GraphedOptimizer] = [
            GraphedOptimizer(each, subject.device) for each in subject.optimizers
        ]
        self._schedulers = Schedulers(schedulers, self.optimizers, self.defer, self.refuse)
        self._parallel = parallel = Parallel(subject.modules(), subject.device)
        self.peers = Peers.of_world() if parallel.ddps or parallel.sharded else Peers()
        self._deferred: list[Deferred] = []
        self._refusals: list[Finding] = []
        self._switches: tuple[bool, ...] = ()
        self._generation = self._agreed = self._misses = 0
        self._path_findings: dict[object, Finding] = {}
        self._path_fallback = ""
        self._fallen_back = (0,) * self.peers.size
        self._elsewhere: list[Finding] = []  # why another rank cannot replay, though this one could
        with parallel.on_stream():
            self.step = GraphedStep(
                self._call,
                subject,
                settings,
                run,
                optimizers=self.optimizers,
                peers=self.peers,
                review=lambda findings: [*self._refusals, *map(review, findings)],
            )
        self._paths = Paths(self._start_over)
        self.verifying = False  # the next call is to be verified first
        run.adopt(self)
        if parallel.sharded and subject.device.type == "cpu":
            self.step.report(FSDP_ON_TAPE)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.step.findings, *self._path_findings.values(), *self._elsewhere)

    @property
    def fallback(self) -> str:
        elsewhere = (f"rank {each.rank}: {each.headline}" for each in self._elsewhere)
        return self.step.fallback or self._path_fallback or next(elsewhere, "")

    def set_mode(self, wants_graph: bool) -> None:
        self.step.set_mode(wants_graph)

    def recapture(self) -> bool:
        return self.step.recapture()

    def release(self) -> None:
        self.step.release()

    def move_to(self, run: RunControl) -> None:
        """The script has entered or left a `watch` block."""
        self.run.steps.remove(self)
        self.run = self.step.owner = run
        run.adopt(self)

    def defer(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """From inside the step: call `fn` after it, and after each replay, with that replay's tensors."""
        self._deferred.append(Deferred(fn, args, kwargs))

    def refuse(self, why: Finding) -> None:
        """From inside the step: this path through it must not be replayed. It counts in a diagnosis."""
        self._refusals.append(why)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: Hashable = None) -> Any:
        """Calls of one `kind` run the same code, given the same answers from the loop's numbers."""
        step, parallel, rows = self.step, self._parallel, self.run.rows
        switches = self._switches = parallel.switches()
        kind = (kind, switches, self.scaler and _settings_of(self.scaler))
        path: Survey | None = None

        def consult(why: WhyEager | None) -> tuple[WhyEager | None, Hashable]:
            nonlocal path
            why, path = self._choose_path(why, args, kwargs, kind)
            variant: Hashable = (kind, path if path is not None and path.questions else None)
            if self.peers.size > 1:
                why, variant = self._vote(why, StepArguments.of(args, kwargs, variant))
            if self.verifying:
                self._verify(args, kwargs, variant)
            self._refusals.clear()
            return why, variant

        parallel.set_switches(None)
        try:
            _, outcome = step(args, kwargs, None, consult)
            switches = outcome.switches
        finally:
            parallel.set_switches(switches)
        parallel.count_call(self._switches)
        rows.called(step, outcome.updated)
        if self.scaler and rows.scaler is None:
            rows.scaler = self.scaler, self.subject.device
        result, metrics = outcome.deliver(path.live if path and step.why_eager is None else {})
        if metrics:
            rows.note(metrics)
        return result

    def _choose_path(
        self, why: WhyEager | None, args: tuple[Any, ...], kwargs: dict[str, Any], kind: Hashable
    ) -> tuple[WhyEager | None, Survey | None]:
        """The path that the call will take, if it may be replayed."""
        path = None
        if why is not None or self.step.generation != self._generation:
            self._generation = self.step.generation
            self._paths.clear()
        if why is None and self._parallel.warming(self._switches):
            why = WhyEager.WARMUP
        elif why is None and (path := self._paths.choose(kind, lambda: self._survey(args, kwargs))) is None:
            why = WhyEager.RARE_PATH
        if self._paths.missed or self._misses:
            self._explain_miss()
        return why, path

    def _vote(self, why: WhyEager | None, call: StepArguments) -> tuple[WhyEager | None, Hashable]:
        """All ranks must capture together, and NCCL needs all to replay or none. Gives a joint variant."""
        step = self.step
        started_over = step.generation != self._agreed
        own = self.step.fallback or self._path_fallback
        vote = [hash(call.signature), why is None, started_over, bool(self.run.commands), bool(own)]
        signatures, may_replays, starts, commands, fallen_back = zip(
            *self.peers.gather_numbers(vote), strict=True
        )
        if fallen_back != self._fallen_back:
            self._fallen_back = fallen_back
            causes = self.peers.gather([each for each in self.findings if own and each.headline == own][:1])
            self._elsewhere = [
                replace(each, rank=at) for at, theirs in enumerate(causes) for each in theirs if not own
            ]
            self.run.announce()
        if any(starts) and not started_over:
            self._start_over()
        self._agreed = step.generation
        self.run.summoned = any(commands)
        return why or (None if all(may_replays) else WhyEager.OTHER_RANK), signatures

    def _start_over(self) -> None:
        self.step.forget()
        self._generation = self.step.generation

    def _survey(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Survey:
        sources = [*lr_sources(self.subject.optimizers, self._schedulers.outermost), *self._sources()]
        if not sources:
            return Survey([], {})
        self.run.rows.interrupt()
        call = StepArguments.of(args, kwargs).copied()
        with self.step.backend.on_own_stream():
            return take_survey(self.subject, lambda: call.apply(self._outcome), sources, self._trusted)

    def _verify(self, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Hashable) -> None:
        self.verifying = False
        self.run.rows.interrupt()
        self.run.publish(self.step.verify([(args, kwargs)], variant, {}))

    def _call(self, *args: Any, **kwargs: Any) -> tuple[list[Tensor], StepResult]:
        outcome, device = self._outcome(*args, **kwargs), self.subject.device
        if foreign := first_foreign(outcome.node):
            message = (
                f"The step gives back a {type(foreign.value).__name__}, which a replay cannot make anew."
            )
            fix = "Return tensors, in any nesting of tuples, lists, mappings and dataclasses."
            self.refuse(finding("unsupported", message, fix=fix))
        # The doctor compares the device's work, so that is where it will see a number change.
        numbers = [] if capturing(device) else outcome.numbers()
        shown = [torch.full((), number, dtype=torch.float64, device=device) for number in numbers]
        return [*outcome.leaves, *shown], outcome

    def _outcome(self, *args: Any, **kwargs: Any) -> StepResult:
        device, self._deferred = self.subject.device, []
        metrics = {} if self.scaler is None else {"loss_scale": scale_of(self.scaler, device)}
        stages = self.scaler and stages_of(self.scaler)
        torch.clear_autocast_cache()  # under the caller's autocast, a cast would outlive its graph
        try:
            with self._parallel.switched(self._switches), self._schedulers.watched():
                result = self._fn(*args, **kwargs)
                switches = self._parallel.switches()
        finally:
            torch.clear_autocast_cache()
        if self.scaler and stages_of(self.scaler) != stages:
            self.refuse(
                finding("unsupported", _SPLIT_SCALER, fix="Move all three into it, or all out of it.")
            )
        updated = frozenset(id(each.optimizer) for each in self.optimizers if each.attempts)
        if overflows := [one for each in self.optimizers for one in each.attempts if one is not None]:
            metrics["skipped"] = sum(overflows[1:], overflows[0]).clamp(max=1)
        return StepResult(device, result, self._deferred, metrics, updated, switches)

    def _explain_miss(self) -> None:
        question = self._paths.missed
        self._misses = 0 if question is None else self._misses + 1
        if question is None and self._path_fallback:
            self._path_findings = {k: one for k, one in self._path_findings.items() if one.severity == "note"}
            self._path_fallback = ""
        elif question is None or (question.site.place, question.whole) in self._path_findings:
            return
        elif not question.whole or self._misses >= _MISSES_SHOWN:
            found = self._path_findings[question.site.place, question.whole] = explained(question)
            if question.whole:
                self._path_fallback = found.headline
        self.run.announce()
