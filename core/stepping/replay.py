"""One captured call: its static inputs, its outputs, and the gradients that it takes and leaves."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs._torch import copy_all, local_part, version
from ..graphs.backend import Backend
from ..graphs.nesting import Node, flatten, unflatten


class StepArguments(NamedTuple):
    """Arguments, taken apart. Calls with equal signatures can share a graph."""

    leaves: list[Tensor]
    node: Node
    signature: Hashable

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Hashable = None) -> "StepArguments":
        leaves, node = flatten((args, kwargs))
        kinds = [
            (t.shape, t.dtype, t.device, t.requires_grad, t.is_contiguous() or t.stride()) for t in leaves
        ]
        return cls(leaves, node, (node, tuple(kinds), variant))

    @property
    def size(self) -> int:
        return sum(leaf.numel() for leaf in self.leaves)

    def apply(self, fn: Callable[..., Any]) -> Any:
        args, kwargs = unflatten(self.node, self.leaves)
        return fn(*args, **kwargs)

    def copied(self) -> "StepArguments":
        return self._replace(leaves=[leaf.detach().clone() for leaf in self.leaves])


class Replay:
    """`parameters` are those whose `.grad` outlives a call, as it does under gradient accumulation.

    `stepped` gives the gradients that optimizers have read since it was last asked.
    """

    def __init__(
        self,
        backend: Backend,
        fn: Callable[..., Any],
        call: StepArguments,
        generators: Sequence[torch.Generator],
        parameters: Sequence[Tensor],
        stepped: Callable[[], set[int]],
    ) -> None:
        static = call.copied()
        self._inputs, self._parameters = static.leaves, parameters
        self.input_size = call.size
        before = [parameter.grad for parameter in parameters]
        versions = {id(t): version(t) for t in (*self._inputs, *before) if t is not None}
        stepped()
        self.graph, self._outputs = backend.capture(lambda: static.apply(fn), generators)
        self._grads_out = [parameter.grad for parameter in parameters]

        used = stepped() | {id(grad) for grad in self._grads_out}
        used |= {id(t) for t in (*self._inputs, *before) if t is not None and version(t) != versions[id(t)]}
        # An update written by hand reads a gradient and drops it, which leaves no other sign.
        used |= {id(old) for old, new in zip(before, self._grads_out, strict=True) if new is None}
        self._changed_inputs = [index for index, t in enumerate(self._inputs) if id(t) in used]
        # A gradient that the step drops and makes anew may be anything or nothing on entry.
        self._grads_in = [
            (parameter, grad)
            for parameter, grad in zip(parameters, before, strict=True)
            if grad is None or id(grad) in used
        ]
        for parameter, grad in zip(parameters, before, strict=True):
            parameter.grad = grad  # nothing has run yet
        self.keep_alive: object = None

    def fits(self) -> bool:
        return all((parameter.grad is None) == (grad is None) for parameter, grad in self._grads_in)

    def __call__(self, call: StepArguments) -> Any:
        targets, sources = list(self._inputs), list(call.leaves)
        for parameter, grad in self._grads_in:
            if parameter.grad is not grad:
                targets.append(local_part(grad))  # type: ignore[arg-type]
                sources.append(local_part(parameter.grad))  # type: ignore[arg-type]
        if len(targets) > 4:
            copy_all(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        self.graph.replay()
        for index in self._changed_inputs:
            call.leaves[index].copy_(self._inputs[index])
        for parameter, grad in zip(self._parameters, self._grads_out, strict=True):
            if parameter.grad is not grad:
                parameter.grad = grad
        return self._outputs
