"""Where the memory is."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..graphs._torch import local_part
from ..graphs.undo import is_wrapper
from ..protocol.events import MemorySplit
from ..system.gpus import driver_reserve, gpu_by_uuid, memory_by_process
from .tree import ModuleTree
from .values import named_tensors

_ADVICE = {
    "weights": "Shard the model with FSDP, freeze part of it, or keep it in a narrower dtype.",
    "gradients": "Train fewer of the weights, or shard them with FSDP.",
    "optimizer": "Use an optimizer with less state, or shard it with FSDP.",
    "graphs": "Lower `max_graphs` and `unroll`, or the batch size, or pad the batches to fewer shapes.",
    "batches": "Lower `graph.unroll`, or the batch size.",
    "tensors": "Lower the batch size and accumulate gradients, or use activation checkpointing or bf16.",
    "cache": "The cache is in pieces too small to use: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "others": "Other processes hold much of this GPU: end them, or choose another.",
}


def _storages(tensors: Iterable[Tensor | None], device: torch.device) -> dict[int, int]:
    """Bytes by address."""
    parts = (
        local_part(each) for each in tensors if each is not None and not torch.nn.parameter.is_lazy(each)
    )
    plain = (each for each in parts if each.layout == torch.strided and not is_wrapper(type(each)))
    storages = (each.untyped_storage() for each in plain if each.device == device)
    return {each.data_ptr(): each.nbytes() for each in storages}


def _graph_pools(device: torch.device) -> tuple[list[tuple[int, int]], int]:
    """The address ranges of the graphs' memory, and the bytes that are free in torch's own."""
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == device.index]
    pools = [each for each in segments if any(each["segment_pool_id"])]
    cached = sum(
        each["total_size"] - each["allocated_size"] for each in segments if not any(each["segment_pool_id"])
    )
    return [(each["address"], each["address"] + each["total_size"]) for each in pools], cached


def is_exhaustion(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU's allocator and CUDA's libraries have no class of error for it.
    signs = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(
        sign in text for text in map(str, error.args) for sign in signs
    )


def eager_step_fits(device: torch.device) -> bool:
    """Beside the graphs, which hold about what it needs."""
    if device.type != "cuda":
        return True
    pools, cached = _graph_pools(device)
    return torch.cuda.mem_get_info(device)[0] + cached > 1.5 * sum(end - start for start, end in pools)


def count_memory(
    step: int,
    device: torch.device,
    tree: ModuleTree,
    gradients: Iterable[Tensor | None],
    optimizers: Iterable[Optimizer],
    staged: int,
    tape: int,
) -> Callable[[], MemorySplit]:
    """`staged` and `tape` are the bytes of the batches on the device, and of the CPU tape.

    What it gives adds the driver's figures, on any thread.
    """
    buffers = (each for model in tree.models for each in model.buffers())
    states = (
        each
        for optimizer in optimizers
        for state in optimizer.state.values()
        for _, each in named_tensors(state)
    )
    held = {
        "weights": _storages([*tree.parameters, *buffers], device),
        "gradients": _storages(gradients, device),
        "optimizer": _storages(states, device),
    }
    parts = {name: sum(sizes.values()) for name, sizes in held.items()}
    if device.type != "cuda":
        used = psutil.Process().memory_info().rss
        parts["graphs"] = max(tape - parts["gradients"], 0)
        parts["process"] = max(used - sum(parts.values()), 0)
        return partial(MemorySplit, step, parts, used, psutil.virtual_memory().total)

    pools, cached = _graph_pools(device)
    sizes = (pair for each in held.values() for pair in each.items())
    counted = sum(size for address, size in sizes if any(start <= address < end for start, end in pools))
    reserved = torch.cuda.memory_reserved(device)
    parts["graphs"] = sum(end - start for start, end in pools) - counted
    parts["batches"] = staged
    parts["tensors"] = max(reserved - cached - sum(parts.values()), 0)
    parts["cache"] = cached
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return partial(_with_drivers_figures, step, parts, reserved, uuid, torch.cuda.mem_get_info(device))


def _with_drivers_figures(
    step: int, parts: dict[str, int], reserved: int, uuid: str, by_cuda: tuple[int, int]
) -> MemorySplit:
    """`by_cuda`, the bytes that are free and in all, serves where NVML is silent."""
    gpus, _ = gpu_by_uuid(uuid)
    used, total = (gpus[0].memory_used or 0, gpus[0].memory_total or 0) if gpus else (0, 0)
    parts["driver"] = min(driver_reserve(uuid), max(used - reserved, 0))
    if not (used and total):
        free, total = by_cuda
        used = total - free
    outside = _outside_torch(used - reserved - parts["driver"], memory_by_process(uuid))
    return MemorySplit(step, parts | outside, used, total)


def _outside_torch(size: int, processes: Mapping[int, int]) -> dict[str, int]:
    size = max(size, 0)
    if os.getpid() not in processes and len(processes) != 1:
        return {"unknown": size}
    others = min(sum(processes.values()) - processes.get(os.getpid(), max(processes.values())), size)
    return {"cuda": size - others, "others": others}


def what_to_lower(split: MemorySplit) -> str:
    """Memory that is still free was too little for one activation."""
    parts = {name: size for name, size in split.parts.items() if name in _ADVICE}
    parts["tensors"] = parts.get("tensors", 0) + max(split.total - split.used, 0)
    if split.parts.get("unknown", 0) > split.total / 4:
        parts["others"] = split.parts["unknown"]
    first, second = sorted(parts, key=lambda name: -parts[name])[:2]
    return " ".join(_ADVICE[name] for name in (first, second) if 2 * parts[name] >= parts[first])
