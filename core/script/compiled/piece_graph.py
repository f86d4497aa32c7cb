"""One compiled forward or backward as a graph. Results that nobody keeps stay in its memory."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...follow.launching.store import GraphStore
from ...graphs._torch import copy_all, identity, storage_users
from ...graphs.buffers import StaticBuffers
from ...graphs.opaque import opaque
from ._compilers import Piece, reinterpreter

Compiled = Callable[[list[Any]], Sequence[Any]]

_OWN_USERS = 2  # of a result's memory: the flat tensor, and the storage object


class Unreplayable(Exception):
    """With the call's results, if the call has been made all the same."""

    def __init__(self, results: Sequence[Any] | None) -> None:
        self.results = results


class _Place(NamedTuple):
    owner: int  # a memory of the graph's, or ~input
    size: tuple[int, ...] | None  # None for the input itself
    stride: tuple[int, ...]
    offset: int


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _users(memory: torch.UntypedStorage) -> int:
    return storage_users(identity(memory))


class PieceGraph:
    """It holds no tensor of the script's: the `fixed` inputs are known by address, and the others copied."""

    def __init__(self, inputs: list[Any], fixed: Collection[int]) -> None:
        tensors = [at for at, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._fixed = {at: inputs[at].data_ptr() for at in tensors if at in fixed}
        copied = [at for at in tensors if at not in fixed]
        self._inputs = StaticBuffers([inputs[at] for at in copied])
        self._buffers = dict(zip(copied, self._inputs.each, strict=True))
        self._reinterpret = reinterpreter()
        self._now: list[Any] = []
        self._flat: list[Tensor] = []
        self._copied: list[int] = []
        self._places: list[Any] = []  # a `_Place` for each tensor among the results

    def capture(
        self, piece: Piece, run: Compiled, inputs: list[Any], kept: Collection[int], store: GraphStore
    ) -> list[Any]:
        """And make this call. The `kept` results are to be copied out."""
        cuda, made = store.device.type == "cuda", None
        try:
            if not cuda:  # the tape cannot record compiled kernels, so it calls them again
                self.graph, _ = store.capture(lambda: opaque(lambda: self._refill(run)))
            self._take(inputs)
        except Exception as error:
            raise Unreplayable(None) from error
        if not cuda:
            made = run(self._now[:])
        try:
            if made is None:
                self.graph, results = store.capture(lambda: run(self._now[:]), draws=True)
            self._lay_out(results if made is None else made, piece)
            self._results(inputs)  # a trial, while the graph has yet to run
        except Exception as error:
            raise Unreplayable(made) from error
        finally:
            self._now, results, made = [], (), None
        self._memories = [each.untyped_storage() for each in self._flat]
        held = {self._places[at].owner for at in kept if isinstance(self._places[at], _Place)}
        free = [_users(each) <= _OWN_USERS and at not in held for at, each in enumerate(self._memories)]
        self._lent = [at for at, each in enumerate(free) if each]
        self._copied = [at for at, each in enumerate(free) if not each]
        if cuda:
            self.graph.replay()
        return self._results(inputs)

    @property
    def lent(self) -> set[int]:
        """The addresses at which each call gives results."""
        return {self._memories[at].data_ptr() for at in self._lent}

    def moved(self, inputs: list[Any]) -> set[int]:
        return {at for at, was in self._fixed.items() if inputs[at].data_ptr() != was}

    def still_used(self) -> set[int]:
        """The last call's results that another would overwrite."""
        used = {at for at in self._lent if _users(self._memories[at]) > _OWN_USERS}
        places = enumerate(self._places) if used else ()
        return {at for at, each in places if isinstance(each, _Place) and each.owner in used}

    def launch(self, inputs: list[Any]) -> list[Any]:
        self._take(inputs)
        try:
            self.graph.replay()
        finally:
            self._now = []
        return self._results(inputs)

    def _take(self, inputs: list[Any]) -> None:
        self._now = inputs[:]
        self._inputs.fill([inputs[at] for at in self._buffers])
        for at, buffer in self._buffers.items():
            self._now[at] = buffer.tensor

    def _refill(self, run: Compiled) -> None:
        filled = set()
        for place, result in zip(self._places, run(self._now[:]), strict=True):
            if isinstance(place, _Place) and place.owner >= 0 and place.owner not in filled:
                filled.add(place.owner)
                if self._memories[place.owner].data_ptr() != address(result):
                    self._memories[place.owner].copy_(result.untyped_storage())

    def _lay_out(self, results: Sequence[Any], piece: Piece) -> None:
        given = [*self._fixed, *([] if piece.reuses_inputs else self._buffers)]
        owners = {address(self._now[at]): ~at for at in given if self._now[at].numel()}
        for result in results:
            if not isinstance(result, Tensor):
                self._places.append(result)
                continue
            if (at := next((at for at in given if self._now[at] is result), None)) is not None:
                self._places.append(_Place(~at, None, (), 0))
                continue
            if (owner := owners.get(address(result))) is None or not address(result):
                owner = owners[address(result)] = len(self._flat)
                self._flat.append(result.new_empty(0).set_(result.untyped_storage()))
            base = self._flat[owner] if owner >= 0 else self._now[~owner]
            if base.dtype != result.dtype or result.is_conj() or result.is_neg():
                raise TypeError("a result is a tensor's memory as another type")
            offset = int(result.storage_offset() - base.storage_offset())
            self._places.append(_Place(owner, tuple(result.shape), result.stride(), offset))

    def _results(self, inputs: list[Any]) -> list[Any]:
        flat, reinterpret = self._flat[:], self._reinterpret
        if self._copied:
            for at in self._copied:
                flat[at] = torch.empty_like(flat[at])
            copy_all([flat[at] for at in self._copied], [self._flat[at] for at in self._copied])
        results = []
        for place in self._places:
            if type(place) is _Place:
                owner, size, stride, offset = place
                base = flat[owner] if owner >= 0 else inputs[~owner]
                place = base if size is None else reinterpret(base, size, stride, offset)
            results.append(place)
        return results
