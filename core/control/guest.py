"""A graphed step as a guest in someone else's loop: a user's script, or Lightning's."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.amp import GradScaler

from ..config.schema import Branches, Graph
from ..graphs.backend import capturing
from ..graphs.nesting import containers_in, first_foreign, flatten
from ..graphs.opaque import own_ops
from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.subject import Subject
from ..stepping._torch import scale_of
from ..stepping.overrides import overriding
from ..stepping.parallel import FSDP_ON_TAPE, Parallel
from ..stepping.peers import Peers
from ..stepping.route import Ballot, Way
from .results import Deferred, StepResult, uncopyable
from .run_control import RunControl

_CUT = (
    "graphed gives detached results, and this function ran no backward, so no gradient can flow through what "
    "it returns. Move the loss and `backward` into it, or call it under torch.no_grad()."
)


def checked_settings(
    warmup: int, max_graphs: int, force: bool, timeout: float | None, branches: Branches
) -> Graph:
    for name, value, least in (("warmup", warmup, 0), ("max_graphs", max_graphs, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"`{name}` is a whole number from {least} up, not {value!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"`timeout` is a number of seconds above 0, or None for no limit, not {timeout!r}")
    if not isinstance(branches, bool) and branches != "auto":
        raise ValueError(f'`branches` is True, False or "auto", not {branches!r}')
    return Graph(warmup=warmup, max_graphs=max_graphs, force=force, timeout=timeout, branches=branches)


def _settings_of(scaler: GradScaler) -> tuple[float, ...]:
    return scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()


class GuestStep:
    """Gives results that stay valid, and reports to `run`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        subject: Subject,
        settings: Graph,
        run: RunControl,
        *,
        scalers: Sequence[GradScaler] = (),
        trusted: tuple[str, ...] = (),
    ) -> None:
        """The driver answers for what code in the files under `trusted` does in a sealed call."""
        self._fn, self.subject, self.run = fn, subject, run
        self.scaler = next((each for each in scalers if each.is_enabled()), None)
        self._parallel = parallel = Parallel(subject.modules(), subject.device)
        self.peers = Peers.of_world() if parallel.ddps or parallel.sharded else Peers()
        self._deferred: list[Deferred] = []
        self._switches: tuple[bool, ...] = ()
        self._warned = False
        with parallel.on_stream():
            self.step = run.step_class(
                self._call, subject, settings, run, peers=self.peers, vote=self._vote, trusted=trusted
            )
        self.optimizers = self.step.optimizers
        self.step.sealed.scalers = [each for each in scalers if each.is_enabled()]
        self.reports = True  # its calls count in the run's rows
        self.verifying = False  # the next call is to be verified first
        self.is_rehearsal = False  # the step's Python runs for a verification, and must leave no trace
        run.adopt(self)
        if parallel.sharded and subject.device.type == "cpu":
            self.step.report(FSDP_ON_TAPE)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.step.findings

    @property
    def fallback(self) -> str:
        return self.step.fallback

    @property
    def is_watched(self) -> bool:
        """From inside the step: whether this call may be judged for sealing."""
        return self.step.route.way is Way.WATCHED

    def set_mode(self, wants_graph: bool) -> None:
        self.step.set_mode(wants_graph)

    def hold(self, held: bool) -> None:
        self.step.hold(held)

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
        """From inside the step: call `fn` after it, and after each sealed call, with that call's tensors.

        They must have no history, and the rest of the step must not write to them.
        """
        self._deferred.append(Deferred(fn, args, kwargs))

    def object_to_sealing(self, why: Finding) -> None:
        """From inside the step: its Python must keep running."""
        if self.is_watched:
            self.step.sealed.objections.append(why)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: Hashable = None) -> Any:
        """`kind` is whatever else than the arguments and the guarded state decides what the call does."""
        step, parallel, rows = self.step, self._parallel, self.run.rows
        if self.reports and torch.is_grad_enabled():
            self.run.layers.batches.note(rows.steps + 1, args[0] if len(args) == 1 else args or kwargs)
        switches = self._switches = parallel.switches()
        kind = (kind, switches, self.scaler and _settings_of(self.scaler))
        parallel.set_switches(None)
        try:
            if self.verifying:
                self.verifying = False
                rows.interrupt()
                with overriding(vars(self), is_rehearsal=True):
                    self.run.publish(step.verify([(args, kwargs)], kind, {}))
            _, outcome = step(args, kwargs, kind, hold=parallel.warming(switches))
            switches = outcome.switches
        finally:
            parallel.set_switches(switches)
        parallel.count_call(self._switches)
        if self.reports:
            rows.called(step, outcome.updated)
            if self.scaler and rows.scaler is None:
                rows.scaler = self.scaler, self.subject.device
        ran_backward, step.sealed.ran_backward = step.sealed.ran_backward, None
        if outcome.learns and ran_backward is False and not self._warned:
            self._warned = True
            warnings.warn(_CUT, stacklevel=4)
        result, metrics = outcome.deliver()
        if metrics and self.reports:
            rows.note(metrics)
        return result

    def _vote(self, own: Ballot) -> list[Ballot]:
        rows = self.peers.gather_numbers([*own, bool(self.run.commands)])
        self.run.summoned = any(row[-1] for row in rows)
        return [Ballot(signature, way, bool(stale), bool(check)) for signature, way, stale, check, _ in rows]

    def _call(self, *args: Any, **kwargs: Any) -> tuple[list[torch.Tensor], StepResult]:
        device, self._deferred = self.subject.device, []
        metrics = {} if self.scaler is None else {"loss_scale": scale_of(self.scaler, device)}
        torch.clear_autocast_cache()  # under the caller's autocast, a cast would outlive its graph
        try:
            with self._parallel.switched(self._switches):
                result = self._fn(*args, **kwargs)
                switches = self._parallel.switches()
        finally:
            torch.clear_autocast_cache()
        updated = frozenset(id(each.optimizer) for each in self.optimizers if each.attempts)
        if overflows := [one for each in self.optimizers for one in each.attempts if one is not None]:
            metrics["skipped"] = sum(overflows[1:], overflows[0]).clamp(max=1)
        with own_ops():
            outcome = StepResult(
                device,
                result,
                self._deferred,
                metrics,
                updated,
                switches,
                self.step.sealed.lasting,
                self.is_watched or self.is_rehearsal,
            )
        if self.is_watched and not capturing(device):
            self._judge_result(result, outcome)
        return outcome.leaves, outcome

    def _judge_result(self, result: object, outcome: StepResult) -> None:
        foreign = first_foreign(outcome.node)
        if what := f"a {type(foreign.value).__name__}" if foreign else uncopyable(result):
            message = f"The step gives back {what}, which a replay cannot make anew."
            fix = "Return tensors, in any nesting of tuples, lists, mappings and dataclasses."
            self.object_to_sealing(finding("unsupported", message, fix=fix))
        else:
            self.step.sealed.returned = [*flatten(result)[0], *containers_in(result)]
