"""Hooks on, and gradients of, a result that its own launched stretch has also used.

Autograd sees only the uses outside the stretch, so these are passed on to the captured history.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...graphs._torch import version
from .bridge import Launch, launch_of
from .history import USED_IN_GRAPH

_KEEPER = "cgtop: retains the gradient"  # in a node's metadata
_VIEW = (
    "cgtop cannot give this view its whole gradient, since a graph has used it already. Call register_hook "
    "or retain_grad right after the view is made, or run this step with mode eager."
)
_WRITTEN = (
    "cgtop cannot retain the gradient of a graph's result that is then changed in place. Call retain_grad "
    "right after the tensor is made, or run this step with mode eager."
)


def _place_of(tensor: Any) -> tuple[Launch, Any, int] | None:
    node: Any = tensor.grad_fn if isinstance(tensor, Tensor) else None
    if node is not None and USED_IN_GRAPH in node.metadata:
        raise RuntimeError(_VIEW)
    if node is None or (launch := launch_of(tensor)) is None:
        return None
    at = node.group.owners[tensor.output_nr]
    return (launch, node.group, at) if launch.history.interior >> at & 1 else None


def add_hook(func: Any, tensor: Tensor, *given: Any, **named: Any) -> Any:
    """`func` is `register_hook` or `retain_grad`."""
    if (place := _place_of(tensor)) is None:
        launched = hasattr(tensor.grad_fn, "launch")
        if func is Tensor.retain_grad and launched and tensor.output_nr:  # torch would crash on a write to it
            return _keep_last(tensor, _keeping_grad(tensor))
        if func is Tensor.retain_grad or not (tensor.is_leaf or launched):
            return func(tensor, *given, **named)
        # A stretch's node runs for its other results too, and then gives this tensor's hooks None.
        hook = (*given, *named.values())[0]
        added = func(tensor, lambda grad: None if grad is None else hook(grad))
        if launched:
            _keep_last(tensor, None)
        return added
    launch, _, at = place
    if func is Tensor.retain_grad:
        launch.keepers.append((at, _keeping_grad(tensor)))
        return None
    hooks: OrderedDict[int, Any] = OrderedDict()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = (*given, *named.values())[0]
    launch.hooks.append((at, lambda grad: hooks[handle.id](grad) if hooks else None))
    return handle


def _keep_last(tensor: Tensor, keep: Any) -> None:
    """A retained gradient is the one after all hooks. With None, only moves an earlier `keep` to the end."""
    node: Any = tensor.grad_fn
    if earlier := node.metadata.pop(key := (_KEEPER, tensor.output_nr), None):
        earlier[0].remove()
        keep = earlier[1]
    if keep is not None:
        node.metadata[key] = tensor.register_hook(lambda grad: None if grad is None else keep(grad)), keep


def _keeping_grad(tensor: Tensor) -> Callable[[Tensor], None]:
    kept: list[Tensor] = []
    reference, written = weakref.ref(tensor), version(tensor)

    def hook(grad: Tensor) -> None:
        kept[:] = [kept[0] + grad if kept else grad.clone()]
        if (tensor := reference()) is not None:
            if version(tensor) != written:
                raise RuntimeError(_WRITTEN)
            tensor.grad = kept[0]

    return hook


def differentiate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func` is `backward` or `grad`, as a function mode gets them."""
    asks = func is torch.autograd.grad
    inputs: Any = args[1] if asks else kwargs.get("inputs")
    inputs = (inputs,) if isinstance(inputs, Tensor) else inputs
    places = [_place_of(each) for each in inputs] if isinstance(inputs, tuple | list) else []
    if not any(places):
        return func(*args, **kwargs)
    if not asks:  # that is `retain_grad`, and a backward that goes no further than it must
        for tensor in (each for each, place in zip(inputs, places, strict=True) if place):
            add_hook(Tensor.retain_grad, tensor)
    # The nodes that use it run only if their own inputs are asked for.
    found = [place for place in places if place]
    beyond = [
        each for launch, _, _ in found for group in launch.history.groups for each in launch.inputs_of(group)
    ]
    if not asks:
        leaves = [each for each, place in zip(inputs, places, strict=True) if not place]
        grads = torch.autograd.grad(
            args[0], [*leaves, *beyond], kwargs.get("gradient", kwargs.get("grad_tensors")),
            kwargs.get("retain_graph"), kwargs.get("create_graph", False), allow_unused=True,
        )  # fmt: skip
        for leaf, grad in zip(leaves, grads, strict=False):
            leaf.grad = leaf.grad if grad is None else grad.clone() if leaf.grad is None else leaf.grad + grad
        return None
    for launch, _, at in found:
        launch.wanted[at] = None
    try:
        grads = func(args[0], (*inputs, *beyond), **kwargs | {"allow_unused": True})
        return tuple(
            place[0].wanted[place[2]] if place else grad for place, grad in zip(places, grads, strict=False)
        )
    finally:
        for launch, _, _ in found:
            launch.wanted = {}
