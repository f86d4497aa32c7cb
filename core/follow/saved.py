"""The tensors that a captured stretch saves for backward."""

from contextlib import AbstractContextManager
from weakref import WeakSet

import torch
from torch import Tensor

from ..graphs._torch import version
from ..graphs.undo import storage_id


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version, self.storage = tensor.detach(), version(tensor), storage_id(tensor)


class SavedTensors:
    def __init__(self) -> None:
        self._all: WeakSet[_Saved] = WeakSet()
        self.unpacked: set[_Saved] = set()  # whoever runs a backward empties this first

    def collecting(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def storages(self) -> set[int]:
        return {each.storage for each in self._all}

    def overwritten(self) -> bool:
        """Autograd would raise in backward, which it does not check behind hooks."""
        return any(version(each.tensor) != each.version for each in self._all)

    def _pack(self, tensor: Tensor) -> _Saved:
        self._all.add(saved := _Saved(tensor))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        self.unpacked.add(saved)
        return saved.tensor
