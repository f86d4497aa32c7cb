"""The device work of one probe, in a form that two probes can be compared in."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ...graphs._torch import identity
from ...graphs.opaque import in_opaque
from ...graphs.undo import is_collective, storage_id, written_by
from ...purity._torch import plain_parts
from ...purity.leaves import leaves, tensors
from ...purity.places import Site
from ...purity.variables import show

_OPAQUE = "the optimizer's update"


class Operand(NamedTuple):
    """A device tensor. `memory` is a storage's id, or the serial number of one that the step made."""

    memory: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class FixedArgument(NamedTuple):
    """Anything else that an op is given. A graph keeps it as it was at the capture."""

    text: str
    exact: object


class Op(NamedTuple):
    name: str
    arguments: tuple[Operand | FixedArgument, ...]
    writes: tuple[int, ...]
    site: Site
    moment: int  # how many of the user's lines had run
    needed: bool  # even if nothing reads its result


class Difference(NamedTuple):
    """The first op in which two traces differ. `values` is set when only an argument does."""

    site: Site
    op: str
    moment: int  # in the later trace
    values: tuple[str, str] | None


class Trace:
    def __init__(self, is_host: Callable[[Tensor], bool]) -> None:
        self.ops: list[Op] = []
        self.read: set[int] = set()  # the older storages that any op was given
        self.fresh: dict[int, StorageWeakRef | Tensor] = {}  # holding these keeps their ids from being reused
        self._is_host = is_host
        self._views: dict[Operand, Site] = {}
        self._serials: dict[int, int] = {}

    def arguments(self, args: Any, kwargs: Any) -> tuple[Operand | FixedArgument, ...]:
        """Call before the op runs: it may change a host tensor or a shape."""
        return tuple(map(self._describe, leaves((args, kwargs))))

    def made(self, tensor: Tensor) -> None:
        strided = tensor.layout == torch.strided
        self.fresh[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage()) if strided else tensor

    def add(
        self, op: Any, call: Any, arguments: tuple[Any, ...], result: Any, site: Site, moment: int
    ) -> None:
        given = {one.memory for one in arguments if type(one) is Operand}
        writes = [storage_id(tensor) for tensor in written_by(op, *call) if not self._is_host(tensor)]
        outputs = [tensor for tensor in tensors(result) if not self._is_host(tensor)]
        for tensor in outputs:
            if storage_id(tensor) not in given:
                self.made(tensor)
                writes.append(storage_id(tensor))
        if outputs and not writes:  # a view: the ops that use it show all that matters
            for tensor in outputs:
                if (view := self._describe(tensor)) not in arguments and isinstance(view, Operand):
                    self._views.setdefault(view, site)
            return
        if in_opaque():
            self.ops.append(Op(_OPAQUE, arguments, tuple(writes), site, moment, True))
            return
        self.read |= given - self.fresh.keys()
        needed = torch.Tag.nondeterministic_seeded in op.tags or is_collective(op)
        self.ops.append(Op(str(op), arguments, tuple(writes), site, moment, needed))

    def add_launch(self, name: str, given: Any, site: Site, moment: int) -> None:
        """A Triton kernel, which may read and write any of its tensors."""
        arguments = self.arguments(given, {})
        self.read |= {one.memory for one in arguments if type(one) is Operand} - self.fresh.keys()
        self.ops.append(Op(name, arguments, (), site, moment, True))

    def finish(self, results: Iterable[Tensor], moment: int) -> None:
        """Drop the ops whose results reach neither `results` nor an older tensor, such as logging's."""
        kept = [self._describe(part) for tensor in results for part in plain_parts(tensor)]
        ending = tuple(one for one in kept if isinstance(one, Operand) and one.memory in self.fresh)
        last = self.ops[-1].site if self.ops else Site()
        ops, self.ops = [*self.ops, Op("the result", ending, (), last, moment, True)], []
        live: set[int] = set()
        for op in reversed(ops):
            if op.needed or any(memory in live or memory not in self.fresh for memory in op.writes):
                live.update(one.memory for one in op.arguments if type(one) is Operand)
                if op.name != _OPAQUE:
                    self.ops.append(op)
                elif self.ops[-1].name != _OPAQUE:  # that it runs matters; what it does is cgtop's affair
                    self.ops.append(op._replace(arguments=(), writes=()))
        self.ops.reverse()
        for op in self.ops:
            for memory in (*(one.memory for one in op.arguments if type(one) is Operand), *op.writes):
                if memory in self.fresh:
                    self._serials.setdefault(memory, len(self._serials))

    def difference(self, later: "Trace") -> Difference | None:
        for one, other in zip(self.ops, later.ops, strict=False):
            first, second = self._comparable(one), later._comparable(other)
            if one.name == other.name and first == second:
                continue
            if one.name != other.name or len(first) != len(second) or one.site.place != other.site.place:
                site = (one if one.moment < other.moment else other).site
                return Difference(site, other.name, other.moment, None)
            index = next(i for i, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1])
            argument = other.arguments[index]
            site = later._views.get(argument, other.site) if isinstance(argument, Operand) else other.site
            return Difference(site, other.name, other.moment, _contrast(first[index], second[index]))
        return None

    def _comparable(self, op: Op) -> list[Operand | FixedArgument]:
        serials = self._serials
        return [
            one._replace(memory=serials[one.memory])
            if type(one) is Operand and one.memory in serials
            else one
            for one in op.arguments
        ]

    def _describe(self, leaf: Any) -> Operand | FixedArgument:
        if isinstance(leaf, Tensor):
            if self._is_host(leaf):
                return FixedArgument(show(leaf), (leaf.shape, _checksum(leaf)))
            if leaf.layout != torch.strided or leaf.is_nested:
                return Operand(storage_id(leaf), 0, (), (), leaf.dtype)
            return Operand(storage_id(leaf), leaf.storage_offset(), leaf.shape, leaf.stride(), leaf.dtype)  # type: ignore[arg-type]
        if isinstance(leaf, torch.Generator):
            return FixedArgument("a generator", identity(leaf))
        if isinstance(leaf, (int, float, complex, str, torch.dtype)):
            return FixedArgument(show(leaf), repr(leaf))
        return FixedArgument(type(leaf).__name__, None)


def _checksum(tensor: Tensor) -> int:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
    return zlib.crc32(copy.flatten().view(torch.uint8).numpy().data)


def _contrast(one: Operand | FixedArgument, other: Operand | FixedArgument) -> tuple[str, str]:
    if isinstance(one, Operand) and isinstance(other, Operand):
        if one.shape != other.shape:
            return f"shape {list(one.shape)}", f"shape {list(other.shape)}"
        if one.memory == other.memory and one.offset != other.offset:
            return f"the part at offset {one.offset}", f"the part at offset {other.offset}"
        return "one tensor", "another"
    first, second = (side.text if isinstance(side, FixedArgument) else "a tensor" for side in (one, other))
    return (first, second) if first != second else (f"one {first}", "another")
