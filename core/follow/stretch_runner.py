"""Runs a finished stretch, as a graph or eagerly, and keeps the plans for that."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..doctor.rules import Verdict
from ..stepping.memory import backward_on_this_thread
from . import _torch, causes
from .calls.arguments import tensors_of
from .calls.context import INFERENCE, STREAM, UNUSUAL, Context, context_reader, nothing_unusual, on_stream
from .calls.handles import Handle
from .calls.matching import test_for
from .calls.recording import RecordedCall
from .calls.stretch import Stretch
from .costs import Costs
from .launching import interior
from .launching.backward import BackwardGraph
from .launching.bridge import launch_of, with_spent_history
from .launching.direct import DirectBackward, direct_backward
from .launching.early_reads import EarlyReads
from .launching.plans import Plan, remember_memory
from .launching.segment import Segment
from .launching.sharing import SECOND_ORDER, Sharing
from .launching.store import GraphStore

LONELY_OPS = 3  # so few take less time than a cut, and those that learn count thrice
LONELY_OPS_ON_TAPE = 1  # which is there to replay, not to save time
LONELY_VISITS = 3  # of a call that leads to no more than that; then they all run at once
DIRECT_TRIES = 16  # after so many backwards in a row that needed autograd, one in so many tries without


class StretchRunner:
    def __init__(self, stretch: Stretch, store: GraphStore, costs: Costs) -> None:
        self._stretch, self.store, self.costs = stretch, store, costs
        self._context = context_reader(store.device)
        self.sharing, self.early = Sharing(), EarlyReads(store)
        self.plans: list[Plan] = []
        self.settings: Hashable = None  # torch's, when the stretch began
        self.interrupted = False  # by a recording or a capture, since this was reset
        self._spends = True  # results may be given a history that only raises, if plain PyTorch's would

    def cut(self, eager: str | None = None, *, leaves: bool = False) -> None:
        """End the stretch. `eager` is why it must not be a graph this time; it may be empty."""
        if self._stretch.call.depth:
            with _torch.no_function_modes():
                self._end(eager, False, leaves)

    def split(self, name: str, verdict: Verdict, eager: str | None = None) -> None:
        """Likewise, and charge the user's line with it."""
        if self._stretch.call.depth:
            start = perf_counter()
            self.cut(eager)
            self.costs.split(name, verdict, perf_counter() - start)

    def interrupt(self) -> None:
        self.interrupted = True
        self.costs.something_new()

    def count_eager(self, tensors: Sequence[Tensor], ops: int = 1) -> None:
        """A call on these is about to run outside any stretch."""
        learning = []
        if torch.is_grad_enabled():
            with _torch.no_function_modes():
                learning = [each for each in tensors if each.requires_grad]
        self.store.eager_ops += 3 * ops if learning else ops  # backward takes about two ops for each
        self.store.events += 1
        if learning:
            self.sharing.used(set(map(id, learning)))
            if torch.is_autocast_enabled(self.store.device.type):
                self.sharing.note_cast(learning)

    def _end(self, eager: str | None, backward: bool, leaves: bool) -> None:
        stretch = self._stretch
        last = stretch.call
        try:
            shared = self.sharing.stretch_uses(stretch)
            if stretch.real:
                remember_memory(last, stretch.outside)
                self.store.events += 1
                results = stretch.real_results()
            else:
                live = stretch.live()
                try:
                    with _as_recorded(self._context(), last.context, stretch.device):
                        eager = eager if eager is not None else shared or last.eager_for
                        if eager is None and _torch.kernel_settings() != self.settings:
                            eager = causes.OTHER_SETTINGS
                        results = self._run(live, eager, backward, leaves)
                except BaseException:
                    stretch.abandon(live)
                    raise
            self.sharing.note_cut(stretch, results)
        finally:
            stretch.start(stretch.root)

    def become_real(self) -> None:
        """Run the pending calls, and leave the stretch open. With function modes off."""
        stretch = self._stretch
        live = stretch.live()
        try:
            with _as_recorded(self._context(), stretch.call.context, stretch.device):
                results = stretch.run_eagerly(live)
        except BaseException:
            stretch.abandon(live)
            stretch.start(stretch.root)
            raise
        self.store.eager_ops += stretch.call.eager_ops
        self.store.events += 1
        stretch.real, stretch.handles = True, {}
        for slot, tensor in results.items():
            stretch.note_result(tensor, slot)

    def backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`func` is `backward` or `grad`, as a function mode gets them. This runs the user's hooks."""
        stretch = self._stretch
        inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        again = bool(kwargs.get("create_graph"))
        keeps = again or kwargs.get("retain_graph")
        with _torch.no_function_modes():
            is_usual = func is Tensor.backward and inputs is None and not keeps
            if is_usual and self._backward_directly(args[0], kwargs.get("gradient")):
                return None
            wanted = tensors_of(inputs)
            if any(type(each) is Handle or not each.is_leaf for each in wanted):
                self._spends = False  # some part of a history may be used again after its backward
            if stretch.call.depth:
                asked = any(stretch.slot_of(each) is not None for each in wanted)
                self._end(SECOND_ORDER if again else causes.HISTORY_WANTED if asked else None, True, False)
            has_simple_start = is_usual and kwargs.get("gradient") is None and self._takes_kept_seed(args[0])
        if again:
            self.sharing.differentiated_twice()
        try:
            with backward_on_this_thread():
                if has_simple_start:
                    return _torch.run_backward(args[0], self.store.one)
                return interior.differentiate(func, args, kwargs)
        finally:
            self.early.after_autograd(args[0])
            if not keeps:
                self.sharing.forget()

    def _takes_kept_seed(self, loss: Tensor) -> bool:
        """Autograd would make a new one, and a graph would have to copy that."""
        if type(loss) is not Tensor or loss.dim() or loss.dtype is not torch.float32 or not launch_of(loss):
            return False
        return not (_torch.has_hooks(loss) or loss.retains_grad or self._context()[UNUSUAL])

    def _backward_directly(self, loss: Tensor, seed: Tensor | None) -> bool:
        """Do all of `loss.backward(seed)` without autograd, or nothing."""
        if type(loss) is Handle:
            return self._spends and not self.sharing.watching and self._launch_both(loss, seed)
        launch = None if self._stretch.call.depth else launch_of(loss)
        if launch is None or not launch.untouched or launch.overwritten:
            return False
        context, history = self._context(), launch.history
        if context[UNUSUAL] or context[INFERENCE] or type(loss) is not Tensor or len(history.groups) > 1:
            return False
        direct = direct_backward(history, history.groups[0].owners[loss.output_nr], seed, launch.outside)
        if direct is None or context[STREAM] != launch.stream:
            return False
        if (graph := direct.graph_for(weights := direct.weights_in(launch.outside))) is None:
            return False
        direct.run(graph, weights, seed)
        launch.spend(direct.pattern)
        self.sharing.forget()
        return True

    def _launch_both(self, loss: Tensor, seed: Tensor | None) -> bool:
        stretch = self._stretch
        last = stretch.call
        last.indirect += 1
        if last.indirect > DIRECT_TRIES and last.indirect % DIRECT_TRIES:
            return False
        outside, live = stretch.outside, stretch.live()
        try:
            chosen = self._choose_both(loss, seed, live)
        except Exception:  # nothing has run yet
            chosen, self._spends = None, False
        if chosen is None:
            return False
        plan, segment, direct, graph, weights = chosen
        last.indirect = 0
        try:
            self.early.launched(plan, segment.launch(stretch, spent=True), outside)
        except BaseException:
            stretch.abandon(live)
            raise
        finally:
            stretch.start(stretch.root)
        direct.run(graph, weights, seed)
        return True

    def _choose_both(
        self, loss: Tensor, seed: Tensor | None, live: tuple[int, ...]
    ) -> tuple[Plan, Segment, DirectBackward, BackwardGraph, list[Tensor]] | None:
        stretch, context = self._stretch, self._context()
        last, outside, handles = stretch.call, stretch.outside, stretch.handles
        if context[UNUSUAL] or context[INFERENCE] or context[STREAM] != last.context[STREAM]:
            return None
        if last.eager_for or (plan := last.plans.get(live)) is None or not (segment := plan.ready(outside)):
            return None
        slots = [slot for slot in live if handles[slot] is loss]
        if not slots or (owner := segment.delivery.owner_of(slots[0])) is None:
            return None
        direct = direct_backward(segment.history, owner, seed, outside)
        if direct is None or not direct.spends_all or not segment.delivery.prepare_spent(with_spent_history):
            return None
        weights = direct.weights_in(outside)
        if not _torch.held_only_by_python(*weights) or (graph := direct.graph_for(weights)) is None:
            return None
        if segment.loses_a_write(outside) or _torch.kernel_settings() != self.settings:
            return None
        return plan, segment, direct, graph, weights

    def _run(
        self, live: tuple[int, ...], eager: str | None, backward: bool, leaves: bool
    ) -> dict[int, Tensor]:
        stretch, store, start = self._stretch, self.store, perf_counter()
        last = stretch.call
        graphs = store.graphs
        try:
            plan, chosen = self._choose(live, eager, backward)
        except Exception as error:  # nothing has run yet, so a fault of cgtop's need not end the training
            plan, chosen = None, error
            last.eager_for = error.with_traceback(None)
        if store.graphs != graphs and isinstance(chosen, Segment):
            chosen.history.on_eager_backward = lambda why: self._eager_backward(last, why)
            self.interrupt()
        if isinstance(chosen, Segment) and leaves and chosen.history.interior:
            chosen = causes.HISTORY_KEPT
        if plan is not None and isinstance(chosen, Segment):
            results = chosen.launch(stretch)
            self.early.launched(plan, results, stretch.outside)
            if chosen.history.repeated and chosen.last_launch and (launch := chosen.last_launch()):
                self.sharing.note_launch(launch)
        else:
            results = stretch.run_eagerly(live)
            store.eager_ops += last.eager_ops
            store.events += 1
            store.reading_events += not last.written_outside
            if chosen:
                self.costs.eager(chosen, perf_counter() - start)
        if plan is not None and plan.views and not backward:
            self.sharing.note_views((results[slot] for slot in plan.views), last)
        return results

    def _choose(self, live: tuple[int, ...], eager: Any, backward: bool) -> tuple[Plan, Any]:
        """With a segment, or why there is none."""
        stretch, last = self._stretch, self._stretch.call
        most = LONELY_OPS if stretch.device.type == "cuda" else LONELY_OPS_ON_TAPE
        if (plan := last.plans.get(live)) is None:
            self.plans.append(plan := last.plans.setdefault(live, Plan(last, live)))
        if eager is None and not backward and not plan.views_tried:
            plan.views_tried, eager = True, ""  # to see whether later calls use them
        if eager is None and last.eager_ops <= most and _is_lonely(opener := last.path()[0], most):
            opener.lonely_visits, eager = opener.lonely_visits + 1, ""
            if opener.lonely_visits == LONELY_VISITS:
                opener.test = test_for(opener, stretch.device, alone=True)
        return plan, plan.segment(stretch, self.store) if eager is None else eager

    def _eager_backward(self, last: RecordedCall, why: Verdict | Exception | None) -> None:
        if why is None:
            last.eager_for = SECOND_ORDER
        else:
            self.costs.eager(why if isinstance(why, Exception) else why.cause, 0.0, "An op in this backward")


def _is_lonely(call: RecordedCall, most: int) -> bool:
    """Recordings only grow, so one that is not stays so."""
    if call.may_be_lonely:
        later = (child for children in call.children.values() for child in children)
        is_small = call.eager_ops <= most and call.depth <= 4 * most
        call.may_be_lonely = is_small and all(_is_lonely(each, most) for each in later)
    return call.may_be_lonely


def _as_recorded(now: Context, then: Context, device: torch.device) -> Any:
    """The script, or another thread, may be in any context by now."""
    if not (now[UNUSUAL] or now[INFERENCE] or now[STREAM] != then[STREAM]):
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(nothing_unusual())
    stack.enter_context(torch.inference_mode(False))
    if now[STREAM] != then[STREAM]:
        stack.enter_context(on_stream(device, then[STREAM]))
    return stack
