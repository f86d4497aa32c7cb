"""Whether a capture gets branches, on which streams, and how its graph is finished."""

from collections import defaultdict

import torch
import torch.distributed as dist

from ..driver import DriverError, checked, cu
from .fills import fills_as_kernels
from .race import Race
from .spreading import LANES, Spreader
from .wiring import Wiring, can_rewire

_ROOM_BYTES = 512 << 20  # for the lanes' workspaces, and the segments that each keeps for itself

# Graphs of different streams may run at once, so they must not share a lane's workspace.
_lent: dict[int, list[torch.cuda.Stream]] = {}  # by captured stream
_idle: defaultdict[torch.device, list[list[torch.cuda.Stream]]] = defaultdict(list)


def can_spread() -> bool:
    """NCCL's collectives keep to the order in which they were captured."""
    among_ranks = dist.is_available() and dist.is_initialized()
    return not among_ranks and torch.cuda.get_allocator_backend() == "native" and can_rewire()


def has_room(device: torch.device) -> bool:
    """What one lane has freed is of no use to another, so there must be room for a step's memory twice."""
    step = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] > 2 * step + _ROOM_BYTES


def older_memory() -> list[int]:
    """Where the segments outside all private pools start and end. A capture is given none of their blocks."""
    segments = [each for each in torch.cuda.memory_snapshot() if each.get("segment_pool_id") == (0, 0)]
    return sorted(each["address"] + offset for each in segments for offset in (0, each["total_size"]))


def lanes_of(stream: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    """Itself first. The others are not from torch's pool of streams, which a step may draw from too."""
    if stream.cuda_stream not in _lent:
        try:
            idle = _idle[stream.device]
            _lent[stream.cuda_stream] = idle.pop() if idle else [_new_stream(stream) for _ in range(LANES)]
        except DriverError:
            return [stream]
    return [stream, *_lent[stream.cuda_stream]]


def _new_stream(beside: torch.cuda.Stream) -> torch.cuda.Stream:
    with torch.cuda.device(beside.device):
        handle = checked(cu().cuStreamCreate(cu().CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(handle), beside.device)


def return_lanes(stream: int) -> None:
    """Its graphs have been destroyed."""
    if lanes := _lent.pop(stream, None):
        _idle[lanes[0].device].append(lanes)


def finish(graph: torch.cuda.CUDAGraph, spreader: Spreader, timed: bool) -> Race | None:
    """Between the capture and the first instantiation."""
    wiring = Wiring(graph.raw_cuda_graph())
    if not wiring.editable:
        return None
    wiring.drop(spreader.needless_nodes())
    if wiring.is_chain:
        return None
    fills_as_kernels(wiring, spreader.device)
    return Race(graph, wiring) if timed else None
