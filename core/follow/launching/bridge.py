"""A launched stretch in autograd's graph: one node, whose backward is a graph too.

All else in a backward is real: hooks, custom Functions, accumulation into `.grad`, DDP's reducer.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...doctor.rules import Verdict
from ...graphs._torch import version
from ...graphs.buffers import overlaps_itself
from ...graphs.undo import storage_id
from .._torch import backward_id, keeps_graph, no_function_modes, will_run
from ..calls.observing import CallObserver
from .backward import BackwardGraph, Gradients
from .delivery import Delivery
from .saved import SavedTensors
from .store import GraphStore

USED_IN_GRAPH = "cgtop: used inside a graph"  # in the metadata of a view's node

_TWICE = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a tensor of shape {} is at version {}; expected version {} instead."
)


@dataclass
class _PartialBackward:
    """A backward from some of a group's outputs."""

    ops: int
    unpacks: frozenset[Any]
    reaches: int  # a mask of owners
    verdict: Verdict | None
    graphs: dict[bool, BackwardGraph] = field(default_factory=dict)  # by `lends`


@dataclass(eq=False)
class _Group:
    """Outputs that share a node. A node passes even an absent gradient on, which hooks and older nodes would
    notice, so those that depend on other such inputs get another.

    If a wider group's node is in the same backward, it does the work of both, so that what they share is
    differentiated once, with its sums in plain PyTorch's order."""

    owners: list[int]  # its own outputs, then those of the narrower groups
    outputs: int
    leaves: list[int]
    wider: "list[_Group]"
    patterns: dict[Hashable, _PartialBackward] = field(default_factory=dict)


class SegmentHistory:
    """The autograd graph that the capture made, over static memory."""

    def __init__(
        self,
        delivery: Delivery,
        leaves: list[tuple[int, Tensor]],
        touchy: list[bool],
        saved: SavedTensors,
        store: GraphStore,
    ) -> None:
        self.inner, self.leaves, self.saved, self.store = delivery.inner, leaves, saved, store
        self.on_eager_backward: Callable[[Verdict | Exception | None], None] = lambda why: None
        learning = [at for at, each in enumerate(self.inner) if each.requires_grad]
        marked = [*self.inner, *(leaf for _, leaf in leaves), *delivery.views]
        reached = _ancestors(marked, learning)
        self.everything = sum(1 << at for at in learning)
        self.reaches = {at: (reached[at] | 1 << at) & self.everything for at in learning}
        used = 0
        for mask in reached.values():
            used |= mask
        self.interior = used & self.everything
        self.absent: set[int] = set()  # tensors from outside that some backward gave no gradient
        self._used_views = {id(each) for at, each in enumerate(marked) if used >> at & 1}
        first = len(self.inner)
        classes = defaultdict(list)
        for at in learning:
            classes[
                frozenset(n for n, each in enumerate(touchy) if each and reached[at] >> first + n & 1)
            ].append(at)
        groups: dict[frozenset[int], _Group] = {}
        for key in sorted(classes, key=len, reverse=True):  # the node that is made first runs last
            owners = [*classes[key], *(at for other in classes if other < key for at in classes[other])]
            inputs = [n for n in range(len(leaves)) if any(reached[at] >> first + n & 1 for at in owners)]
            wider = [group for other, group in groups.items() if other > key]
            groups[key] = _Group(owners, len(classes[key]), inputs, wider)
        self.groups = list(groups.values())
        storages = saved.storages()
        self.saved_owners = [at for at, each in enumerate(self.inner) if storage_id(each) in storages]

    def mark_view(self, inner: Tensor, real: Tensor) -> None:
        if id(inner) in self._used_views and real.grad_fn is not None:
            real.grad_fn.metadata[USED_IN_GRAPH] = True  # type: ignore[index]

    def differentiate(
        self, group: _Group, grads: Gradients, *extra: Tensor, again: bool = False
    ) -> Gradients:
        pairs = [
            (self.inner[at], grad) for at, grad in zip(group.owners, grads, strict=True) if grad is not None
        ]
        inputs = [*(self.leaves[n][1] for n in group.leaves), *extra]
        outputs, seeds = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, inputs, seeds, retain_graph=True, create_graph=again, allow_unused=True
        )


