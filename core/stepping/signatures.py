"""The graph cache: what is known of each batch signature."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..graphs.nesting import Node, first_foreign
from ..protocol.codes import finding
from ..protocol.findings import Finding
from .replay import Replay, StepArguments

_REMEMBERED = 256


@dataclass
class Known:
    warm: bool = False  # it has run eagerly, so its lazy state exists
    examined: bool = False
    generators: tuple[torch.Generator, ...] = ()
    replays: list[Replay] = field(default_factory=list)  # several, if gradients come and go between calls
    unrolled: dict[int, Replay | None] = field(default_factory=dict)  # by steps; None: it failed


class Signatures:
    def __init__(self, max_graphs: int) -> None:
        self._known: dict[Hashable, Known] = {}
        self._graphed: list[Known] = []
        self._max_graphs = max_graphs
        self._complained = False

    @property
    def graphs(self) -> int:
        return len(self._graphed)

    def get(self, call: StepArguments) -> Known | None:
        return self._known.get(call.signature)

    def add(self, call: StepArguments) -> Known:
        if first_foreign(call.node):
            return Known(warm=True)  # it will never come again, and its key would keep the batch alive
        if len(self._known) >= _REMEMBERED + self._max_graphs:
            self._known = {signature: known for signature, known in self._known.items() if known.replays}
        return self._known.setdefault(call.signature, Known())

    def replay_for(self, call: StepArguments) -> Replay | None:
        known = self.get(call)
        return next((replay for replay in known.replays if replay.fits()), None) if known else None

    def has_room(self, known: Known) -> bool:
        return len(known.replays) < self._max_graphs if known.replays else self.graphs < self._max_graphs

    def recount(self) -> None:
        self._graphed = [known for known in self._known.values() if known.replays]

    def any_closed(self) -> bool:
        return self._graphed[0].replays[0].graph.closed  # they close together

    def drop_graphs(self) -> None:
        for known in self._graphed:
            known.replays = []
            known.unrolled = {steps: None for steps, replay in known.unrolled.items() if replay is None}
        self._graphed = []

    def clear(self) -> None:
        self._known, self._graphed, self._complained = {}, [], False

    def too_many(self) -> Finding | None:
        """A note, once, when some signatures will have to do without a graph."""
        if self._complained or len(self._known) <= self._max_graphs:
            return None
        self._complained = True
        return finding(
            "not-graphed",
            f"The batches have more than {self._max_graphs} signatures (shapes, dtypes and values that are "
            "not tensors). Only that many get a graph, and the others run eagerly.",
            fix="Pad to fewer lengths (data.pad), pass changing numbers as tensors, leave strings out of "
            "the batch, or raise graph.max_graphs.",
        )


def refusal(node: Node, leaves: Sequence[Tensor], device: torch.device) -> Finding | None:
    """Why these arguments cannot be copied into static buffers."""
    if foreign := first_foreign(node):
        problem = f"holds a {type(foreign.value).__name__}, which cgtop cannot copy into a graph's inputs"
        fix = "Pass dense tensors, in any nesting of tuples, lists, mappings and dataclasses."
    elif stray := next((leaf.device for leaf in leaves if leaf.device != device), None):
        problem = f"holds a tensor on {stray}, but the step runs on {device}"
        fix = "Move the batch with .to(device, non_blocking=True) before the call, not inside it."
    elif any(leaf.requires_grad for leaf in leaves):
        problem = "holds a tensor that needs a gradient, and backward cannot leave a graph"
        fix = "Pass it detached, or compute it inside the step."
    else:
        return None
    return finding("unsupported", f"The batch {problem}.", fix=fix)
