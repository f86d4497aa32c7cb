"""The private torch names that a step inside a user's loop needs. Checked against torch 2.11 to 2.16."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from ..graphs._torch import MissingInternal, has_step_hooks, private

GLOBAL_PRE_HOOKS: dict[int, Any] = private("torch.optim.optimizer", "_global_optimizer_pre_hooks")
_GLOBAL_POST_HOOKS: dict[int, Any] = private("torch.optim.optimizer", "_global_optimizer_post_hooks")
# The starts of attributes that libraries put on tensors, and that decide nothing in a step.
LIBRARY_MARKS = ("_dynamo_", "_has_dynamo_", "_specialize_on", "_is_param", "_is_buffer", "_is_hf_")
_OWN_KEY = -1  # among hooks, whose handles count up from 0
increment_versions: Callable[[Sequence[Tensor]], None] = private("torch._C", "_increment_version")


def _attribute(owner: object, *names: str) -> Any:
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise MissingInternal.named(f"{type(owner).__name__}.{names[0]}")


def scale_of(scaler: GradScaler, device: torch.device) -> Tensor:
    """A copy of an enabled scaler's scale, made without reading it."""
    scale = _attribute(scaler, "_scale")
    return torch.full((), scaler.get_scale(), device=device) if scale is None else scale.clone()


def stages_of(scaler: GradScaler) -> dict[int, object]:
    """How far each optimizer has come since the last `update`. It lives in Python, where no replay goes."""
    states = _attribute(scaler, "_per_optimizer_states").items()
    return {key: state["stage"] for key, state in states if state["found_inf_per_device"]}


def forget_stages(scaler: GradScaler) -> None:
    """After a capture that broke between `unscale_` and `update`."""
    _attribute(scaler, "_per_optimizer_states").clear()


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """DDP accumulates gradients on the stream that built its reducer: make that the current one.

    A communication hook or DDP's own mixed precision would be lost, so those stay as they are.
    """
    if _attribute(ddp, "_get_ddp_logging_data")().get("comm_hook") or ddp.mixed_precision is not None:
        return
    _attribute(ddp, "_remove_autograd_hooks")()
    del ddp.reducer, ddp.logger
    parameters, sparse = _attribute(ddp, "_build_parameters_for_reducer", "_build_params_for_reducer")()
    for parameter in parameters:
        _drop_accumulator(parameter)
    names = _attribute(ddp, "_build_debug_param_to_name_mapping")(parameters)
    _attribute(ddp, "_ddp_init_helper")(parameters, sparse, names, ddp.static_graph)
    if ddp.static_graph:
        _attribute(ddp.reducer, "_set_static_graph")()
        _attribute(ddp.logger, "_set_static_graph")()


def _drop_accumulator(parameter: Tensor) -> None:
    """A parameter reuses its AccumulateGrad node, and so that node's stream, while anything holds on to it:
    the old reducer, or a loss. Only a change of dtype makes it let go."""
    if type(parameter.data) is Tensor:
        data = parameter.data
        parameter.data = data.new_empty(0, dtype=torch.half if data.dtype != torch.half else torch.float)
        parameter.data = data


def runs_only_torch(optimizer: torch.optim.Optimizer, step: Any) -> bool:
    return is_torchs_own(step) and not has_foreign_hooks(optimizer)


def has_foreign_hooks(optimizer: torch.optim.Optimizer) -> bool:
    for hook in (*GLOBAL_PRE_HOOKS.values(), *_GLOBAL_POST_HOOKS.values()):
        if not _home(hook).startswith(f"{__package__}."):
            return True
    return has_step_hooks(optimizer)


@contextmanager
def inside_hooks(
    optimizer: torch.optim.Optimizer, enter: Callable[[], None], leave: Callable[[], None]
) -> Iterator[None]:
    """Has `step` call those after its last hook before the update, and before its first one after it."""
    before: Any = optimizer._optimizer_step_pre_hooks
    after: Any = optimizer._optimizer_step_post_hooks
    key = next(reversed(before), _OWN_KEY)  # a hook may remove itself only while it is the last
    last = before.get(key)

    def last_then_enter(*args: Any) -> Any:
        result = None if last is None else last(*args)
        enter()
        return result

    before[key], after[_OWN_KEY] = last_then_enter, lambda *_: leave()
    after.move_to_end(_OWN_KEY, last=False)
    try:
        yield
    finally:
        after.pop(_OWN_KEY, None)
        if last is None:
            before.pop(key, None)
        elif key in before:
            before[key] = last


def is_torchs_own(step: Any) -> bool:
    """Through all its wrappers."""
    while step is not None and _home(step).startswith(("torch.", "cgtop.")):
        step = getattr(step, "__wrapped__", None)
    return step is None


def _home(function: Any) -> str:
    """Unlike `__module__`, `wraps` does not copy this."""
    return getattr(function, "__globals__", {}).get("__name__", "")
