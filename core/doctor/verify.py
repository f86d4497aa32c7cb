"""Runs the same batches eagerly and by replay, from one snapshot, and compares what they leave."""

import math
import statistics
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ..graphs.undo import storage_id
from ..purity._torch import plain_parts
from ..purity.snapshot import Snapshot
from ..purity.subject import Subject
from .patches import silenced

Run = Callable[[], list[Tensor]]
Results = dict[str, Tensor]

# How much further from an eager run the replay may be than another eager run is.
_ALLOWANCE = 10.0
# Larger tensors that belong to no module or optimizer are data, which a step does not write.
_MOST_LOOSE_BYTES = 256 << 20


def verify(subject: Subject, eager: Run, graph: Run, extra: Mapping[str, Tensor]) -> tuple[bool, str]:
    """Whether the two agree, and a sentence that says so or names the first tensor that differs.

    Each callable runs the same few batches and returns their losses. `extra` is more state to save,
    restore and compare. Nothing is left changed.
    """
    snapshot = Snapshot(subject)
    saved = _copy_memory(snapshot, extra)

    def outcome(run: Run) -> tuple[int, Results]:
        try:
            with silenced():
                losses = run()
            named = {f"the loss of batch {index}": loss for index, loss in enumerate(losses, 1)}
            state = named | _state(subject) | dict(extra)
            return len(losses), {name: _copy(tensor) for name, tensor in state.items()}
        finally:
            snapshot.restore()
            for storage, copy in saved:
                if storage.nbytes() == copy.nbytes():  # FSDP frees what it gathered
                    storage.copy_(copy)

    (batches, expected), (_, replayed) = outcome(eager), outcome(graph)
    scope = f"{batches} batch{'es' * (batches != 1)}: losses, weights, buffers and optimizer state"
    gaps = _gaps(expected, replayed)
    # Every rank must run the same collectives, whatever it found.
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    repeats = [_gaps(expected, outcome(eager)[1]) for _ in range(2 if any(gaps.values()) or ranks > 1 else 0)]
    if not any(gaps.values()):
        return True, f"Replay equals eager bit for bit over {scope}."
    noise = {name: max(repeat.get(name, 0.0) for repeat in repeats) for name in gaps}
    usual = statistics.median([gap for gap in noise.values() if 0 < gap < math.inf] or [0.0])
    for name, gap in gaps.items():
        if gap > _ALLOWANCE * max(noise[name], usual):
            return False, f"Replay differs from eager, first in {name}: {_how(name, expected, replayed)}."
    return True, (
        f"Replay agrees with eager over {scope}. It differs by at most {max(gaps.values()):.1e}, "
        f"and two eager runs by {max(noise.values()):.1e}."
    )


def _copy_memory(
    snapshot: Snapshot, extra: Mapping[str, Tensor]
) -> list[tuple[torch.UntypedStorage, torch.UntypedStorage]]:
    tensors = list(extra.values())
    for held in snapshot.inventory.tensors.values():
        tensor = held.tensor
        if "device" in held.homes or tensor.numel() * tensor.element_size() <= _MOST_LOOSE_BYTES:
            tensors += [tensor] if not tensor.is_leaf or tensor.grad is None else [tensor, tensor.grad]
    parts = (part for tensor in tensors for part in plain_parts(tensor))
    storages = {
        storage_id(t): t.untyped_storage() for t in parts if t.layout == torch.strided and not t.is_meta
    }
    return [(storage, storage.clone()) for storage in storages.values()]


def _state(subject: Subject) -> Results:
    state: Results = {}
    modules = subject.modules()
    names = {}
    for index, module in enumerate(modules):
        prefix = f"{type(module).__name__}#{index}" if len(modules) > 1 else ""
        for name, parameter in module.named_parameters(prefix):
            state[f"weight `{name}`"] = parameter
            names[id(parameter)] = name
        state |= {f"buffer `{name}`": buffer for name, buffer in module.named_buffers(prefix)}
    for optimizer in subject.optimizers:
        for parameter in (one for group in optimizer.param_groups for one in group["params"]):
            if id(parameter) not in names:
                names[id(parameter)] = f"parameter {len(names)}"
                state[f"weight `{names[id(parameter)]}`"] = parameter
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    state[f"{type(optimizer).__name__}'s `{key}` of `{names[id(parameter)]}`"] = value
    return state


def _copy(tensor: Tensor) -> Tensor:
    """On the host, where there is room for several."""
    return plain_parts(tensor.detach())[0].to_dense().to("cpu", copy=True)


def _gaps(expected: Results, other: Results) -> dict[str, float]:
    return {name: _gap(expected.get(name), other.get(name)) for name in expected | other}


def _gap(one: Tensor | None, other: Tensor | None) -> float:
    """The largest difference, as a share of the largest value."""
    if one is None or other is None or one.shape != other.shape:
        return math.inf
    one, other = _wide(one), _wide(other)
    unequal = ~((one == other) | (one.isnan() & other.isnan()))
    if not unequal.any():
        return 0.0
    largest = float(one.abs().nan_to_num(0.0, 0.0).max())
    return float((one - other)[unequal].abs().nan_to_num(math.inf, math.inf).max()) / (largest or 1.0)


def _wide(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _how(name: str, expected: Results, replayed: Results) -> str:
    if name not in expected or name not in replayed:
        return f"only {'eager' if name in expected else 'replay'} has it"
    one, other = expected[name], replayed[name]
    if one.shape != other.shape:
        return f"shape {list(one.shape)} eagerly, {list(other.shape)} on replay"
    one, other = _wide(one), _wide(other)
    worst = int((one - other).abs().nan_to_num(math.inf).masked_fill(one.isnan() & other.isnan(), 0).argmax())
    return f"{float(one[worst]):.9g} eagerly, {float(other[worst]):.9g} on replay"
