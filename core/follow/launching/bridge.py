"""A launched stretch in autograd's graph: one node, whose backward is a graph too.

All else in a backward is real: hooks, custom Functions, accumulation into `.grad`, DDP's reducer.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...doctor.rules import Verdict
from ...graphs._torch import never_compile, version
from ...graphs.undo import storage_id
from .._torch import (
    any_hooks,
    backward_id,
    held_only_by_python,
    is_profiling,
    keeps_graph,
    no_function_modes,
    will_run,
)
from ..calls.observing import CallObserver
from .backward import BackwardGraph, Differentiate, Gradients
from .history import MADE_BY, OutputGroup, PartialBackward, SegmentHistory

TWICE = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Saved intermediate values of the graph are freed when you call .backward() or "
    "autograd.grad(). Specify retain_graph=True if you need to backward through the graph a second time or "
    "if you need to access saved tensors after calling backward."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a tensor of shape {} is at version {}; expected version {} instead."
)


class Launch:
    """One launch of a segment, for as long as autograd holds a node of it."""

    def __init__(self, history: SegmentHistory, outside: list[Tensor]) -> None:
        self.history, self.outside = history, outside
        self._sources = {at: outside[at].detach() for at in history.saved_copies}  # their memory of today
        self._versions = list(map(version, map(outside.__getitem__, history.saved_inputs)))
        self._addresses = list(map(Tensor.data_ptr, history.saved_inputs.values()))
        self._replaced: dict[int, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        self._events, self.stream = history.store.events, history.store.current_stream()
        self._writes = self._events - history.store.reading_events
        self._freed: frozenset[Any] = frozenset()  # by earlier backwards
        self._freeing: frozenset[Any] = frozenset()
        self._backward = -1
        self._ran: set[OutputGroup] = set()
        self._handed: dict[int, Tensor | None] = {}  # gradients that wait for a wider group
        self.nodes: dict[OutputGroup, weakref.ref[Any]] = {}
        self.unspent = history.everything
        self.overwritten = False
        self.hooks: list[tuple[int, Callable[[Tensor], Any]]] = []  # on outputs that are also used inside
        self.keepers: list[tuple[int, Callable[[Tensor], Any]]] = []  # likewise, for `retain_grad`
        self.wanted: dict[int, Tensor | None] = {}  # likewise, by `autograd.grad`
        self.owners: list[Tensor] = []
        self.sums_apart = False  # later calls use a tensor that it has used more than once
        self._alone = False  # no input had a node, and so none had a hook on its node

    def attach(self, owners: list[Tensor]) -> None:
        history = self.history
        self._copies = [
            (owners[at].detach(), history.inner[at], version(owners[at])) for at in history.saved_owners
        ]
        self.owners = owners
        for group in history.groups:
            inputs = self.inputs_of(group)
            self._alone = held_only_by_python(*inputs)
            if group.spares:
                inputs += [self.outside[history.leaves[n].place] for n in group.spares]
            if any_hooks(inputs):
                self._relay(group, inputs)
            for at, output in zip(group.owners, _apply(self, group, *inputs), strict=False):
                owners[at] = output
        self.owners = []

    def _relay(self, group: OutputGroup, inputs: list[Tensor]) -> None:
        """Through a node each, so that the weights' hooks run in plain PyTorch's order."""
        leaves, turns = (*group.leaves, *group.spares), self.history.turns
        for at in sorted(range(len(inputs)), key=lambda at: (turns[leaves[at]], at), reverse=True):
            if inputs[at].is_leaf:
                inputs[at] = inputs[at][...]

    def inputs_of(self, group: OutputGroup) -> list[Tensor]:
        leaves, outside = self.history.leaves, self.outside
        return [outside[leaves[n].place] for n in group.leaves]

    def backward(self, group: OutputGroup, grads: Gradients) -> Gradients:
        if self._backward != (current := backward_id()):
            self._backward, self._ran, self._handed = current, set(), {}
            self._freed = self._freeing
        if len(self.nodes) == 1:
            return self._differentiate(group, grads)
        self._ran.add(group)
        self._handed.update(zip(group.owners, grads, strict=False))
        nodes = (self.nodes[each]() for each in group.wider if each not in self._ran)
        if any(node is not None and will_run(node) for node in nodes):
            return [None] * len(group.leaves)
        return self._differentiate(group, [self._handed.pop(at, None) for at in group.owners])

    def _differentiate(self, group: OutputGroup, grads: Gradients) -> Gradients:
        history, key = self.history, tuple([None if each is None else each.stride() for each in grads])
        if not any(each is not None for each in key):
            return [None] * len(group.leaves)
        apart = self.sums_apart and not (self.wanted or torch.is_grad_enabled())
        pattern = group.patterns.get(key := (*key, ()) if apart else key)
        run = history.differentiate_apart if apart else history.differentiate
        if self.overwritten or (pattern is not None and not self._freed.isdisjoint(pattern.unpacks)):
            raise RuntimeError(TWICE)
        unwritten = self._writes == history.store.events - history.store.reading_events
        in_place = unwritten or self._refresh()
        if (
            pattern is None
            or self.hooks
            or self.keepers
            or self.wanted
            or torch.is_grad_enabled()
            or not in_place
        ):
            found, pattern = self._run_eagerly(group, self._own(grads), key, apart)
        else:
            found = self._replay(partial(run, group), grads, pattern)
        if not unwritten:
            self._check_versions(pattern)
        if not self._freed.isdisjoint(pattern.unpacks):
            raise RuntimeError(TWICE)
        if not keeps_graph():
            self.spend(pattern)
        return found

    @property
    def untouched(self) -> bool:
        """Nothing has happened since the launch that a backward could notice."""
        fresh = self._alone and self._events == self.history.store.events
        return fresh and self.unspent == self.history.everything

    def spend(self, pattern: PartialBackward) -> None:
        self._freeing = self._freeing | pattern.unpacks if self._freeing else pattern.unpacks
        self.unspent &= ~pattern.reaches
        if not self.unspent:
            self._sources, self._copies, self._versions = {}, [], []

    def _own(self, grads: Gradients) -> Gradients:
        """An eager backward may pass what it is given on to a hook or a `.grad`."""
        one = self.history.store.one
        return [each.clone() if each is not None and each is one else each for each in grads]

    def _refresh(self) -> bool:
        """Take over what went past autograd, through `.data`. False if a graph would read the wrong memory.

        After `weight.data = other`, autograd reads that where it has saved the weight, but not for a view.
        """
        history, outside = self.history, self.outside
        inputs = history.saved_inputs
        if self._sources or self._copies:
            history.take_over([*self._sources.values(), *(each[0] for each in self._copies)])
        self._replaced = {
            at: outside[at].detach()
            for at in (history.saved_whole if self.unspent else ())
            if not _same_memory(outside[at], self._sources.get(at, inputs[at]))
        }
        return not self._replaced and self._addresses == list(map(Tensor.data_ptr, inputs.values()))

    def _check_versions(self, pattern: PartialBackward) -> None:
        inputs = self.history.saved_inputs
        saved = zip(map(self.outside.__getitem__, inputs), inputs.values(), self._versions, strict=False)
        for real, own, expected in (*saved, *self._copies):
            if version(real) != expected and storage_id(own) in pattern.storages:
                raise RuntimeError(_CHANGED.format(list(real.shape), version(real), expected))

    def _replay(self, run: Differentiate, grads: Gradients, pattern: PartialBackward) -> Gradients:
        history, graph = self.history, pattern.graphs.get(True)
        lends = graph is None or graph.free or graph.graph.closed
        if not lends:
            graph = pattern.graphs.get(False)
        if graph is None or graph.graph.closed:
            graph = self._capture(run, grads, pattern, lends)
        if graph is None:
            history.store.eager_ops += pattern.ops
            with history.store.on_own_stream():
                return run(self._own(grads))
        history.store.replayed_ops += pattern.ops
        return graph.launch(grads)

    def _capture(
        self, run: Differentiate, grads: Gradients, pattern: PartialBackward, lends: bool
    ) -> BackwardGraph | None:
        history = self.history
        if pattern.verdict is not None or not history.store.has_room():
            return None
        try:
            graph = BackwardGraph(run, grads, history.store, lends)
        except Exception as error:
            pattern.verdict = Verdict("capture-failed", "")
            history.on_eager_backward(error)
            return None
        pattern.graphs[lends] = graph
        return graph

    def _run_eagerly(
        self, group: OutputGroup, grads: Gradients, key: Hashable, apart: bool
    ) -> tuple[Gradients, PartialBackward]:
        history, again = self.history, torch.is_grad_enabled()
        wanted = [
            at
            for at in self.wanted
            if at in group.owners or any(history.reaches[n] >> at & 1 for n in group.owners)
        ]
        seeds = [
            each.detach().requires_grad_() if again and each is not None and each.requires_grad else each
            for each in grads
        ]
        hooks = [history.inner[at].register_hook(hook) for at, hook in (*self.hooks, *self.keepers)]
        history.saved.unpacked, history.saved.replaced = set(), self._replaced
        try:
            with history.store.on_own_stream(), CallObserver(history.store.device, "") as observer:
                if apart:
                    found = history.differentiate_apart(group, seeds)
                else:
                    found = history.differentiate(
                        group, seeds, *(history.inner[at] for at in wanted), again=again
                    )
        finally:
            history.saved.replaced = {}
            for hook in hooks:
                hook.remove()
        history.store.eager_ops += observer.ops
        reaches = 0
        for at, grad in zip(group.owners, grads, strict=True):
            reaches |= 0 if grad is None else history.reaches[at]
        pattern = PartialBackward(observer.ops, frozenset(history.saved.unpacked), reaches, observer.verdict)
        if again:
            history.on_eager_backward(None)
            stand_ins = [*(history.leaves[n].tensor for n in group.leaves), *seeds]
            found = _connected(self, found, stand_ins, [*self.inputs_of(group), *grads])
        elif not (self.hooks or wanted or key in group.patterns):
            group.patterns[key] = pattern
            pairs = zip(group.leaves, found, strict=False)
            history.absent.update(history.leaves[n].place for n, grad in pairs if grad is None)
            if pattern.verdict is not None:
                history.on_eager_backward(pattern.verdict)
        if apart:
            return found, pattern
        for at, grad in zip(wanted, found[len(group.leaves) :], strict=True):
            earlier = self.wanted[at]
            self.wanted[at] = grad if earlier is None else earlier if grad is None else earlier + grad
        return found[: len(group.leaves)], pattern


def _same_memory(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.stride() == other.stride()


class Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, group: OutputGroup, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.launch, ctx.group, launch.nodes[group] = launch, group, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        outputs = [launch.owners[at] for at in group.owners[: group.outputs]]
        return tuple(map(Tensor.detach, outputs) if is_profiling() else outputs)

    @staticmethod
    @never_compile
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with no_function_modes():
            found = ctx.launch.backward(group := ctx.group, grads)
        return None, None, *found, *[None] * (len(group.leaves) + len(group.spares) - len(found))


def launch_of(tensor: Tensor) -> Launch | None:
    """The one that it is an output of."""
    node: Any = tensor.grad_fn
    return node.launch if type(getattr(node, "group", None)) is OutputGroup else None


class _Derivative(torch.autograd.Function):
    """Gradients that were computed in a captured history, as a function of the real tensors."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, inner: Any, stand_ins: Any, *real: Tensor) -> tuple[Tensor, ...]:
        ctx.launch, ctx.inner, ctx.stand_ins, ctx.real = launch, inner, stand_ins, real
        ctx.set_materialize_grads(False)
        return tuple(each.detach().clone() for each in inner)

    @staticmethod
    @never_compile
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.launch.overwritten:
            raise RuntimeError(TWICE)
        again = torch.is_grad_enabled()
        given = [(inner, grad) for inner, grad in zip(ctx.inner, grads, strict=True) if grad is not None]
        if not given:
            return (None,) * (3 + len(ctx.real))
        outputs, real = zip(*given, strict=True)
        seeds = [each.detach().requires_grad_() if again and each.requires_grad else each for each in real]
        with no_function_modes(), ctx.launch.history.store.on_own_stream():
            found: Gradients = torch.autograd.grad(
                outputs, ctx.stand_ins, seeds, True, again, allow_unused=True
            )
            if again:
                found = _connected(ctx.launch, found, [*ctx.stand_ins, *seeds], [*ctx.real, *real])
        return None, None, None, *found


