"""The weights and optimizer state of an FSDP run, through torch.distributed.checkpoint."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from ..stepping.peers import Peers
from .files import reason


class Weighted(Protocol):
    """A model with its loss, each with a state dict of its own."""

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]: ...

    def weights(self) -> dict[str, dict[str, Any]]: ...

    def load_weights(self, weights: Mapping[str, Any]) -> None: ...


def save(objective: Weighted, optimizer: Optimizer, folder: Path, peers: Peers) -> None:
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: Any, planner: Any) -> Any:
            try:
                return super().write_data(plan, planner)
            except RuntimeError as error:  # it is pickled for the other ranks, which drops its causes
                raise RuntimeError(reason(error)) from None

    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(_state(objective, optimizer), storage_writer=Writer(folder), process_group=peers.group)
    except dcp.CheckpointException as error:
        raise RuntimeError(reason(next(iter(error.failures.values()))[0])) from None


def load(objective: Weighted, optimizer: Optimizer, folder: Path, peers: Peers) -> None:
    import torch.distributed.checkpoint as dcp

    parameters = dict(objective.named_parameters())
    # Shards load into tensors that exist, and the optimizer has made none yet.
    metadata: Any = dcp.FileSystemReader(folder).read_metadata()
    for key, (part, *place) in metadata.planner_data.items():
        if part == "optimizer":
            parameter = parameters[place[0]]
            optimizer.state[parameter][place[1]] = _blank(metadata.state_dict_metadata[key], parameter)
    state = _state(objective, optimizer)
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=folder, process_group=peers.group)
    objective.load_weights(state)
    for name, values in state["optimizer"].items():
        optimizer.state[parameters[name]].update(values)


def _state(objective: Weighted, optimizer: Optimizer) -> dict[str, Any]:
    known = ((name, optimizer.state.get(each)) for name, each in objective.named_parameters())
    return objective.weights() | {"optimizer": {name: dict(state) for name, state in known if state}}


def _blank(saved: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if not hasattr(saved, "size"):
        return None  # not a tensor
    if saved.size == parameter.shape:
        return torch.zeros_like(parameter, dtype=saved.properties.dtype)
    return torch.zeros(saved.size, dtype=saved.properties.dtype)
