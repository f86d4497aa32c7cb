"""The autograd graph that a stretch's capture made, and the backwards through it that have been seen."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...doctor.rules import Verdict
from ...graphs.buffers import copyable, overlaps_itself
from ...graphs.copier import Copier
from ...graphs.undo import storage_id
from .._torch import number_of
from .backward import BackwardGraph, Gradients
from .delivery import Delivery
from .saved import SavedTensors
from .store import GraphStore

USED_IN_GRAPH = "cgtop: used inside a graph"  # in the metadata of a view's node
MADE_BY = "cgtop: made by"  # likewise, or of a spent node: the name of the one that it stands for


class Leaf(NamedTuple):
    """In the captured history, for a tensor from outside that needs a gradient."""

    place: int
    tensor: Tensor
    stand_in: Tensor  # what the calls were given


@dataclass
class PartialBackward:
    """A backward from some of a group's outputs."""

    ops: int
    unpacks: frozenset[Any]
    reaches: int  # a mask of owners
    verdict: Verdict | None
    graphs: dict[bool, BackwardGraph] = field(default_factory=dict)  # by `lends`

    @cached_property
    def storages(self) -> frozenset[int]:
        return frozenset(each.storage for each in self.unpacks)


@dataclass(eq=False)
class OutputGroup:
    """Outputs that share a node. A node passes even an absent gradient on, which hooks and older nodes would
    notice, so those that depend on other such inputs get another.

    If a wider group's node is in the same backward, it does the work of both, so that what they share is
    differentiated once, with its sums in plain PyTorch's order."""

    owners: list[int]  # its own outputs, then those of the narrower groups
    outputs: int
    leaves: list[int]
    spares: list[int]  # a leaf again for each further use: the node's other inputs
    wider: "list[OutputGroup]"
    patterns: dict[Hashable, PartialBackward] = field(default_factory=dict)


class SegmentHistory:
    """The autograd graph that the capture made, over static memory."""

    def __init__(
        self,
        delivery: Delivery,
        leaves: list[Leaf],
        touchy: Container[int],
        saved: SavedTensors,
        store: GraphStore,
    ) -> None:
        self.inner, self.leaves, self.saved, self.store = delivery.inner, leaves, saved, store
        self.on_eager_backward: Callable[[Verdict | Exception | None], None] = lambda why: None
        learning = [at for at, each in enumerate(self.inner) if each.requires_grad]
        marked = [*self.inner, *(leaf.tensor for leaf in leaves), *delivery.views]
        reached, nodes = _ancestors(marked, learning)
        uses = _uses_of(leaves, nodes)
        self._uses = {n: each for n, each in uses.items() if len(each) > 1}
        # Autograd runs the latest node first, and sums a leaf's gradient as soon as it has all of it.
        self.turns = {n: max((-number_of(node), at) for node, at in each) for n, each in uses.items()}
        self.repeated = [leaves[n].place for n in self._uses]
        self.everything = sum(1 << at for at in learning)
        self.reaches = {at: (reached[at] | 1 << at) & self.everything for at in learning}
        used = 0
        for mask in reached.values():
            used |= mask
        self.interior = used & self.everything
        self.borrowed: object = None  # memory that its inputs use without holding it
        self.saved_inputs: dict[
            int, Tensor
        ] = {}  # the graph's own, for those from outside that backward reads
        self.saved_copies: list[int] = []  # those of them that are copied in
        self.directs: dict[Hashable, Any] = {}  # by output and the strides of its gradient
        self.absent: set[int] = set()  # tensors from outside that some backward gave no gradient
        self._used_views = {id(each) for at, each in enumerate(marked) if used >> at & 1}
        first = len(self.inner)
        classes = defaultdict(list)
        for at in learning:
            classes[
                frozenset(
                    n
                    for n, each in enumerate(leaves)
                    if each.place in touchy and reached[at] >> first + n & 1
                )
            ].append(at)
        groups: dict[frozenset[int], OutputGroup] = {}
        for key in sorted(classes, key=len, reverse=True):  # the node that is made first runs last
            owners = [*classes[key], *(at for other in classes if other < key for at in classes[other])]
            inputs = [n for n in range(len(leaves)) if any(reached[at] >> first + n & 1 for at in owners)]
            spares = [n for n in inputs for _ in self._uses.get(n, ())[1:]]
            wider = [group for other, group in groups.items() if other > key]
            groups[key] = OutputGroup(owners, len(classes[key]), inputs, spares, wider)
        self.groups = list(groups.values())
        storages = saved.storages()
        self.saved_whole = saved.whole_places()
        self.saved_owners = [at for at, each in enumerate(self.inner) if storage_id(each) in storages]

    def take_over(self, originals: list[Tensor]) -> None:
        """Copy in today's values of the `saved_copies`, and then of the `saved_owners`."""
        overlap, copy = self._refill
        copy(list(map(copyable, originals)) if overlap else originals)

    @cached_property
    def _refill(self) -> tuple[bool, Copier]:
        own = [
            *(self.saved_inputs[at] for at in self.saved_copies),
            *(self.inner[at] for at in self.saved_owners),
        ]
        targets = [copyable(each.data) for each in own]
        return any(map(overlaps_itself, own)), Copier(targets, self.store.device, inward=True)

    def mark_view(self, inner: Tensor, real: Tensor) -> None:
        if (node := real.grad_fn) is not None:
            metadata: Any = node.metadata
            metadata[MADE_BY] = type(inner.grad_fn).__name__
            if id(inner) in self._used_views:
                metadata[USED_IN_GRAPH] = True

    def differentiate(
        self, group: OutputGroup, grads: Gradients, *extra: Tensor, again: bool = False
    ) -> Gradients:
        pairs = [
            (self.inner[at], grad) for at, grad in zip(group.owners, grads, strict=True) if grad is not None
        ]
        inputs = [*(self.leaves[n].tensor for n in group.leaves), *extra]
        outputs, seeds = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, inputs, seeds, retain_graph=True, create_graph=again, allow_unused=True
        )

    def differentiate_apart(self, group: OutputGroup, grads: Gradients) -> Gradients:
        """A gradient for each use of a leaf, which autograd adds to a later use's in the usual order."""
        parts: dict[int, list[Tensor]] = defaultdict(list)

        def note(n: int, index: int, passed: Gradients, _: object) -> None:
            if (part := passed[index]) is not None:
                parts[n].append(part)

        with ExitStack() as hooks:
            for n, uses in self._uses.items():
                for node, index in uses:
                    hooks.enter_context(node.register_hook(partial(note, n, index)))
            sums = self.differentiate(group, grads)
        left = {
            n: iter(parts[n] if n in self._uses else [own]) for n, own in zip(group.leaves, sums, strict=True)
        }
        return [next(left[n], None) for n in (*group.leaves, *group.spares)]


def _uses_of(leaves: Sequence[Leaf], nodes: Sequence[Any]) -> dict[int, list[tuple[Any, int]]]:
    """For each leaf, the nodes that pass it a gradient, and which of theirs that is."""
    numbers = {torch.autograd.graph.get_gradient_edge(each.stand_in).node: n for n, each in enumerate(leaves)}
    uses = defaultdict(list)
    for node in nodes:
        for index, (child, _) in enumerate(node.next_functions):
            if child in numbers:
                uses[numbers[child]].append((node, index))
    return uses


def _ancestors(marked: Sequence[Tensor], roots: Sequence[int]) -> tuple[dict[int, int], list[Any]]:
    """For each root, a mask of the marked tensors that its gradient flows through; and all the nodes."""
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
    return {at: masks[marked[at].grad_fn] for at in roots}, list(masks)
