"""A jump over the recorded calls of one pure module, in place of its Python."""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graphs.nesting import Node, constants, containers_in, flatten, unflatten
from ...purity.sealing import Guard
from ..calls.arguments import tensors_of
from ..calls.handles import Handle
from ..calls.matching import MISS, PLAIN
from ..calls.recording import RecordedCall, Source
from ..calls.stretch import Stretch, ViewCall

FEWEST_CALLS = 7  # fewer take less time than the guard

_ATOMS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))


class Unskippable(Exception):
    pass


def signature_of(tensors: Sequence[Tensor], node: Node) -> Hashable | None:
    """All that a pure module can learn of its arguments without a read. Call it with function modes off."""
    if any(type(each) not in _ATOMS for each in constants(node)) or any(map(vars, tensors)):
        return None
    kinds = [Tensor if type(each) is Handle else type(each) for each in tensors]
    if not PLAIN.issuperset(kinds):
        return None
    ids = list(map(id, tensors))
    layouts = [(each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in tensors]
    floats = [each.hex() for each in constants(node) if type(each) is float]  # 0.0 equals -0.0
    return node, *kinds, *layouts, *map(ids.index, ids), *floats


class Outset(NamedTuple):
    """The stretch as it was when the module was called."""

    call: RecordedCall
    clears: int
    numbers: int
    sources: list[Source | None]  # of the arguments; None for one that the stretch had not met

    @classmethod
    def of(cls, stretch: Stretch, tensors: Sequence[Tensor]) -> "Outset":
        return cls(stretch.call, stretch.clears, len(stretch.numbers), [_source(stretch, t) for t in tensors])


class Skip:
    """Made at the end of a call whose torch calls all matched. Use it with function modes off.

    A tensor that is no handle is either one of the guard's, or has a place in a table: the arguments, and
    then the results of the views that ran at once.
    """

    def __init__(
        self,
        stretch: Stretch,
        entry: Outset,
        guard: Guard,
        given: tuple[Any, Sequence[Tensor]],
        views: Sequence[ViewCall],
        result: Any,
    ) -> None:
        self.end, self._entry, self.taken = stretch.call, entry, 0
        calls, (arguments, tensors) = self.end.path()[entry.call.depth :], given
        self._guarded = set(map(id, guard.tensors))
        if len(calls) < FEWEST_CALLS or not self._guarded.isdisjoint(map(id, tensors)):
            raise Unskippable
        self._on_cpu = stretch.device.type == "cpu"
        self._leaves = [each.is_leaf for each in tensors]
        places = {id(each): at for at, each in enumerate(tensors)}
        size, self._views = len(tensors), []
        for func, args, kwargs, made in views:
            (base, *others), node = flatten((args, kwargs))
            if others or base.requires_grad:
                raise Unskippable
            self._views.append((func, node, self._find(base, places)))
            made = tensors_of(made)
            places |= {id(each): at for at, each in enumerate(made, size) if id(each) not in self._guarded}
            size += len(made)

        self._new = [self._find(each, places) for each in stretch.outside[entry.call.outside :]]
        self._from_table = [(at, each) for at, each in enumerate(self._new) if type(each) is int]
        used = {
            source
            for call in calls
            for source in call.sources
            if -entry.call.outside <= source < entry.call.made
        }
        self._met = [
            (~source, stretch.outside[~source]) for source in used - set(entry.sources) if source < 0
        ]
        if len(self._met) < len(used - set(entry.sources)) or any(
            id(each) not in self._guarded for _, each in self._met
        ):
            raise Unskippable
        draws = [call.draw for call in calls if call.draw]
        self._draw = reduce(add, draws) if draws else 0
        self._numbers, self._clears = stretch.numbers[entry.numbers :], stretch.clears
        self.drops_casts = self._clears != entry.clears
        self._plan_result(stretch, guard, arguments, result, places)

    def take(self, stretch: Stretch, tensors: list[Tensor]) -> Any:
        """The module's result, or MISS with nothing changed."""
        end, entry, outside = self.end, self._entry, stretch.outside
        if end.listens or end.unseen_next is not None or stretch.clears != entry.clears:
            return MISS
        if not self._fit(stretch, tensors):
            return MISS
        for at, each in self._met:
            if outside[at] is not each:
                return MISS
        table = list(tensors)
        for func, node, base in self._views:
            args, kwargs = unflatten(node, [table[base] if type(base) is int else base])
            table += tensors_of(func(*args, **kwargs))
        new = self._new.copy()
        for at, place in self._from_table:
            new[at] = table[place]
        ids = set(map(id, new))
        if len(ids) < len(new) or not stretch.known.isdisjoint(ids):
            return MISS
        if self._on_cpu and not all(map(torch.UntypedStorage.resizable, map(Tensor.untyped_storage, new))):
            return MISS
        if self._draw and not stretch.draws.take(self._draw):
            return MISS
        outside += new
        stretch.known |= ids
        stretch.numbers += self._numbers
        for slot, maker, index in self._made:
            table.append(stretch.handles.setdefault(slot, maker.handles[index]))
        if self.drops_casts:
            torch.clear_autocast_cache()
        stretch.call, stretch.clears = end, self._clears
        self.taken += 1
        return unflatten(self._result, [table[each] if type(each) is int else each for each in self._results])

    def _fit(self, stretch: Stretch, tensors: list[Tensor]) -> bool:
        for tensor, source, leaf in zip(tensors, self._entry.sources, self._leaves, strict=True):
            if source is None:
                met = id(tensor) in stretch.known or id(tensor) in self._guarded
                if met or type(tensor) is Handle or tensor.is_leaf != leaf:
                    return False
            elif tensor is not (stretch.handles.get(source) if source >= 0 else stretch.outside[~source]):
                return False
        return True

    def _find(self, tensor: Tensor, places: Mapping[int, int]) -> Any:
        if id(tensor) not in places and id(tensor) not in self._guarded:
            raise Unskippable
        return places.get(id(tensor), tensor)

    def _plan_result(
        self, stretch: Stretch, guard: Guard, arguments: Any, result: Any, places: dict[int, int]
    ) -> None:
        leaves, self._result = flatten(result)
        if any(type(each) not in _ATOMS for each in constants(self._result)):
            raise Unskippable
        own = list(containers_in(result))
        shared = set(map(id, containers_in(arguments))) | guard.reached
        if (
            any(map(vars, leaves))
            or len(set(map(id, own)) - shared) < len(own)
            or list(map(_form, own)) != list(map(_form, containers_in(unflatten(self._result, leaves))))
        ):
            raise Unskippable
        slots = {stretch.slot_of(each) for each in leaves}
        made = [slot for slot in stretch.live() if slot >= self._entry.call.made]
        if not slots.issuperset(made):
            raise Unskippable
        self._made = [(slot, *self.end.place_of(slot)) for slot in made]
        # These come last in the table.
        places |= {id(stretch.handles[slot]): at - len(made) for at, slot in enumerate(made)}
        self._results = [self._find(each, places) for each in leaves]


def _source(stretch: Stretch, tensor: Tensor) -> Source | None:
    if id(tensor) in stretch.known:
        return ~next(at for at, each in enumerate(stretch.outside) if each is tensor)
    return stretch.slot_of(tensor)


def _form(container: Any) -> Hashable:
    attributes = getattr(container, "__dict__", {})
    return type(container), *(
        (name, type(each), flatten(each)[1]) for name, each in sorted(attributes.items())
    )