def _ancestors(marked: Sequence[Tensor], roots: Sequence[int]) -> dict[int, int]:
    """For each root, a mask of the marked tensors that its gradient flows through."""
    bits: dict[tuple[Any, int], int] = defaultdict(int)
    for at, tensor in enumerate(marked):
        if tensor.requires_grad:
            edge = torch.autograd.graph.get_gradient_edge(tensor)
            bits[edge.node, edge.output_nr] |= 1 << at
    masks: dict[Any, int] = {}
    waiting = [marked[at].grad_fn for at in roots]
    while waiting:
        node: Any = waiting[-1]
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if unknown := [child for child, _ in edges if child not in masks]:
            waiting += unknown
            continue
        masks[waiting.pop()] = 0
        for edge in edges:
            masks[node] |= masks[edge[0]] | bits.get(edge, 0)
    return {at: masks[marked[at].grad_fn] for at in roots}


class Launch:
    """One launch of a segment, for as long as autograd holds a node of it."""

    def __init__(
        self, history: SegmentHistory, outside: list[Tensor], saved: list[tuple[Tensor, Tensor, int]]
    ) -> None:
        """`saved` has each tensor from outside that backward reads, the graph's own, and its version."""
        self.history, self._outside, self._saved = history, outside, saved
        self._addresses = [own.data_ptr() for _, own, _ in saved]
        self._copies: list[tuple[Tensor, Tensor, int]] = []
        self._events = history.store.events
        self._freed: frozenset[Any] = frozenset()  # by earlier backwards
        self._freeing: frozenset[Any] = frozenset()
        self._backward, self._ran = -1, set[_Group]()
        self._handed: dict[int, Tensor | None] = {}  # gradients that wait for a wider group
        self.nodes: dict[_Group, weakref.ref[Any]] = {}
        self.unspent = history.everything
        self.overwritten = False
        self.hooks: list[tuple[int, Callable[[Tensor], Any]]] = []  # on outputs that are also used inside
        self.wanted: dict[int, Tensor | None] = {}  # likewise, by `autograd.grad`
        self.owners: list[Tensor] = []

    def attach(self, owners: list[Tensor]) -> None:
        history = self.history
        self._copies = [
            (owners[at].detach(), history.inner[at], version(owners[at])) for at in history.saved_owners
        ]
        self.owners = owners
        for group in history.groups:
            for at, output in zip(group.owners, _apply(self, group, *self.inputs_of(group)), strict=False):
                owners[at] = output
        self.owners = []

    def inputs_of(self, group: _Group) -> list[Tensor]:
        leaves, outside = self.history.leaves, self._outside
        return [outside[leaves[n][0]] for n in group.leaves]

    def backward(self, group: _Group, grads: Gradients) -> Gradients:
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

    def _differentiate(self, group: _Group, grads: Gradients) -> Gradients:
        history, key = self.history, tuple([None if each is None else each.stride() for each in grads])
        if not any(each is not None for each in key):
            return [None] * len(group.leaves)
        pattern = group.patterns.get(key)
        if self.overwritten or (pattern is not None and not self._freed.isdisjoint(pattern.unpacks)):
            raise RuntimeError(_TWICE)
        in_place = self._events == history.store.events or self._refresh()
        if pattern is None or self.hooks or self.wanted or torch.is_grad_enabled() or not in_place:
            found, pattern = self._run_eagerly(group, grads, key)
        else:
            found = self._replay(group, grads, pattern)
        if self._events != history.store.events:
            self._check_versions(pattern)
        if not self._freed.isdisjoint(pattern.unpacks):
            raise RuntimeError(_TWICE)
        if not keeps_graph():
            self._freeing = self._freeing | pattern.unpacks if self._freeing else pattern.unpacks
            self.unspent &= ~pattern.reaches
            if not self.unspent:
                self._saved, self._copies, self._addresses = [], [], []
        return found

    def _refresh(self) -> bool:
        """Take over writes that went past autograd, through `.data`. False if some memory has moved."""
        for real, own, _ in (*self._saved, *self._copies):
            if real.data_ptr() != own.data_ptr() and real.shape == own.shape and not overlaps_itself(own):
                own.data.copy_(real.data)
        return self._addresses == [own.data_ptr() for _, own, _ in self._saved]

    def _check_versions(self, pattern: _PartialBackward) -> None:
        for real, own, expected in (*self._saved, *self._copies):
            if version(real) != expected and any(each.storage == storage_id(own) for each in pattern.unpacks):
                raise RuntimeError(_CHANGED.format(list(real.shape), version(real), expected))

    def _replay(self, group: _Group, grads: Gradients, pattern: _PartialBackward) -> Gradients:
        history, graph = self.history, pattern.graphs.get(True)
        lends = graph is None or graph.free or graph.graph.closed
        if not lends:
            graph = pattern.graphs.get(False)
        if graph is None or graph.graph.closed:
            graph = self._capture(group, grads, pattern, lends)
        if graph is None:
            history.store.eager_ops += pattern.ops
            with history.store.on_own_stream():
                return history.differentiate(group, grads)
        history.store.replayed_ops += pattern.ops
        return graph.launch(grads)

    def _capture(
        self, group: _Group, grads: Gradients, pattern: _PartialBackward, lends: bool
    ) -> BackwardGraph | None:
        history = self.history
        if pattern.verdict is not None or not history.store.has_room():
            return None
        try:
            graph = BackwardGraph(partial(history.differentiate, group), grads, history.store, lends)
        except Exception as error:
            pattern.verdict = Verdict("capture-failed", "")
            history.on_eager_backward(error)
            return None
        pattern.graphs[lends] = graph
        return graph

    def _run_eagerly(
        self, group: _Group, grads: Gradients, key: Hashable
    ) -> tuple[Gradients, _PartialBackward]:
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
        hooks = [history.inner[at].register_hook(hook) for at, hook in self.hooks]
        history.saved.unpacked = set()
        try:
            with history.store.on_own_stream(), CallObserver(history.store.device, "") as observer:
                found = history.differentiate(
                    group, seeds, *(history.inner[at] for at in wanted), again=again
                )
        finally:
            for hook in hooks:
                hook.remove()
        history.store.eager_ops += observer.ops
        reaches = 0
        for at, grad in zip(group.owners, grads, strict=True):
            reaches |= 0 if grad is None else history.reaches[at]
        pattern = _PartialBackward(observer.ops, frozenset(history.saved.unpacked), reaches, observer.verdict)
        if again:
            history.on_eager_backward(None)
            stand_ins = [*(history.leaves[n][1] for n in group.leaves), *seeds]
            found = _connected(self, found, stand_ins, [*self.inputs_of(group), *grads])
        elif not (self.hooks or wanted or key in group.patterns):
            group.patterns[key] = pattern
            pairs = zip(group.leaves, found, strict=False)
            history.absent.update(history.leaves[n][0] for n, grad in pairs if grad is None)
            if pattern.verdict is not None:
                history.on_eager_backward(pattern.verdict)
        for at, grad in zip(wanted, found[len(group.leaves) :], strict=True):
            earlier = self.wanted[at]
            self.wanted[at] = grad if earlier is None else earlier if grad is None else earlier + grad
        return found[: len(group.leaves)], pattern


class Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, group: _Group, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.launch, ctx.group, launch.nodes[group] = launch, group, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        return tuple([launch.owners[at] for at in group.owners[: group.outputs]])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with no_function_modes():
            return None, None, *ctx.launch.backward(ctx.group, grads)


class _Derivative(torch.autograd.Function):
    """Gradients that were computed in a captured history, as a function of the real tensors."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, inner: Any, stand_ins: Any, *real: Tensor) -> tuple[Tensor, ...]:
        ctx.launch, ctx.inner, ctx.stand_ins, ctx.real = launch, inner, stand_ins, real
        ctx.set_materialize_grads(False)
        return tuple(each.detach().clone() for each in inner)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.launch.overwritten:
            raise RuntimeError(_TWICE)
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


# Past the wrapper that makes a follower launch, and past the Python that only functorch needs.
_apply = super(torch.autograd.Function, Bridge).apply
