"""The private torch names that looking at layers needs. Checked against torch 2.11 to 2.16."""

import sys
from collections.abc import Callable
from functools import cache
from traceback import walk_stack
from typing import Any

from torch import Tensor

from ..graphs._torch import compilations, private, schema

_DISPATCH = "torch.utils._python_dispatch"
_COMPILED_CALL = "torch._dynamo.eval_frame", "compile_wrapper"


def foreach(name: str) -> Any:
    return private("torch", f"_foreach_{name}")


def in_backward() -> bool:
    return private("torch._C", "_current_graph_task_id")() != -1


def after_backward(fn: Callable[[], None]) -> None:
    """From inside a backward."""
    private("torch.autograd", "Variable")._execution_engine.queue_callback(fn)


def add_dispatch_mode(mode: object) -> None:
    """On this thread, and below any others, so that their blocks may end before it does."""
    _restack(lambda modes: [mode, *modes])


def remove_dispatch_mode(mode: object) -> None:
    _restack(lambda modes: [each for each in modes if each is not mode])


def _restack(change: Callable[[list[object]], list[object]]) -> None:
    count, pop = private("torch._C", "_len_torch_dispatch_stack")(), private(_DISPATCH, "_pop_mode")
    for mode in change([pop() for _ in range(count)][::-1]):
        private(_DISPATCH, "_push_mode")(mode)


def backward_rounds_otherwise(name: str, args: Any) -> bool:
    """Whether this ATen op's backward takes another path under any dispatch mode."""
    return name in ("prod", "cumprod") or (name == "masked_fill" and getattr(args[2], "requires_grad", False))


def is_rnn(name: str) -> bool:
    return "_rnn" in name


@cache
def gives_tensors(op: Any) -> bool:
    return any("Tensor" in str(each.type) for each in schema(op).returns)


def is_transformed(tensor: Tensor) -> bool:
    """Whether it belongs to a vmap or the like, outside which nothing made from it may be used."""
    return private("torch._C", "_functorch").is_functorch_wrapped_tensor(tensor)


def hook_count(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def has_compiled() -> bool:
    return "torch._dynamo" in sys.modules and compilations() > 0


def in_compiled_call() -> bool:
    """When one returns it puts back the dispatcher's keys, so no dispatch mode may come or go inside it."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == _COMPILED_CALL
        for frame, _ in walk_stack(sys._getframe())
    )


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given."""
    parts = module._modules  # TorchScript's has no `get`
    return parts["_orig_mod"] if "_orig_mod" in parts else module  # noqa: SIM401
