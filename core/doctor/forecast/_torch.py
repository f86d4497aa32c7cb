"""The private torch names that only the probes use. Checked against torch 2.11 to 2.16."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...graphs._torch import private

# The updates of fused optimizers, which return nothing.
FUSED_UPDATES = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "update_weights")
# Where `backward` and `grad` enter the autograd engine.
RUN_BACKWARD = "_engine_run_backward"
private("torch.autograd", RUN_BACKWARD)


def newest_node() -> int:
    return private("torch._C._autograd", "_get_sequence_nr")() - 1


def in_plain_ops(op: Any) -> Callable[..., Any] | None:
    """A higher-order op written in ordinary ones. The forms of all but these refuse a dispatch mode."""
    if op.name() not in ("flex_attention", "flex_attention_backward"):
        return None
    return op.py_kernels[private("torch._C", "DispatchKey").CompositeExplicitAutograd]


def has_storage(tensor: Tensor) -> bool:
    wrapped = private("torch._C._functorch", "is_functorch_wrapped_tensor")
    return not wrapped(tensor) and private("torch._C", "_has_storage")(tensor)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules
