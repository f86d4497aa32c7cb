"""The private names of Dynamo, AOTAutograd and Inductor. Checked against torch 2.11, 2.13, 2.14 and 2.16."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...graphs._torch import private

INDUCTOR = "torch._inductor.output_code", "CompiledFxGraph", "__call__"
AOT_EAGER = "torch._dynamo.backends.debugging", "boxed_nop"
ANY_BACKEND = "torch._dynamo.output_graph", "OutputGraph", "call_user_compiler"

_OWN_OPS = frozenset(("aten", "prims", "inductor"))
# Inductor calls an op that it has not compiled by this name, and reads a value on the host by `item`.
_CALLED_OP = re.compile(r"^[^#\n]*torch\.ops\.(\w+)\.", re.M)
_READS = re.compile(r"^[^#\n]*\.item\(\)", re.M)
_FOREIGN = "calls an op of `torch.ops.{}`, whose Python or communication a graph would skip"
_SIZED_BY_DATA = "reads a tensor's value, or makes one whose size depends on the data"
_ELSEWHERE = "works on more than one device"


class Piece(NamedTuple):
    """A forward or a backward that a compiler has made: a function from a list to a list."""

    obstacle: str = ""  # what it does that a graph cannot
    writes: frozenset[int] = frozenset()  # inputs
    reuses_inputs: bool = False  # as room for its results, when nobody needs them any more


def inductor_piece(graph: Any, device: torch.device) -> Piece:
    source = graph.source_code
    if graph.cudagraph_info is not None or graph.fx_kwargs.get("cudagraphs"):
        return Piece("makes CUDA graphs of its own")
    if set(graph.device_types) - {device.type} or len(graph.device_idxs) > 1:
        return Piece(_ELSEWHERE)
    if foreign := set(_CALLED_OP.findall(source)) - _OWN_OPS - {"mkldnn", "mkl"}:
        return Piece(_FOREIGN.format(min(foreign)))
    if _READS.search(source) or re.search(r"^\s+u\d+ = ", source, re.M):
        return Piece(_SIZED_BY_DATA)
    return Piece("", frozenset(graph.mutated_input_idxs), bool(graph.fx_kwargs.get("is_backward")))


def aten_piece(module: fx.GraphModule, device: torch.device) -> Piece:
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    writes = set()
    for node in module.graph.nodes:
        op, value = node.target, node.meta.get("val")
        if isinstance(value, Tensor) and value.device != device:
            return Piece(_ELSEWHERE)
        if node.op != "call_function" or getattr(op, "__module__", "") == operator.add.__module__:
            continue
        if (space := getattr(op, "namespace", "higher_order")) not in _OWN_OPS:
            return Piece(_FOREIGN.format(space))
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            if op is not torch.ops.aten.index.Tensor or node.meta.get("unbacked_bindings"):
                return Piece(_SIZED_BY_DATA)
        elif "as_strided" in op.name() or (op._schema.is_mutable and node.args[0] not in inputs):
            return Piece(f"calls `{op.name()}`")
        elif op._schema.is_mutable:
            writes.add(inputs.index(node.args[0]))
    return Piece("", frozenset(writes))


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """AOTAutograd then gives it a list, which it empties."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def reinterpreter() -> Callable[[Tensor, Any, Any, int], Tensor]:
    """From a size, strides and a further offset to a tensor on the same memory, which is no view."""
    return private("torch._C._dynamo.guards", "_reinterpret_tensor")
