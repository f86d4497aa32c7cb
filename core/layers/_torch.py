"""The private torch names that looking at layers needs. Checked against torch 2.11 to 2.13."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..graphs._torch import compilations, private


def foreach(name: str) -> Any:
    return private("torch", f"_foreach_{name}")


def in_backward() -> bool:
    return private("torch._C", "_current_graph_task_id")() != -1


def after_backward(fn: Callable[[], None]) -> None:
    """From inside a backward."""
    private("torch.autograd", "Variable")._execution_engine.queue_callback(fn)


def is_transformed(tensor: Tensor) -> bool:
    """Whether it belongs to a vmap or the like, outside which nothing made from it may be used."""
    return private("torch._C", "_functorch").is_functorch_wrapped_tensor(tensor)


def hook_count(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def has_compiled() -> bool:
    return "torch._dynamo" in sys.modules and compilations() > 0


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given."""
    return vars(module)["_modules"].get("_orig_mod", module)
