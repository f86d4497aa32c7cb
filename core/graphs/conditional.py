"""`cond`: a branch that is decided on the device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal

import torch
from torch import Tensor

from . import conditional_node
from ._torch import tree_map_only, without_dispatch_modes
from .driver import DriverError
from .features import Feature, counting_draws, uses
from .tape import recording
from .undo import Undo, tensors_in

Branch = Callable[[], Any]

_thread = threading.local()


class CondError(RuntimeError):
    """These branches work eagerly, but cannot become a conditional node."""


def cond(pred: Tensor | bool, true_fn: Branch, false_fn: Branch | None = None) -> Any:
    """`true_fn() if pred else false_fn()`, without reading `pred` on the host once captured.

    Branches take no arguments. They may change tensors in place, and may return tensors, alike in
    nesting, shape and dtype, that need no gradient. A capture runs the Python of both.
    """
    if not isinstance(pred, Tensor):
        return _call(true_fn if pred else false_fn)
    _thread.branches = branches_taken() + (getattr(_thread, "purpose", None) == "warmup")
    if pred.numel() != 1:
        raise ValueError(f"cond needs a predicate with one element, not shape {list(pred.shape)}")
    if pred.is_cuda and torch.cuda.is_current_stream_capturing():
        bodies = conditional_node.add_node(pred.bool(), 1 if false_fn is None else 2)
        device = pred.device.index
        return _both(
            true_fn, false_fn, lambda side: conditional_node.capturing_into(bodies[not side], device)
        )
    if (recorder := recording()) is not None:
        chosen = pred.detach().bool().clone()  # the first branch may change `pred`
        return _both(true_fn, false_fn, lambda side: recorder.branch(chosen, side))
    purpose = getattr(_thread, "purpose", None)
    if purpose == "probe":
        return _both(true_fn, false_fn, lambda side: nullcontext())
    if pred.is_cuda:
        uses[Feature.COND] += 1
        with without_dispatch_modes(), suppress(DriverError):  # a capture will report it
            conditional_node.equip(pred.device.index)
    taken, other = (true_fn, false_fn) if _read(pred) else (false_fn, true_fn)
    if purpose == "warmup" and other is not None:
        _without_effect(other, pred.device)
    with counting_draws(pred.device, Feature.RANDOM_IN_COND):
        return _call(taken)


def when(pred: Tensor, fn: Branch) -> None:
    """A one-armed `cond` for code with Python state, which must not be rehearsed."""
    _thread.branches = branches_taken() + 1
    with _for(None) if getattr(_thread, "purpose", None) == "warmup" else nullcontext():
        cond(pred, fn)


def branches_taken() -> int:
    """While rehearsing, on this thread. A call with any launches other ops than its capture does."""
    return getattr(_thread, "branches", 0)


def rehearsing() -> AbstractContextManager[None]:
    """Inside, `cond` also warms up the branch that it does not take, and undoes its effects on tensors."""
    return _for("warmup")


def all_branches() -> AbstractContextManager[None]:
    """Inside, `cond` runs both branches in order, as a capture does. The values mean nothing."""
    return _for("probe")


@contextmanager
def _for(purpose: Literal["warmup", "probe"] | None) -> Iterator[None]:
    outer, _thread.purpose = getattr(_thread, "purpose", None), purpose
    try:
        yield
    finally:
        _thread.purpose = outer


def _call(branch: Branch | None) -> Any:
    return None if branch is None else branch()


def _read(pred: Tensor) -> bool:
    """Out of the doctor's sight: this read does not happen under capture."""
    with without_dispatch_modes():
        return bool(pred)


def _without_effect(branch: Branch, device: torch.device) -> None:
    with without_dispatch_modes():
        undo = Undo()
        try:
            # A branch may well fail on the very values that its predicate guards against.
            draws = counting_draws(device, Feature.RANDOM_IN_COND)
            with suppress(Exception), torch.compiler.set_stance("force_eager"), draws, undo:
                branch()
        finally:
            undo.restore()


def _both(
    true_fn: Branch, false_fn: Branch | None, inside: Callable[[bool], AbstractContextManager[None]]
) -> Any:
    with inside(True):
        result = tree_map_only(Tensor, _own_copy, true_fn())
    if false_fn is None:
        _require_alike(result, None)
        return None
    with inside(False):
        other = tree_map_only(Tensor, _without_gradient, false_fn())
        _require_alike(result, other)
        for target, source in zip(tensors_in(result), tensors_in(other), strict=True):
            target.copy_(source)
    # Out of the pool that all bodies share, where another graph could overwrite it.
    return tree_map_only(Tensor, Tensor.clone, result)


def _own_copy(tensor: Tensor) -> Tensor:
    return _without_gradient(tensor).clone(memory_format=torch.contiguous_format)


def _without_gradient(tensor: Tensor) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise CondError(
            "a branch of cond returns a tensor that needs a gradient, and backward cannot follow a "
            "conditional node. Compute both values and choose with torch.where."
        )
    return tensor


def _require_alike(first: object, second: object) -> None:
    one, other = (tree_map_only(Tensor, lambda t: f"{t.dtype}{list(t.shape)}", x) for x in (first, second))
    if one != other:
        raise CondError(f"the branches of cond return different things: {one} and {other}")
