"""The tensors that a captured stretch saves for backward."""

from contextlib import AbstractContextManager
from weakref import WeakSet

import torch
from torch import Tensor

from ...doctor._torch import running_node
from ...graphs._torch import version, without_dispatch_modes
from ...graphs.undo import storage_id


class _Saved:
    on_host: Tensor
    node: int | None = None  # the number of the one that has unpacked it

    def __init__(self, tensor: Tensor, place: int | None) -> None:
        self.place = place  # among the tensors from outside, if it is one of them itself
        self.tensor, self.version, self.storage = tensor.detach(), version(tensor), storage_id(tensor)


class SavedTensors:
    def __init__(self) -> None:
        self._all: WeakSet[_Saved] = WeakSet()
        self.places: dict[int, int] = {}  # of the stand-ins for the tensors from outside, by id
        self.replaced: dict[int, Tensor] = {}  # by place, what a backward is to read in theirs
        self.unpacked: set[_Saved] = set()  # whoever runs a backward empties this first

    def collecting(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def storages(self) -> set[int]:
        return {each.storage for each in self._all}

    def whole_places(self) -> set[int]:
        return {each.place for each in self._all if each.place is not None}

    def overwritten(self) -> bool:
        """Autograd would raise in backward, which it does not check behind hooks."""
        return any(version(each.tensor) != each.version for each in self._all)

    def _pack(self, tensor: Tensor) -> _Saved:
        self._all.add(saved := _Saved(tensor, self.places.get(id(tensor))))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        self.unpacked.add(saved)
        if saved.node is None and (node := running_node()):
            saved.node = node[1]
        if saved.place in self.replaced:
            return self.replaced[saved.place]
        if saved.tensor.is_cuda and saved.tensor.dtype is torch.int64 and _wants_seed_on_host(saved.tensor):
            # Pinned, so that it is right whether this torch reads it on the host or on the device.
            saved.on_host = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
            with without_dispatch_modes():
                return saved.on_host.copy_(saved.tensor)
        return saved.tensor


def _wants_seed_on_host(tensor: Tensor) -> bool:
    """Efficient attention keeps its seed on the device in a capture, and otherwise reads it on the host."""
    node = None if tensor.dim() else running_node()
    return bool(node and "EfficientAttention" in node[0]) and not torch.cuda.is_current_stream_capturing()