def _connected(launch: Launch, found: Gradients, stand_ins: Gradients, real: Gradients) -> Gradients:
    pairs = [
        (own, each)
        for own, each in zip(stand_ins, real, strict=True)
        if own is not None and own.requires_grad
    ]
    inner = [each for each in found if each is not None and each.requires_grad]
    if not inner:
        return found
    outer = iter(_Derivative.apply(launch, inner, [own for own, _ in pairs], *(each for _, each in pairs)))
    return [next(outer) if each is not None and each.requires_grad else each for each in found]


class _Spent(torch.autograd.Function):
    """The history of a result whose backward has run, and has freed what a second one would need."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, static: Tensor) -> Tensor:
        ctx.is_spent = True
        return static.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(TWICE)


def with_spent_history(static: Tensor, inner: Tensor) -> Tensor:
    with torch.enable_grad():
        spent = _apply_spent(static.new_empty(0).requires_grad_(), static)
    spent.grad_fn.metadata[MADE_BY] = type(inner.grad_fn).__name__
    return spent


def spent_node_of(node: Any) -> Any:
    """If `node` is that of a copy of such a tensor."""
    edges = node.next_functions
    return edges[0][0] if len(edges) == 1 and hasattr(edges[0][0], "is_spent") else None


# Past the wrapper that makes a follower launch, and past the Python that only functorch needs.
_apply = super(torch.autograd.Function, Bridge).apply
_apply_spent = super(torch.autograd.Function, _Spent).apply
