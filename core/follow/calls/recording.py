"""Recordings: a tree of torch calls. Each path from its root is a stretch that can be one graph."""

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...doctor.rules import Verdict
from .arguments import Template, filled
from .changing_numbers import Formula
from .context import AUTOCAST, GRAD, Context
from .draws import Draw
from .handles import TensorLayout

# A tensor in a stretch: n from 0 up is the nth that its calls made, and ~n the nth that came from outside.
Source = int

_MADE = attrgetter("made")


@dataclass(frozen=True)
class Outside:
    """What a tensor from outside the stretch must be like."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Outside":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_leaf)


@dataclass(eq=False)
class RecordedCall:
    """The root has no call. The counts include this call's."""

    parent: "RecordedCall | None" = None
    func: Any = None
    template: Template = Template(tuple)  # noqa: RUF009 (immutable); of (args, kwargs)
    context: Context = (False, False, False, 0, False)
    clears: int = 0  # how often autocast has dropped its casts since the stretch began
    sources: tuple[Source, ...] = ()
    numbers: tuple[Any, ...] = ()
    new_outside: tuple[Outside, ...] = ()
    default_device: torch.device | None = None  # at the time, for a call with no tensor to take one from

    returns: Template = Template(type(None))  # noqa: RUF009
    results: tuple[Source, ...] = ()
    layouts: tuple[TensorLayout, ...] = ()  # of the results that are new
    memories: tuple[Source, ...] = ()  # likewise: whose memory each is in
    writes: dict[Source, int] = field(default_factory=dict)  # with how far each version counts up
    cast: tuple[Source, ...] = ()  # those that it has used only through a cast
    draw: Draw = 0
    ops: int = 0
    formula: Formula | None = None  # its one number is an input of the graph
    hides_requires_grad: bool = False  # here or earlier, a write gave an older tensor a history
    has_met_weights: bool = False  # here or earlier, a parameter or a tensor with a history was used

    made: int = 0
    outside: int = 0
    depth: int = 0
    held: int = 0  # bytes in the tensors from outside that are no weights
    eager_ops: int = 0  # with about two more for each that learns, in its backward
    written_outside: frozenset[int] = frozenset()

    children: dict[Any, list["RecordedCall"]] = field(default_factory=dict)  # by function, the latest first
    refused: dict[Hashable, Verdict] = field(default_factory=dict)  # next calls that no graph can hold
    ends_before: tuple[Any, ...] = ()  # functions whose calls here begin a recording that paths share
    test: Any = None  # whether a call is this one; the root has none
    handles: list[Tensor] = field(default_factory=list)
    skips: dict[Hashable, Any] = field(default_factory=dict)  # over the sealed modules that are called next

    # Of the stretch that ends here.
    unseen_next: Any = None  # the cause, if what follows is out of the follower's sight
    listens: int = 0  # for how many more visits to look out for that
    eager_for: Any = None  # why a graph would not give plain PyTorch's result
    may_be_lonely: bool = True
    lonely_visits: int = 0
    indirect: int = 0  # backwards in a row that went through autograd
    drops: dict[Hashable, list[list[int]]] = field(default_factory=dict)  # by the results that are kept
    plans: dict[Hashable, Any] = field(default_factory=dict)
    memory_seen: list[tuple[Any, int]] = field(default_factory=list)  # of the tensors from outside
    uses: Any = None
    _path: "list[RecordedCall] | None" = None

    @property
    def shape_key(self) -> Hashable:
        """Equal for siblings that differ only in their numbers."""
        return self.template, self.context, self.clears, self.sources, self.new_outside

    @property
    def learns(self) -> bool:
        return self.context[GRAD] and any(layout.requires_grad for layout in self.layouts)

    @property
    def caches_casts(self) -> bool:
        return bool(self.context[AUTOCAST] and self.context[AUTOCAST][1])

    def path(self) -> "list[RecordedCall]":
        if self._path is None:
            self._path, call = [], self
            while call.parent is not None:
                self._path.append(call)
                call = call.parent
            self._path.reverse()
        return self._path

    def maker(self, slot: int) -> "RecordedCall":
        path = self.path()
        return path[bisect_right(path, slot, key=_MADE)]

    def place_of(self, slot: int) -> "tuple[RecordedCall, int]":
        """The call that makes it, and its place among that call's layouts and handles."""
        call = self.maker(slot)
        return call, slot - call.made + len(call.layouts)

    def memory_of(self, source: Source) -> Source:
        if source < 0:
            return source
        call = self
        while source < call.made - len(call.layouts):  # no `path`: this is asked of every call being recorded
            assert call.parent is not None
            call = call.parent
        return call.memories[source - call.made]

    def arguments(self, tensors: list[Tensor], number: Any, device: torch.device) -> Any:
        """(args, kwargs). `number` is that of a call with a formula."""
        args, kwargs = filled(self.template, iter(tensors), iter((number,) if self.formula else self.numbers))
        if self.default_device is not None and kwargs.get("device") is None:
            kwargs["device"] = device
        return args, kwargs
