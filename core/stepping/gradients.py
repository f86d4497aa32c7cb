"""The `.grad`s that a sealed call takes and leaves. A graph keeps them at one address, so it lends them."""

import sys
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, is_
from weakref import WeakSet

import torch
from torch import Tensor

from ..graphs._torch import copy_all, identity, local_part, storage_users
from ..graphs.undo import storage_id

_GRAD = attrgetter("grad")
_lenders: "WeakSet[LentGradients]" = WeakSet()  # of all steps: one may add to what another has left


def presence(parameters: Sequence[Tensor]) -> tuple[bool, ...]:
    return tuple(map(is_, map(_GRAD, parameters), repeat(None)))


def _holders(grads: list[Tensor]) -> list[int]:
    """Counts that rise when anything keeps one of them, or a view of it."""
    return list(map(sys.getrefcount, grads))


class LentGradients:
    """Make it just before the capture, and call `captured` or `restore` after it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._before = parameters, [parameter.grad for parameter in parameters]
        self._given = [None if grad is None else grad.clone() for grad in self._before]
        self._set(self._given)

    def restore(self) -> None:
        """Nothing has run yet."""
        self._set(self._before)
        self._before = []

    def memory(self) -> set[int]:
        """For a capture whose ops are not known, and so may have used any."""
        return {storage_id(local_part(each)) for each in self._given if each is not None}

    def captured(self, read: set[int], written: set[int]) -> None:
        """`read` and `written` are the storages that the captured ops used."""
        self._taken: list[tuple[Tensor, Tensor]] = []  # parameters, each with the buffer that the graph reads
        self._left: list[tuple[Tensor, Tensor | None]] = []
        for parameter, given in zip(self._parameters, self._given, strict=True):
            after, memory = parameter.grad, given is not None and storage_id(local_part(given))
            if given is not None and memory in read:
                self._taken.append((parameter, given))
            if after is not given or memory in written:
                self._left.append((parameter, after))
        self._lenders = [parameter for parameter, grad in self._left if grad is not None]
        self._lent = [grad for _, grad in self._left if grad is not None]
        self._ids = set(map(id, self._lent))
        self._storages = [local_part(grad).untyped_storage() for grad in self._lent]
        self._addresses = [identity(storage) for storage in self._storages]
        self._memory = [storage.data_ptr() for storage in self._storages]
        self._given = []
        self._counts: tuple[list[int], list[int]] | None = None
        _lenders.add(self)
        self.restore()

    def kept(self) -> bool:
        """Whether the script holds a gradient that a replay would overwrite, unlike plain PyTorch."""
        if self._counts is None:
            return False
        if list(map(torch.UntypedStorage.data_ptr, self._storages)) != self._memory:  # or has resized one
            return True
        # Equal counts could hide a `.grad` that was dropped and one that is kept.
        return (self._count() != self._counts or not self._attached()) and self._kept_one()

    def lends(self, grad: Tensor | None) -> bool:
        return id(grad) in self._ids

    def take(self) -> None:
        if not self._taken:
            return
        pairs = [
            (buffer, parameter.grad) for parameter, buffer in self._taken if parameter.grad is not buffer
        ]
        if pairs:
            copy_all([local_part(buffer) for buffer, _ in pairs], [local_part(grad) for _, grad in pairs])  # type: ignore[arg-type]

    def leave(self) -> None:
        for parameter, grad in self._left:
            if parameter.grad is not grad:
                parameter.grad = grad
        if self._counts is None:
            parameter = grad = None  # type: ignore[assignment]
            self._counts = self._count()

    def withdraw(self, other: "LentGradients") -> None:
        """Another graph of the same memory pool is about to run. It takes what it needs before that."""
        replaced = {id(parameter) for parameter, _ in other._left}
        for parameter, grad in zip(self._lenders, self._lent, strict=True):
            if parameter.grad is grad and id(parameter) not in replaced:
                parameter.grad = grad.clone()

    def _attached(self) -> bool:
        return all(map(is_, map(_GRAD, self._lenders), self._lent))

    def _count(self) -> tuple[list[int], list[int]]:
        return _holders(self._lent), list(map(storage_users, self._addresses))

    def _kept_one(self) -> bool:
        assert self._counts is not None
        (references, users), (usual_references, usual_users) = self._count(), self._counts
        for at, parameter in enumerate(self._lenders):
            attached = parameter.grad is self._lent[at]
            more = references[at] > usual_references[at] - (0 if attached else _GRAD_REFERENCES)
            if more or users[at] > usual_users[at]:
                return True
        return False

    def _set(self, grads: Sequence[Tensor | None]) -> None:
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad


def _references_of_a_grad() -> int:
    """Being a `.grad` counts as a reference to the Python object, in some versions of torch."""
    parameter, grads = torch.zeros(1, device="cpu"), [torch.zeros(1, device="cpu")]
    (alone,) = _holders(grads)
    parameter.grad = grads[0]
    return _holders(grads)[0] - alone


_GRAD_REFERENCES = _references_of_a_grad()


def any_held(parameters: Sequence[Tensor], lent: LentGradients | None) -> bool:
    """Whether the script holds one of their gradients that is not a graph's. A replay would add to a copy."""
    if not parameters:
        return False
    shared = [
        each
        for each in parameters
        if each.grad is not None and not (lent and lent.lends(each.grad)) and _is_shared(each)
    ]
    for other in list(_lenders) if shared else ():
        if any(other.lends(each.grad) for each in shared) and not other.kept():
            shared = [each for each in shared if not other.lends(each.grad)]
    return bool(shared)


def _is_shared(parameter: Tensor) -> bool:
    grads = [parameter.grad]
    storage = local_part(grads[0]).untyped_storage()  # type: ignore[arg-type]
    alone = _holders([object()])[0] + _GRAD_REFERENCES  # type: ignore[list-item]
    return _holders(grads)[0] > alone or storage_users(identity(storage)) > 2  # type: ignore[arg-type]
