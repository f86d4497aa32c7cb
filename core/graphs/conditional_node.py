"""CUDA conditional nodes inside a torch capture. They need CUDA 12.4, and 12.8 for an else branch."""

import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .driver import CompiledKernel, checked, cu

MAX_DEPTH = 8

_SOURCE = """
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned int);
struct Choice { unsigned long long handle; const bool* predicate; };
extern "C" __global__ void choose(Choice c) { cudaGraphSetConditional(c.handle, *c.predicate); }
"""

_thread = threading.local()


class _Equipment:
    """Bodies are captured on streams of their own, and keep their temporaries in one lasting pool."""

    def __init__(self, device: int) -> None:
        self.choose = CompiledKernel(_SOURCE, "choose", device)
        self.pool = torch.cuda.MemPool()
        # Not from torch's pool of streams, which could hand out the one being captured.
        flags = cu().CUstream_flags.CU_STREAM_NON_BLOCKING
        handles = [int(checked(cu().cuStreamCreate(flags))) for _ in range(MAX_DEPTH)]
        self.streams = [torch.cuda.ExternalStream(handle, device) for handle in handles]


@cache
def equip(device: int) -> _Equipment:
    """Call this once before capturing."""
    return _Equipment(device)


def _with_edge_data(name: str) -> Any:
    return getattr(cu(), name + "_v2", None) or getattr(cu(), name)  # CUDA 13 dropped the suffix


def add_node(predicate: Tensor, bodies: int) -> list[Any]:
    """Append an if (one body) or an if-else (two) to the capture, and give its empty bodies."""
    driver, stream = cu(), torch.cuda.current_stream().cuda_stream
    graph = checked(driver.cuStreamGetCaptureInfo(stream))[2]
    context = checked(driver.cuCtxGetCurrent())
    handle = checked(driver.cuGraphConditionalHandleCreate(graph, context, 0, 0))
    equip(predicate.device.index).choose.launch(1, 1, struct.pack("QP", int(handle), predicate.data_ptr()))
    before = checked(driver.cuStreamGetCaptureInfo(stream))[3]
    params = driver.CUgraphNodeParams()
    params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    params.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
    params.conditional.handle, params.conditional.ctx, params.conditional.size = handle, context, bodies
    node = checked(_with_edge_data("cuGraphAddNode")(graph, before, None, len(before), params))
    replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    checked(_with_edge_data("cuStreamUpdateCaptureDependencies")(stream, [node], None, 1, replace))
    return [driver.CUgraph(int(params.conditional.phGraph_out[index])) for index in range(bodies)]


@contextmanager
def capturing_into(body: Any, device: int) -> Iterator[None]:
    depth = getattr(_thread, "depth", 0)
    if depth == MAX_DEPTH:
        raise RuntimeError(f"cond is nested more than {MAX_DEPTH} deep")
    driver, equipment = cu(), equip(device)
    stream = equipment.streams[depth]
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    checked(driver.cuStreamBeginCaptureToGraph(stream.cuda_stream, body, None, None, 0, mode))
    _thread.depth = depth + 1
    try:
        with ExitStack() as stack:
            # First, since from 2.14 it looks for the stream's graph, and torch knows none for a body.
            if depth == 0:
                stack.enter_context(torch.cuda.use_mem_pool(equipment.pool, device))
            stack.enter_context(torch.cuda.stream(stream))
            yield
    finally:
        _thread.depth = depth
        ended = driver.cuStreamEndCapture(stream.cuda_stream)
        if int(ended[0]):
            _thread.lost_body = True
    checked(ended)


def lost_a_body() -> bool:
    """Since this was last asked. CUDA frees a body whose capture breaks, and its graph still points to it."""
    return vars(_thread).pop("lost_body", False)
