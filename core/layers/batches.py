"""What is known of the latest batches. The news of a lost step comes when the device is many steps on."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..graphs._torch import version
from ..graphs.nesting import Node, unflatten
from ..purity._torch import without_function_modes
from .values import Arrival, measurable, named_tensors

_SMALL = 1 << 20  # bytes. Keeping such a batch costs less than measuring it.
_ROOM, _HOST_ROOM = 64 << 20, 512 << 20  # bytes of batches that are kept
_MOST_SHARED = 128  # tensors in shared memory, each of which holds a file open
_SURVEY_EVERY = 64  # batches
_MOST_WAITING, _MOST_SUSPECTS = 4096, 16


# A dataset's tensors, with indices into them: [steps, micro-batches, samples].
Picks = Sequence[tuple[Sequence[Tensor], Tensor]]


class PackedRows(Protocol):
    node: Node

    def views(self, rows: Tensor) -> list[Tensor]: ...


class BadValue(NamedTuple):
    step: int
    field: str  # such as `batch[0]`
    position: tuple[int, ...]  # whole, or only the sample's
    value: float
    dtype: str
    row: int | None = None  # of the dataset


class _Floats(NamedTuple):
    name: str
    values: Tensor  # [steps, ...]: the batch's own, or each sample's largest magnitude
    rows: Tensor | None = None  # [steps, samples]: their indices in the dataset


class _Noted(NamedTuple):
    first: int
    last: int
    batch: Any  # as it was given, packed rows with their layout, or its fields


class _Packed(NamedTuple):
    rows: Tensor
    layout: PackedRows


class _Picked(NamedTuple):
    picks: Picks


class _Fields(list[_Floats]):
    pass


def _gathered(picks: Picks) -> Iterator[_Floats]:
    by_micro_batch = torch.cat([indices for _, indices in picks]).unbind(1)
    for number, rows in enumerate(by_micro_batch):
        name = "batch" if len(by_micro_batch) == 1 else f"batches[{number}]"
        for at, tensor in enumerate(picks[0][0]):
            if measurable(tensor) is not None:
                values = tensor.detach().index_select(0, rows.flatten()).unflatten(0, rows.shape)
                yield _Floats(f"{name}[{at}]", values, rows)


def _fields(batch: Any) -> _Fields:
    if isinstance(batch, _Picked):
        return _Fields(_gathered(batch.picks))
    if isinstance(batch, _Fields):
        return batch
    if isinstance(batch, _Packed):
        micro = unflatten(batch.layout.node, batch.layout.views(batch.rows))
        named = named_tensors(micro[0], "batch") if len(micro) == 1 else named_tensors(micro, "batches")
    else:
        named = (
            (name, each.detach()[None])
            for name, each in named_tensors(batch, "batch")
            if measurable(each) is each
        )
    return _Fields(_Floats(name, each) for name, each in named if measurable(each) is not None)


def _reduced(fields: _Fields) -> _Fields:
    def by_sample(values: Tensor) -> Tensor:
        if values.dim() < 3:
            return values.clone()
        return torch.linalg.vector_norm(values, math.inf, dim=tuple(range(2, values.dim())))

    return _Fields(_Floats(name, by_sample(values)) for name, values, _ in fields)


class BatchLog:
    def __init__(self) -> None:
        self.enabled = False
        self.steps_an_epoch: int | None = None  # if the driver knows
        self.may_come_early = False  # a loader may be a batch ahead of the steps
        self.staged: Tensor | None = None  # in one of the two buffers that the engine fills by turns
        self._waiting: deque[_Noted] = deque(maxlen=_MOST_WAITING)  # for their rows
        self._suspects: deque[_Noted] = deque(maxlen=_MOST_SUSPECTS)
        self._sound: deque[_Noted] = deque(maxlen=2)  # the latest
        self._count = self._room = 0
        self._refilled = False
        self._versions: dict[int, int] = {}  # by address
        self._last_surveyed: list[Tensor] = []
        self._has_floats: dict[PackedRows, bool] = {}

    def note(self, step: int, batch: object) -> None:
        """Before the step runs. A step may have several."""
        if self.enabled:
            self._count += 1
            if len(self._waiting) >= self._room or not self._count % _SURVEY_EVERY:
                batch = self._surveyed(batch)
            self._waiting.append(_Noted(step, step, batch))

    def note_rows(
        self, first: int, rows: Tensor | list[list[Tensor]], layout: PackedRows, picks: Picks
    ) -> None:
        """The batches of `first` and the steps after it, in a buffer that will be filled again."""
        if not self.enabled:
            return
        if not isinstance(rows, Tensor):  # one step's own tensors
            micro = unflatten(layout.node, rows[0])
            self.note(first, micro[0] if len(micro) == 1 else micro)
            return
        count, self.staged = rows.shape[0], rows
        if picks and sum([indices.shape[0] for _, indices in picks]) == count:  # they can be had again
            self._waiting.append(_Noted(first, first + count - 1, _Picked(picks)))
            return
        if (has_floats := self._has_floats.get(layout)) is None:
            has_floats = any(each.is_floating_point() for each in layout.views(rows))
            if len(self._has_floats) < _MOST_WAITING:
                self._has_floats[layout] = has_floats
        if has_floats:
            small = rows.nbytes <= _SMALL
            batch = _Packed(rows.clone(), layout) if small else _reduced(_fields(_Packed(rows, layout)))
            self._waiting.append(_Noted(first, first + count - 1, batch))

    def published(self, last: int, lost: Iterable[int]) -> None:
        """The rows up to step `last` have come. The first lost batches stay, with the two before."""
        waiting, suspects = self._waiting, self._suspects
        for step in lost:
            while waiting and waiting[0].last < step:
                self._sound.append(waiting.popleft())
            if suspects and step - suspects[-1].last > _MOST_SUSPECTS * 2:
                suspects.clear()
            for noted in (*self._sound, *waiting):
                if noted.first > step or len(suspects) == _MOST_SUSPECTS:
                    break
                if noted.last >= step - 2 and all(noted is not each for each in suspects):
                    suspects.append(noted)
        while waiting and waiting[0].last <= last:
            self._sound.append(waiting.popleft())

    def bad_value(self, first: int, last: int, limit: float) -> BadValue | None:
        """The first in those steps that is not finite, or is beyond `limit`. This waits for the device."""
        with without_function_modes():
            noted = [each for each in self._suspects if each.last >= first - 2 and each.first <= last]
            found = [
                bad
                for each in noted
                for field in _fields(each.batch)
                for step in range(max(each.first, first - 2), min(each.last, last) + 1)
                if (bad := _bad_value(field, step, step - each.first, limit))
            ]
        found.sort(key=lambda each: each.step)
        if self.may_come_early and {each.step for each in found if each.step <= first} == {first - 1}:
            return found[0]._replace(step=first)
        # What a sound step before had too is a mask, or stands for a missing label.
        usual = {each.field for each in found if each.step < first}
        compared = any(each.first < first for each in noted)
        found = [each for each in found if each.field not in usual and (compared or math.isnan(each.value))]
        return found[0] if found else None

    def forget(self) -> None:
        self._suspects.clear()

    def close(self) -> None:
        for noted in (self._waiting, self._suspects, self._sound):
            noted.clear()
        self._last_surveyed, self.staged = [], None

    def _surveyed(self, batch: object) -> _Fields:
        """Batches are kept as they are while there is room, unless their tensors are filled anew."""
        with without_function_modes():
            fields = _fields(batch)
            tensors = [each.values for each in fields if not each.values.is_inference()]
            versions, before = {each.data_ptr(): version(each) for each in tensors}, self._versions
            self._refilled |= any(before.get(address, now) != now for address, now in versions.items())
            self._versions, self._last_surveyed = versions, tensors  # so that no other gets their memory
            size = sum(each.nbytes * (1 if each.is_cpu else _HOST_ROOM // _ROOM) for each in tensors)
            self._room = 0 if self._refilled or self._count == 1 else _HOST_ROOM // max(size, 1)
            if any(each.is_cpu and each.is_shared() for each in tensors):
                self._room = min(self._room, _MOST_SHARED // len(list(named_tensors(batch))))
            return fields if len(self._waiting) < self._room else _reduced(fields)


def _bad_value(field: _Floats, step: int, at: int, limit: float) -> BadValue | None:
    values = field.values[at]
    flat = values.reshape(-1).float()
    bad = ~(flat.abs() <= limit)
    place = bad.to(torch.uint8).argmax()
    is_bad, index, value = Arrival([bad.any(), place, flat.gather(0, place[None])[0]]).values().tolist()
    if not is_bad:
        return None
    position = tuple(
        int(each) for each in torch.unravel_index(torch.tensor(int(index), device="cpu"), values.shape)
    )
    row = None if field.rows is None else int(Arrival([field.rows[at, position[0]]]).values()[0])
    return BadValue(step, field.name, position, value, str(values.dtype).removeprefix("torch."), row)
