"""The step of `cgtop check`: it is probed, and then captured as one graph or not at all."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from ..doctor.forecast.doctor import Doctor
from ..follow.graphed_step import GraphedStep
from ..graphs._torch import compilations
from ..graphs.conditional import rehearsing
from ..protocol.codes import CODES
from ..protocol.findings import Finding, errors_first
from ..stepping.replay import StepArguments
from ..stepping.route import Route, Way, Why

_KEPT_STATE = (
    "Lightning's hooks may read it, so the step's Python must keep running. Use "
    "self.log(..., on_epoch=True), keep the value in a buffer, or return it and collect it in "
    "on_train_batch_end."
)


class ForecastStep(GraphedStep):
    """Make it a RunControl's `step_class`, with `graph.force`: it is sealed on the forecast's word.

    Its findings keep their severities, and any error is its `fallback`. It is never followed.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._forecast: list[Finding] = []
        self._warm: set[Hashable] = set()  # signatures that have run, so that their lazy state exists
        self._examined: set[Hashable] = set()
        super().__init__(*args, **kwargs)
        self.sealed.judges_ops = False

    @cached_property
    def _doctor(self) -> Doctor:
        return Doctor(self.subject)

    def _own_route(self, call: StepArguments, key: Hashable, hold: bool) -> Route:
        if self._warmup_left or hold:
            return Route(Way.EAGER, Why.WARMUP)
        is_new = not (self.fallback or call.signature in self._examined)
        if is_new and self._refusal(call) is None:
            if call.signature not in self._warm:
                return Route(Way.EAGER, Why.NEW_SIGNATURE)
            self._examine(call)
        return Route(Way.EAGER, Why.FINDING) if self.fallback else super()._own_route(call, key, hold)

    def _with_python(self, why: Why) -> Route:
        return Route(Way.EAGER, why)

    def _run_python(
        self, route: Route, call: StepArguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        run, compiled = partial(super()._run_python, route, call, args, kwargs), compilations()
        if route.way is Way.WATCHED:
            return run()
        with nullcontext() if call.signature in self._warm else rehearsing():
            result = self._doctor.watch(run) if route.why is Why.WARMUP else run()
        if compilations() == compiled and all(each.ready for each in self.optimizers):
            self._warm.add(call.signature)
        return result

    def _examine(self, call: StepArguments) -> None:
        self._enter("diagnosing")
        self.interrupted, probe = True, call.copied()
        self._forecast += [one for each in self.optimizers for one in each.findings]
        self._forecast += map(
            self._reviewed, self._doctor.examine(partial(probe.apply, self._run), probe.leaves)
        )
        self._examined.add(call.signature)
        self._announce()

    def _reviewed(self, found: Finding) -> Finding:
        return found

    def _announce(self) -> None:
        met = [*self._standing, *self.sealed.reasons, *self._notes.values()]
        met = [replace(each, severity=CODES[each.code].severity, effect=None) for each in met]
        self.findings = errors_first(_one_a_place([*self._forecast, *met]))
        self.fallback = next((each.headline for each in self.findings if each.severity == "error"), "")
        self.owner.announce()


class LightningForecastStep(ForecastStep):
    def _reviewed(self, found: Finding) -> Finding:
        """Python state that stops changing is an error here: an epoch's hooks often read what a step kept."""
        if found.keeps_state:
            return replace(found, severity="error", code="host-state", fix=_KEPT_STATE)
        return found


def _one_a_place(findings: Iterable[Finding]) -> Iterable[Finding]:
    first: dict[Hashable, Finding] = {}
    for each in findings:
        first.setdefault((each.code, (each.place, each.op) if each.line else each.message), each)
    return first.values()
