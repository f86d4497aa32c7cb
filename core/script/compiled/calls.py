"""Says when a compiled forward or backward is captured, and whether its graph can serve a call."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...doctor.explain import summary
from ...follow.calls.context import INFERENCE, STREAM
from ...follow.follower import Follower
from ...graphs._torch import dispatch_mode
from ._compilers import Piece, reinterpreter
from .piece_graph import Compiled, PieceGraph, Unreplayable, address

MOST_SHAPES = 8  # of one piece, that get a graph
MOST_TRACKED = 256  # shapes of one piece
MOST_CAPTURES = 4  # for one shape

_PLAIN, _CONSTANT = (Tensor, nn.Parameter), (int, float, bool, type(None))
_CHANGING = "keeps meeting other shapes or other memory"


@dataclass
class _Shape:
    graph: PieceGraph | None = None
    captures: int = 0
    # What the last eager call has shown
    inputs: dict[int, tuple[int, StorageWeakRef]] = field(default_factory=dict)
    results: dict[int, StorageWeakRef] = field(default_factory=dict)
    fixed: set[int] | None = None
    # What any call has
    moved: set[int] = field(default_factory=set)
    kept: set[int] = field(default_factory=set)


@dataclass
class _SeenPiece:
    code: object  # keeps its id from being used again
    piece: Piece
    shapes: dict[Hashable, _Shape] = field(default_factory=dict)


class CompiledCalls:
    """Call it aside from the follower, whose budget, counts and findings it shares."""

    def __init__(self, follower: Follower) -> None:
        self._follower, self._store = follower, follower.store
        self._known: dict[int, _SeenPiece] = {}
        self._lent: set[int] = set()
        self._generation = self._store.generation

    def __call__(
        self, code: object, describe: Callable[[torch.device], Piece], run: Compiled, inputs: list[Any]
    ) -> Sequence[Any]:
        store, start, ops = self._store, perf_counter(), len(inputs)  # it has about one op for each
        if self._generation != store.generation:
            self.release()
        if (known := self._known.get(id(code))) is None:
            known = self._known[id(code)] = _SeenPiece(code, _described(describe, store.device))
        if dispatch_mode() is not None:  # as in its first call, which torch checks
            store.eager_ops += ops
            return run(inputs)
        shape = None if known.piece.obstacle else self._shape(known, inputs)
        if shape is not None and (replayed := self._replayed(known, shape, run, inputs)) is not None:
            store.replayed_ops += ops
            inputs.clear()
            return replayed
        store.eager_ops += ops
        results = run(inputs)
        if shape is not None and shape.captures < MOST_CAPTURES:
            shape.results = {at: _weak(each) for at, each in enumerate(results) if isinstance(each, Tensor)}
        else:
            why = known.piece.obstacle or _CHANGING
            self._follower.costs.eager(why, perf_counter() - start, "The compiled function")
        return results

    def release(self) -> None:
        self._generation, self._lent = self._store.generation, set()
        for known in self._known.values():
            known.shapes.clear()

    def _shape(self, known: _SeenPiece, inputs: list[Any]) -> _Shape | None:
        context, device = self._follower.context(), self._store.device
        key: list[Hashable] = [context[STREAM], context[INFERENCE]]
        for each in inputs:
            if type(each) in _PLAIN and each.device == device and each.layout is torch.strided:
                key.append((each.shape, each.stride(), each.dtype))
            elif type(each) in _CONSTANT:
                key.append(each)
            else:
                known.piece = Piece(f"is given a {type(each).__name__} that is no dense tensor on {device}")
                return None
        if (shape := known.shapes.get(whole := tuple(key))) is None and len(known.shapes) < MOST_TRACKED:
            shape = known.shapes[whole] = _Shape()
        return shape

    def _replayed(
        self, known: _SeenPiece, shape: _Shape, run: Compiled, inputs: list[Any]
    ) -> list[Any] | None:
        if (graph := shape.graph) is not None:
            moved, used = graph.moved(inputs), graph.still_used()
            if not (moved or used or graph.graph.closed):
                self._store.events += 1
                return graph.launch(inputs)
            if shape.captures > 1:  # the first time, another piece's capture may have moved them
                shape.moved |= moved
            shape.kept |= used
            shape.graph, shape.fixed = None, None
            self._lent -= graph.lent
            self._store.unused += 1
        if shape.captures >= MOST_CAPTURES or not self._is_steady(shape, inputs):
            return None
        assert shape.fixed is not None
        graphs = sum(each.graph is not None for each in known.shapes.values())
        if graphs >= MOST_SHAPES or not known.piece.writes <= shape.fixed or not self._store.has_room():
            shape.captures += 1
            return None
        return self._capture(known, shape, run, inputs)

    def _is_steady(self, shape: _Shape, inputs: list[Any]) -> bool:
        """Whether two calls in a row have found the same inputs in lasting memory."""
        before, was = shape.inputs, shape.fixed
        tensors = {at: each for at, each in enumerate(inputs) if isinstance(each, Tensor)}
        shape.inputs = {at: (each.data_ptr(), _weak(each)) for at, each in tensors.items()}
        shape.kept |= {at for at, memory in shape.results.items() if not memory.expired()}
        self._follower.interrupted = True
        if not before:
            return False
        lasting = {
            at
            for at, (was_at, memory) in before.items()
            if was_at == shape.inputs[at][0] and not memory.expired()
        }
        shape.fixed = (
            lasting | {at for at, each in tensors.items() if address(each) in self._lent}
        ) - shape.moved
        return shape.fixed == was

    def _capture(
        self, known: _SeenPiece, shape: _Shape, run: Compiled, inputs: list[Any]
    ) -> list[Any] | None:
        shape.captures += 1
        graph = PieceGraph(inputs, shape.fixed or ())
        try:
            results = graph.capture(known.piece, run, inputs, shape.kept, self._store)
        except Unreplayable as failed:
            known.piece = Piece(f"could not be captured ({summary(failed.__cause__ or failed)})")
            return None if failed.results is None else list(failed.results)
        shape.graph, shape.inputs, shape.results = graph, {}, {}
        self._lent |= graph.lent
        self._store.events += 1
        return results


def _weak(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _described(describe: Callable[[torch.device], Piece], device: torch.device) -> Piece:
    try:
        reinterpreter()
        return describe(device)
    except Exception as error:
        return Piece(f"is of a form that cgtop does not know ({summary(error)})")
