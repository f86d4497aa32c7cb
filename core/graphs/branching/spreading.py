"""Spreads the ops of a capture over lanes, from what each reads and writes."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from .._torch import (
    TorchDispatchMode,
    identity,
    in_fake_mode,
    is_higher_order,
    storage_users,
    without_dispatch_modes,
)
from ..driver import DriverError
from ..undo import is_wrapper, run_counting, written_by
from . import _inductor
from ._ops import CAST, OpKind, halves, kind_of
from .lanes import Lanes, Mark, Uses, hazards, note
from .wiring import set_tail, tail_of

LANES = 4
_AMONG = {OpKind.MATRIX: 2, OpKind.ANY_LANE: LANES, OpKind.OWN: LANES + 1}  # other ops take the first
# Freed memory is kept from reuse, so that its lane need not wait: up to this, and this share of the peak.
HELD_BYTES, HELD_SHARE = 128 << 20, 0.3
FILLS_THE_GPU_BYTES = 64 << 20  # an op on so much gains nothing from company
_BYTES_PER_KERNEL = 4 << 20  # are moved in the time of a small kernel

# Is given the tensor, the new dtype, and a function that makes the cast.
CastHandler = Callable[[Tensor, torch.dtype, Callable[[], Tensor]], Tensor]


class Stamp(NamedTuple):
    """Counts that rise when anything may have touched a tensor."""

    unseen: int
    writes: int
    uses: int


def _tensors(values: Any) -> list[Tensor]:
    """ATen nests no deeper than a list of tensors."""
    found = []
    for value in values if isinstance(values, tuple | list) else (values,):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


class Spreader(TorchDispatchMode):
    """Between two ops, the captured stream depends on the ends of all lanes. So work that this mode does
    not see, or does not know, comes after all before it, and shows as a new tail that all after it await.
    """

    supports_higher_order_operators = True

    def __init__(self, streams: Sequence[torch.cuda.Stream], older: Sequence[int] = ()) -> None:
        """The first is being captured. `older` has the sorted bounds of memory that it cannot be given."""
        super().__init__()
        self._streams, self._main, self.device = streams, streams[0].cuda_stream, streams[0].device
        self._joined = tail_of(self._main)
        self._lanes = Lanes(len(streams), self._joined)
        self._older = older
        self._most_held = min(HELD_BYTES, HELD_SHARE * torch.cuda.max_memory_allocated(self.device))
        self._forked: set[int] = set()
        self._uses: WeakKeyDictionary[UntypedStorage, Uses] = WeakKeyDictionary()
        self._held: dict[Uses, UntypedStorage] = {}
        self._in_a_row = False  # every further op is a barrier
        self._inside_op = False
        self._unseen = 0
        self.last_nodes: tuple[int, ...] = ()  # of the last op; none if it launched nothing, or was a barrier
        self._spare: list[tuple[ref[UntypedStorage], Uses, int, tuple[int, ...]]] = []
        self.on_cast: CastHandler | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def spreading(self) -> Iterator[None]:
        _inductor.watch_compiled_kernels()
        _inductor.placers[self._main] = self._place_compiled
        try:
            with self:
                yield
        finally:
            del _inductor.placers[self._main]
            self._held.clear()
            self.on_cast = None
            with suppress(RuntimeError):  # the capture is broken, and its end will say so
                for lane in self._forked:
                    self._streams[0].wait_stream(self._streams[lane])

    def stamp(self, tensor: Tensor) -> Stamp:
        self._notice_unseen()
        uses = self._uses_of(tensor.untyped_storage())
        return Stamp(self._unseen, uses.writes, uses.count)

    def spare(self, result: Tensor, nodes: tuple[int, ...]) -> None:
        """`nodes` made `result`, which nothing has used. If it is freed like that, they are not needed."""
        uses = self._uses_of(result.untyped_storage())
        self._spare.append((ref(result.untyped_storage()), uses, uses.count, nodes))

    def needless_nodes(self) -> set[int]:
        """After the capture."""
        unused = (nodes for alive, uses, count, nodes in self._spare if not alive() and uses.count == count)
        return {node for nodes in unused for node in nodes}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode() or is_higher_order(func):
            return func(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass turns the op into plain ones, which come back here
        kind = kind_of(func)
        if kind is OpKind.NO_KERNEL:
            return func(*args, **kwargs)
        stream = torch.cuda.current_stream(torch.cuda.current_device())
        if kind is OpKind.FOREIGN or stream.cuda_stream != self._main:
            self._unseen += 1
            return run_counting(func, args, kwargs)
        if func is CAST and self.on_cast is not None and _only_dtype(args[0], kwargs):
            return self.on_cast(args[0], kwargs["dtype"], lambda: self._op(func, kind, args, kwargs))
        if len(self._streams) > 1 and not kwargs and (parts := halves(func, args)):
            first, second = (self._op(func, kind, part, kwargs) for part in parts)
            return first[0], *second[1:]
        return self._op(func, kind, args, kwargs)

    def _op(self, func: Any, kind: OpKind, args: Any, kwargs: Any) -> Any:
        reads, writes = _tensors((*args, *kwargs.values())), list(written_by(func, args, kwargs))
        if kwargs.get("device", self.device if reads else None) not in (self.device, torch.device("cuda")):
            kind = OpKind.BARRIER
        reads = [] if kind is OpKind.ALLOCATES else reads
        return self._place(kind, reads, writes, lambda stream: run_counting(func, args, kwargs))

    def _place_compiled(
        self, stream: int, reads: list[Tensor], writes: list[Tensor], run: Callable[[int], object]
    ) -> object:
        if self._inside_op:
            return run(stream)
        with without_dispatch_modes():
            return self._place(OpKind.ANY_LANE, reads, writes, run)

    def _place(
        self, kind: OpKind, reads: list[Tensor], writes: list[Tensor], run: Callable[[int], Any]
    ) -> Any:
        self._notice_unseen()
        self.last_nodes = ()
        memory = [each.untyped_storage() for each in (*reads, *writes) if self._is_plain(each)]
        uses, plain = list(map(self._uses_of, memory)), len(memory) == len(reads) + len(writes)
        # An empty `out=` is given new memory.
        if kind is OpKind.BARRIER or self._in_a_row or not plain or not all(map(Tensor.numel, writes)):
            return self._after_all(reads, writes, run)
        read, written = uses[: len(reads)], uses[len(reads) :]
        size, after = sum(each.nbytes for each in reads), hazards(read, written)
        lane = self._lanes.choose(after, 1 if size > FILLS_THE_GPU_BYTES else _AMONG.get(kind, 1))
        before = self._lanes.wait(lane, after).nodes
        result, nodes = self._run_on(lane, before, run)
        if set(nodes) != set(before):
            self.last_nodes = nodes
        cost = 1 + (kind is OpKind.MATRIX) + size / _BYTES_PER_KERNEL if self.last_nodes else 0
        mark = self._lanes.ran(lane, nodes, cost)
        note(mark, read, written)
        self._note_results(mark, _tensors(result))
        self._hold(dict(zip(uses, memory, strict=True)))
        self._join()
        return result

    def _after_all(self, reads: list[Tensor], writes: list[Tensor], run: Callable[[int], Any]) -> Any:
        memory = [[t.untyped_storage() for t in each if self._is_plain(t)] for each in (reads, writes)]
        read, written = (list(map(self._uses_of, each)) for each in memory)
        result, _ = self._run_on(0, self._joined, run)
        note(self._barrier(), read, written)
        self._unseen += any(each.is_cuda and not self._is_plain(each) for each in (*reads, *writes))
        for uses, storage in zip(written, memory[1], strict=True):
            if not uses.address:
                uses.address, uses.owner = storage.data_ptr(), 0
        return result

    def _run_on(
        self, lane: int, before: tuple[int, ...], run: Callable[[int], Any]
    ) -> tuple[Any, tuple[int, ...]]:
        stream = self._streams[lane]
        if lane and lane not in self._forked:
            stream.wait_stream(self._streams[0])
            self._forked.add(lane)
        set_tail(stream.cuda_stream, before)
        self._inside_op = True
        try:
            if lane:
                torch.cuda.set_stream(stream)
            return run(stream.cuda_stream), tail_of(stream.cuda_stream)
        except BaseException:  # the step may catch it and go on
            with suppress(DriverError):  # it has broken the capture
                set_tail(self._main, tuple({*self._joined, *tail_of(stream.cuda_stream)}))
            raise
        finally:
            self._inside_op = False
            if lane:
                torch.cuda.set_stream(self._streams[0])

    def _note_results(self, mark: Mark, results: list[Tensor]) -> None:
        for storage in (each.untyped_storage() for each in results if self._is_plain(each)):
            if storage not in self._uses:
                self._uses[storage] = Uses(storage.data_ptr(), mark.lane, None, mark)

    def _hold(self, used: dict[Uses, UntypedStorage]) -> None:
        """Memory that another lane uses must not go back to its own before that has caught up."""
        lanes, held = self._lanes, self._held
        for uses, storage in used.items():
            self._notice_move(uses, storage)
        held.update(used)
        for uses in list(filter(lanes.may_reuse, held)):
            del held[uses]
        freed = [(uses, each.nbytes()) for uses, each in held.items() if storage_users(identity(each)) == 1]
        excess = sum(size for _, size in freed) - self._most_held
        for uses, size in freed:
            if excess > 0:
                lanes.wait(uses.owner, uses.all())
                excess -= size
                del held[uses]

    def _is_plain(self, tensor: Tensor) -> bool:
        """Memory that torch cannot resize is borrowed, as through DLPack, and may have another name too."""
        if tensor.layout != torch.strided or tensor.is_nested or is_wrapper(type(tensor)):
            return False
        return tensor.device == self.device and tensor.untyped_storage().resizable()

    def _uses_of(self, storage: UntypedStorage) -> Uses:
        if (uses := self._uses.get(storage)) is None:
            address = storage.data_ptr()
            is_older = bisect(self._older, address) % 2
            uses = self._uses[storage] = Uses(address, 0, None if is_older else self._lanes.tails[0])
        self._notice_move(uses, storage)
        return uses

    def _notice_move(self, uses: Uses, storage: UntypedStorage) -> None:
        """A resize frees memory that may still be in use, and takes more from any lane."""
        if uses.address != storage.data_ptr():
            uses.address, self._in_a_row = storage.data_ptr(), True
            self._unseen += 1

    def _notice_unseen(self) -> None:
        for uses, storage in self._held.items():
            self._notice_move(uses, storage)
        if set(tail_of(self._main)) != set(self._joined):
            self._unseen += 1
            self._barrier()

    def _barrier(self) -> Mark:
        self._joined = tail_of(self._main)
        return self._lanes.barrier(self._joined)

    def _join(self) -> None:
        set_tail(self._main, self._lanes.ends())
        self._joined = tail_of(self._main)


def _only_dtype(source: Tensor, kwargs: dict[str, Any]) -> bool:
    same = {"layout": torch.strided, "device": source.device, "memory_format": torch.preserve_format}
    others = {key: value for key, value in kwargs.items() if key not in ("dtype", "non_blocking")}
    return "dtype" in kwargs and all(not value or same.get(key) == value for key, value in others.items())
