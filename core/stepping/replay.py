"""One captured call: its static inputs, its outputs, and what it does on the host."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs._torch import local_part, version
from ..graphs.backend import Backend
from ..graphs.buffers import StaticBuffers
from ..graphs.nesting import Node, flatten, unflatten
from ..graphs.undo import is_wrapper, storage_id
from ._torch import LIBRARY_MARKS, increment_versions
from .gradients import LentGradients
from .op_log import OpLog


def is_marked(tensor: Tensor) -> bool:
    """Whether it carries something that a copy of its values would not."""
    own = vars(tensor)
    return (bool(own) and any(not name.startswith(LIBRARY_MARKS) for name in own)) or tensor.is_conj()


class ArgumentsForm(NamedTuple):
    node: Node
    kinds: Hashable  # of the tensors
    size: int  # elements in them

    @classmethod
    def of(cls, leaves: list[Tensor], node: Node) -> "ArgumentsForm":
        kinds = [
            (t.shape, t.dtype, t.device, t.requires_grad, t.stride(), type(t), is_marked(t)) for t in leaves
        ]
        ids = list(map(id, leaves))
        repeats = len(set(ids)) < len(ids) and tuple(map(ids.index, ids))
        return cls(node, (*kinds, repeats), sum(map(Tensor.numel, leaves)))


class StepArguments(NamedTuple):
    """Arguments, taken apart. Calls with equal signatures can share a graph."""

    leaves: list[Tensor]
    form: ArgumentsForm
    variant: Hashable = None

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], variant: Hashable = None) -> "StepArguments":
        leaves, node = flatten((args, kwargs))
        return cls(leaves, ArgumentsForm.of(leaves, node), variant)

    @property
    def node(self) -> Node:
        return self.form.node

    @property
    def signature(self) -> Hashable:
        return self[1:]

    @property
    def size(self) -> int:
        return self.form.size

    def apply(self, fn: Callable[..., Any]) -> Any:
        args, kwargs = unflatten(self.node, self.leaves)
        return fn(*args, **kwargs)

    def copied(self) -> "StepArguments":
        copies = {id(leaf): leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in self.leaves}
        return self._replace(leaves=[copies[id(leaf)] for leaf in self.leaves])


def row_by_row(fn: Callable[..., Any], block: Tensor, *constants: Hashable) -> Any:
    """`fn(row, *constants)` for each row, with the results stacked."""
    results = [flatten(fn(row, *constants)) for row in block.unbind()]
    columns = zip(*(leaves for leaves, _ in results), strict=True)
    return unflatten(results[0][1], map(torch.stack, columns))


class Reached(NamedTuple):
    """What a watched call has shown of itself."""

    tensors: Sequence[Tensor]  # that outlive it
    changed: Sequence[Tensor]  # those whose version it counts up
    parameters: Sequence[Tensor]  # whose `.grad` outlives it
    generators: Sequence[torch.Generator]


class Writes:
    """Which arguments, and which tensors that outlive it, a watched call has changed in place."""

    def __init__(self, call: StepArguments, reached: Reached, log: OpLog) -> None:
        ids = list(map(id, call.leaves))
        self._places = [at for at, each in enumerate(ids) if ids.index(each) == at]
        self._changed = [at for at in self._places if storage_id(call.leaves[at]) in log.written]
        state = [local_part(each) for each in reached.tensors if each.layout == torch.strided]
        self._state = set(map(_memory, state)) - {0}
        self._written = {_memory(each) for each in state if storage_id(each) in log.written} - {0}
        self._written |= {_memory(local_part(each)) for each in reached.changed} - {0}

    def loses_one(self, call: StepArguments) -> bool:
        """An argument's copy sees no write through another view of its memory, nor passes its own on."""
        memories = list(map(_memory, map(call.leaves.__getitem__, self._places)))
        if not self._written.isdisjoint(memories):
            return True
        if not self._changed:
            return False
        changed = (_memory(call.leaves[at]) for at in self._changed)
        return any(each in self._state or memories.count(each) > 1 for each in changed)


def _memory(tensor: Tensor) -> int:
    return (
        0 if type(tensor) is not Tensor and is_wrapper(type(tensor)) else tensor.untyped_storage().data_ptr()
    )


class Replay:
    """With `log`, the capture's ops are noted in it."""

    def __init__(
        self,
        backend: Backend,
        fn: Callable[..., Any],
        call: StepArguments,
        reached: Reached,
        log: OpLog | None,
    ) -> None:
        ids = list(map(id, call.leaves))
        self._places = [at for at, each in enumerate(ids) if ids.index(each) == at]
        self._buffers = StaticBuffers([call.leaves[at] for at in self._places])
        buffers = self._buffers.each
        static = {ids[at]: buffer.tensor for at, buffer in zip(self._places, buffers, strict=True)}
        self._copy_inputs(call)  # the tape runs the step as it records it
        self.input_size, self._changed = call.size, list(reached.changed)
        self.gradients = LentGradients(reached.parameters)
        versions = [version(buffer.tensor) for buffer in buffers]

        def run() -> Any:
            with log or nullcontext():
                return call._replace(leaves=[static[each] for each in ids]).apply(fn)

        try:
            self.graph, self._outputs = backend.capture(run, reached.generators)
        except BaseException:
            self.gradients.restore()
            raise
        read, written = (log.read, log.written) if log else (self.gradients.memory(),) * 2
        self.gradients.captured(read, written)
        self._changed_inputs = [
            (at, buffer)
            for at, buffer, before in zip(self._places, buffers, versions, strict=True)
            if version(buffer.tensor) != before or storage_id(buffer.tensor) in written
        ]

    def __call__(self, call: StepArguments) -> Any:
        self._copy_inputs(call)
        self.gradients.take()
        self.graph.replay()
        for at, buffer in self._changed_inputs:
            buffer.copyable(call.leaves[at]).copy_(buffer.target)
        self.gradients.leave()
        if self._changed:
            increment_versions(self._changed)
        return self._outputs

    def _copy_inputs(self, call: StepArguments) -> None:
        leaves = call.leaves
        self._buffers.fill(
            leaves if len(leaves) == len(self._places) else [leaves[at] for at in self._places]
        )
