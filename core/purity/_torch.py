"""The private torch names that hold a module's or a tensor's state. Checked against torch 2.11 to 2.16."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ..graphs._torch import private

# A module keeps these attributes in dictionaries of their own.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Where a tensor keeps its hooks.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


without_function_modes: Callable[[], AbstractContextManager[object]] = private(
    "torch._C", "DisableTorchFunction"
)


# A number that changes whenever a dict's items do. It misses `update` on an empty dict, and `move_to_end`.
dict_version = private("torch._C._dynamo.guards", "dict_version")


def forms_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Checks as many others in C++: class, dtype, device, shape, strides, layout and requires_grad.

    Another dispatch state fails it too, as under autocast or a mode, and so does a tensor that comes twice.
    """
    shapes, strides = [list(one.shape) for one in tensors], [list(one.stride()) for one in tensors]
    guards = private("torch._C._dynamo.guards", "TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check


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


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
