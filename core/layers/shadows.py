"""What each tensor of a step would hold, had the step begun with spare weights.

A shadow belongs to a storage, and so views need no care. It is freed with that storage.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from ..graphs._torch import is_zero_tensor
from .spare_weights import WeightsCopy
from .values import Arrival, measurable


def can_be_shadowed(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_neg() or is_zero_tensor(tensor)
    return not odd and (tensor.is_cuda or tensor.is_cpu)


def _laid_out_like(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def _form(tensor: Tensor) -> object:
    size = tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), size


def _is_ruined(tensor: Tensor) -> bool:
    """By the weights, which leave NaN nearly everywhere. This waits for the device."""
    if measurable(tensor) is not tensor or (tensor.numel() == 1 and tensor.grad_fn is None):
        return False
    return bool(2 * Arrival([tensor.isnan().sum()]).values()[0] > tensor.numel())


def _mended(tensor: Tensor) -> UntypedStorage:
    """A copy of its storage, with harmless values for NaN. Equal ones would vanish in a norm layer."""
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    filler = torch.linspace(0.25, 0.75, len(whole), device=tensor.device, dtype=torch.float32)
    return torch.where(whole.isnan(), filler.to(tensor.dtype), whole).untyped_storage()


class Shadows:
    """Use it where no mode sees its own ops."""

    def __init__(self) -> None:
        # None: it does not depend on the weights. One that is left out was filled out of sight: in an
        # earlier step, by compiled code, or by an op that cannot be run twice.
        self._known: WeakKeyDictionary[UntypedStorage, UntypedStorage | None] = WeakKeyDictionary()
        self._of_weights: set[UntypedStorage] = set()

    @torch.no_grad()
    def begin(self, spare: WeightsCopy) -> None:
        for weight, copy in zip(spare.weights, spare.copies, strict=True):
            if measurable(weight) is weight and weight.shape == copy.shape:
                self._known.setdefault(weight.untyped_storage(), None)
                self.own(weight).copy_(copy, non_blocking=True)
                self._of_weights.add(weight.untyped_storage())

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor itself, if it has no shadow."""
        if not can_be_shadowed(tensor):
            return tensor
        storage = tensor.untyped_storage()
        if storage not in self._known:
            if _is_ruined(tensor):
                self._known[storage] = _mended(tensor)
            elif isinstance(tensor, nn.Parameter):  # compiled code may yet fill any other with NaN
                self._known[storage] = None
        shadow = self._known.get(storage)
        if shadow is None or shadow.nbytes() < storage.nbytes() - tensor.itemsize + 1:  # it has been resized
            return tensor
        return _laid_out_like(tensor, shadow)

    def own(self, tensor: Tensor) -> Tensor:
        """A shadow that may be written to."""
        if (shadow := self.of(tensor)) is not tensor:
            return shadow
        copy = self._known[tensor.untyped_storage()] = tensor.untyped_storage().clone()
        return _laid_out_like(tensor, copy)

    def note(self, made: Tensor, shadow: Tensor | None) -> None:
        """For what an op has made. With None, it does not depend on the weights."""
        if can_be_shadowed(made):
            if shadow is None:
                self._known[made.untyped_storage()] = None
            elif can_be_shadowed(shadow) and _form(shadow) == _form(made):
                self._known[made.untyped_storage()] = shadow.untyped_storage()

    def forget(self, tensor: Tensor) -> None:
        """It is written to, and its shadow is not."""
        if can_be_shadowed(tensor) and tensor.untyped_storage() not in self._of_weights:
            self._known.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._known.clear()
        self._of_weights.clear()
