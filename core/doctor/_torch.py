"""The private torch names that only the doctor uses. Checked against torch 2.11 to 2.16."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..graphs._torch import private

# A module keeps these attributes in dictionaries of their own.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# The calls that a module makes around `forward`.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Where a tensor keeps its hooks.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# The updates of fused optimizers, which return nothing.
FUSED_UPDATES = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_")
# Where `backward` and `grad` enter the autograd engine.
RUN_BACKWARD = "_engine_run_backward"
private("torch.autograd", RUN_BACKWARD)


def without_function_modes() -> AbstractContextManager[object]:
    return private("torch._C", "DisableTorchFunction")()


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node that backward is in."""
    node = private("torch._C", "_current_autograd_node")()
    return None if node is None else (node.name(), node._sequence_nr())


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


def is_compiled(thing: object) -> bool:
    attributes = getattr(thing, "__dict__", {})
    marks = ("_orig_mod", "_compiled_call_impl", "_torchdynamo_orig_callable")
    return any(attributes.get(mark) is not None for mark in marks) or "_orig_mod" in attributes.get(
        "_modules", ()
    )


def moves_own_attributes(module: nn.Module) -> bool:
    """True if `.to(device)` may reach more than the module's parameters and buffers."""
    return type(module)._apply is not nn.Module._apply or type(module).to is not nn.Module.to


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors inside a wrapper such as DTensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for one in inner if isinstance(one, torch.Tensor) for part in plain_parts(one)]
