"""Runs a finished stretch, as a graph or eagerly, and keeps the plans for that."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from time import perf_counter
from typing import Any

import torch

from ..doctor.rules import Verdict
from . import causes
from .calls.context import INFERENCE, STREAM, UNUSUAL, Context, nothing_unusual, on_stream
from .calls.recording import RecordedCall
from .calls.stretch import Stretch
from .costs import Costs
from .launching.early_reads import EarlyReads
from .launching.plans import Plan
from .launching.segment import Segment
from .launching.sharing import SECOND_ORDER, Sharing
from .launching.store import GraphStore


class StretchRunner:
    """`captured` is given the seconds that each capture took."""

    def __init__(
        self,
        store: GraphStore,
        costs: Costs,
        sharing: Sharing,
        early: EarlyReads,
        captured: Callable[[float], None],
    ) -> None:
        self._store, self._costs, self._sharing, self._early = store, costs, sharing, early
        self._captured = captured
        self.plans: list[Plan] = []

    def run(
        self, stretch: Stretch, live: tuple[int, ...], eager: str | None, backward: bool, leaves: bool
    ) -> None:
        store, start = self._store, perf_counter()
        last = stretch.call
        if (plan := last.plans.get(live)) is None:
            self.plans.append(plan := last.plans.setdefault(live, Plan(last, live)))
        if eager is None and not backward and not plan.views_tried:
            plan.views_tried, eager = True, ""  # to see whether later calls use them
        graphs = store.graphs
        chosen = plan.segment(stretch, store) if eager is None else eager
        if store.graphs != graphs and isinstance(chosen, Segment):
            chosen.history.on_eager_backward = lambda why: self._eager_backward(last, why)
            self._captured(perf_counter() - start)
        if isinstance(chosen, Segment) and leaves and chosen.history.interior:
            chosen = causes.HISTORY_KEPT
        if isinstance(chosen, Segment):
            results = chosen.launch(stretch)
            self._early.launched(plan, results)
        else:
            results = stretch.run_eagerly(live)
            store.eager_ops += plan.ops + 2 * plan.learning_ops
            store.events += 1
            if chosen:
                self._costs.eager(chosen, perf_counter() - start)
        if plan.views and not backward:
            self._sharing.note_views((results[slot] for slot in plan.views), last)

    def _eager_backward(self, last: RecordedCall, why: Verdict | Exception | None) -> None:
        if why is None:
            last.eager_for = SECOND_ORDER
        else:
            self._costs.eager(why if isinstance(why, Exception) else why.cause, 0.0, "An op in this backward")


def as_recorded(now: Context, then: Context, device: torch.device) -> Any:
    """The script, or another thread, may be in any context by now."""
    if not (now[UNUSUAL] or now[INFERENCE] or now[STREAM] != then[STREAM]):
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(nothing_unusual())
    stack.enter_context(torch.inference_mode(False))
    if now[STREAM] != then[STREAM]:
        stack.enter_context(on_stream(device, then[STREAM]))
    return stack
