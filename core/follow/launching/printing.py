"""`print(loss)` names the op that made it, and not the node of cgtop's that stands for that op."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._torch import name_backward
from .bridge import launch_of, spent_node_of
from .history import MADE_BY

PRINTS = frozenset((Tensor.__repr__, Tensor.__format__))


def as_plainly_printed(tensor: Tensor) -> Tensor:
    """The same values, and a `grad_fn` of the name that plain PyTorch's would have."""
    node: Any = tensor.grad_fn
    if node is None or type(tensor) is not Tensor or torch.is_inference_mode_enabled():
        return tensor
    if (launch := launch_of(tensor)) is not None:
        name = type(launch.history.inner[node.group.owners[tensor.output_nr]].grad_fn).__name__
    else:
        name = (spent_node_of(node) or node).metadata.get(MADE_BY)
    if name is None:
        return tensor
    with torch.enable_grad():
        return _function_named(name)(tensor)


@cache
def _function_named(name: str) -> Any:
    class Printed(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor) -> Tensor:
            return tensor.detach()

    name_backward(Printed, name)
    return super(torch.autograd.Function, Printed).apply
