"""The graph cache: what is known of each batch signature."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..graphs.nesting import Node, first_foreign
from ..protocol.codes import finding
from ..protocol.findings import Finding
from ..purity.sealing import Guard
from .op_log import OpLog
from .replay import Reached, Replay, Writes, is_marked


@dataclass
class Sealable:
    """A signature whose watched call was pure."""

    guard: Guard | None  # None: it is sealed on the user's word
    log: OpLog
    reached: Reached
    writes: Writes
    added_to: list[Tensor]  # parameters whose `.grad` it changes in place
    named: set[int]  # ids of the arguments that it also reaches by a name
    replays: dict[Hashable, Replay] = field(
        default_factory=dict
    )  # by variant: other ranks' batches may differ
    unrolled: dict[Hashable, Replay | None] = field(default_factory=dict)  # by steps; None: it failed


def too_many(max_graphs: int) -> Finding:
    return finding(
        "not-graphed",
        f"The batches have more than {max_graphs} signatures (shapes, dtypes and values that are not "
        "tensors). Only that many are sealed, and the others are followed.",
        fix="Pad to fewer lengths (data.pad), pass changing numbers as tensors, leave strings out of the "
        "batch, or raise graph.max_graphs.",
    )


def _holds_packed(node: Node) -> bool:
    return issubclass(node.kind, PackedSequence) or any(map(_holds_packed, node.children or ()))


def refusal(node: Node, leaves: Sequence[Tensor], device: torch.device) -> Finding | None:
    """Why these arguments cannot be copied into static buffers."""
    if foreign := first_foreign(node):
        problem = f"holds a {type(foreign.value).__name__}, which cgtop cannot copy into a graph's inputs"
        fix = "Pass dense tensors, in any nesting of tuples, lists, mappings and dataclasses."
        if type(foreign.value).__module__.startswith("tokenizers"):
            problem = "keeps the tokenizer's own record of each text, which no graph can take as an input"
            fix = "If the step uses only its tensors, give it `dict(batch)`."
    elif stray := next((leaf.device for leaf in leaves if leaf.device != device), None):
        problem = f"holds a tensor on {stray}, but the step runs on {device}"
        fix = "Move the batch with .to(device, non_blocking=True) before the call, not inside it."
    elif any(leaf.requires_grad for leaf in leaves):
        problem = "holds a tensor that needs a gradient, and backward cannot leave a graph"
        fix = "Pass it detached, or compute it inside the step."
    elif odd := next((type(leaf) for leaf in leaves if type(leaf) not in (Tensor, torch.nn.Parameter)), None):
        problem, fix = f"holds a {odd.__name__}, which a static buffer is not", "Pass plain tensors."
    elif device.type == "cpu" and _holds_packed(node):  # on a GPU, its batch sizes are on another device
        problem, fix = "holds a PackedSequence, whose lengths decide what is launched", "Pad, and mask."
    elif any(map(is_marked, leaves)):
        problem = "holds a tensor with attributes of its own or a lazy conjugate, which its copy would lack"
        fix = "Pass the attributes as arguments, and call resolve_conj() on a conjugate."
    else:
        return None
    return finding("unsupported", f"The batch {problem}.", fix=fix)
