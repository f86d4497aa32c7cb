"""The user's data as epochs of batches: shuffled, collated, padded, sharded, and resumable midway."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from ..config.schema import Pad
from ..stepping.pinned import PinnedPool
from .padding import collate_ragged, padded
from .randomness import derived_seed, seed_all


@dataclass(frozen=True)
class Loading:
    batch_size: int | None = None  # for each rank; None: the data holds ready batches
    shuffle: bool = False
    num_workers: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None
    drop_last: bool = False
    pad: Pad | None = None
    seed: int = 0
    rank: int = 0
    ranks: int = 1

    def collate(self, samples: list[Any]) -> Any:
        if self.batch_size is None:
            return samples[0] if self.collate_fn is None else self.collate_fn(samples[0])
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        return default_collate(samples) if self.pad is None else collate_ragged(samples, self.pad)

    def finished(self, batch: Any) -> Any:
        return batch if self.pad is None else padded(batch, self.pad)


class Source:
    """Call `open`, then `next` until it raises StopIteration."""

    runs_user_code = True  # so it may draw from the global generators
    repeats = True  # False: an iterator that can be read only once
    replays_to_skip = False  # `open` reads the skipped batches, which needs the epoch's first RNG state
    full_batches: int | None = None  # in an epoch, if known
    batches: int | None = None  # the short one too

    def open(self, epoch: int, skip: int = 0) -> None:
        raise NotImplementedError

    def __next__(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self

    def indices(self, most: int, multiple: int) -> tuple[Sequence[Tensor], Tensor] | None:
        """Take many full batches at once, as tensors and [batches, batch size] indices into them."""
        return None

    def close(self) -> None:
        pass


class _Indexed(Source):
    """The ranks split each joint batch. Of a short last one, they drop what they cannot share equally."""

    def __init__(self, size: int, loading: Loading) -> None:
        self._size, self._loading = size, loading
        self._joint = (loading.batch_size or 1) * loading.ranks
        self.full_batches = size // self._joint
        self._tail = 0 if loading.drop_last else size % self._joint // loading.ranks
        self.batches = self.full_batches + bool(self._tail)

    def _order(self, epoch: int) -> tuple[Tensor, list[Tensor]]:
        """This rank's full batches, and its short one if there is one."""
        loading, whole = self._loading, self._size // self._joint
        if loading.shuffle:
            generator = torch.Generator().manual_seed(derived_seed(loading.seed, epoch))
            order = torch.randperm(self._size, generator=generator)
        else:
            order = torch.arange(self._size)
        full = order[: whole * self._joint].view(whole, loading.ranks, loading.batch_size or 1)[
            :, loading.rank
        ]
        start = whole * self._joint + loading.rank * self._tail
        return full, [order[start : start + self._tail]] if self._tail else []


class _Tensors(_Indexed):
    runs_user_code = False

    def __init__(self, tensors: Sequence[Tensor], loading: Loading) -> None:
        super().__init__(len(tensors[0]), loading)
        self._tensors, self._pinned = tensors, PinnedPool()

    def open(self, epoch: int, skip: int = 0) -> None:
        self._full, self._short = self._order(epoch)
        if self._tensors[0].is_cuda:
            self._full, *self._short = map(self._on_device, (self._full, *self._short))
        self._at = skip

    def __next__(self) -> Any:
        if self._at >= len(self._full) + len(self._short):
            raise StopIteration
        rows = self._full[self._at] if self._at < len(self._full) else self._short[0]
        self._at += 1
        return [tensor.index_select(0, rows) for tensor in self._tensors]

    def _on_device(self, rows: Tensor) -> Tensor:
        copy = torch.empty(rows.shape, dtype=rows.dtype, device=self._tensors[0].device)
        if rows.numel():
            self._pinned.upload(rows, copy)
        return copy

    def indices(self, most: int, multiple: int) -> tuple[Sequence[Tensor], Tensor] | None:
        count = min(most, len(self._full) - self._at) // multiple * multiple
        if count <= 0:
            return None
        self._at += count
        return self._tensors, self._full[self._at - count : self._at]


class _Collated(Dataset[Any]):
    def __init__(self, samples: Any, loading: Loading) -> None:
        self._samples, self._loading = samples, loading

    def __getitem__(self, order: tuple[int, int, list[int]]) -> Any:
        epoch, number, rows = order
        if get_worker_info() is not None:  # so that a batch does not depend on what its worker did before
            seed_all(derived_seed(self._loading.seed, epoch, number, self._loading.rank))
        return self._loading.finished(self._loading.collate([self._samples[row] for row in rows]))


def _same(batch: Any) -> Any:
    return batch


class _Samples(_Indexed):
    def __init__(self, samples: Any, loading: Loading) -> None:
        super().__init__(len(samples), loading)
        self.runs_user_code = type(samples) not in (list, tuple) or loading.collate_fn is not None
        self._dataset = _Collated(samples, loading)
        self._orders: list[tuple[int, int, list[int]]] = []
        self._batches: Iterator[Any] = iter(())
        self._loader: DataLoader[Any] | None = None
        if loading.num_workers:
            self._loader = DataLoader(
                self._dataset,
                batch_size=None,
                sampler=self._orders,
                num_workers=loading.num_workers,
                collate_fn=_same,
                generator=torch.Generator(),
                persistent_workers=True,
            )

    def open(self, epoch: int, skip: int = 0) -> None:
        full, short = self._order(epoch)
        rows = full.tolist() + [each.tolist() for each in short]
        self._orders[:] = [(epoch, number, rows[number]) for number in range(skip, len(rows))]
        self._batches = (
            map(self._dataset.__getitem__, self._orders) if self._loader is None else iter(self._loader)
        )

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        self._loader, self._batches = None, iter(())  # the workers end with their last reference


class _Stream(Source):
    """Every rank reads all of it, and keeps its own batch of each round."""

    replays_to_skip = True

    def __init__(
        self, data: Iterable[Any], again: Callable[[], Iterable[Any]] | None, loading: Loading
    ) -> None:
        self._data: Iterable[Any] | None = data
        self._batches: Iterator[Any] = iter(())
        self._again, self._loading = again if isinstance(data, Iterator) else None, loading
        self.repeats = again is not None or not isinstance(data, Iterator)
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            self.batches = self.full_batches = len(data) // loading.ranks

    def open(self, epoch: int, skip: int = 0) -> None:
        data, loading = self._data, self._loading
        if self._again is not None:
            data, self._data = self._again() if data is None else data, None
        assert data is not None
        if isinstance(data, IterableDataset) and loading.num_workers:
            generator = torch.Generator().manual_seed(derived_seed(loading.seed, epoch))
            data = DataLoader(
                data, None, num_workers=loading.num_workers, collate_fn=_same, generator=generator
            )
        groups = _groups(iter(data), loading.batch_size or 1, keep_short=not loading.drop_last)
        rounds = _groups(groups, loading.ranks, keep_short=False)
        self._batches = (loading.finished(loading.collate(each[loading.rank])) for each in rounds)
        for _ in islice(self._batches, skip):
            pass

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        self._batches = iter(())


def _groups(items: Iterator[Any], size: int, *, keep_short: bool) -> Iterator[list[Any]]:
    groups = iter(lambda: list(islice(items, size)), [])
    return (group for group in groups if keep_short or len(group) == size)


def _only_tensors(data: object) -> bool:
    if not isinstance(data, TensorDataset) or type(data).__getitem__ is not TensorDataset.__getitem__:
        return False
    return len({tensor.device for tensor in data.tensors}) == 1 and len(data) == len(data.tensors[0])


def _is_indexed(data: object) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, IterableDataset | DataLoader)


def source_of(data: Any, loading: Loading, again: Callable[[], Iterable[Any]] | None = None) -> Source:
    """`again` makes `data` anew, for an iterator that has run out."""
    if loading.batch_size and not (loading.collate_fn or loading.pad) and _only_tensors(data):
        return _Tensors(data.tensors, loading)
    # Ready batches that can be iterated are iterated: `__iter__` may shuffle, where indexing would not.
    own_order = loading.batch_size is None and not loading.shuffle and hasattr(data, "__iter__")
    if _is_indexed(data) and (type(data) in (list, tuple) or not own_order):
        return _Samples(data, loading)
    if not isinstance(data, Iterable):
        raise TypeError(f"the data must be a Dataset or an iterable of batches, not a {type(data).__name__}")
    if loading.shuffle:
        raise TypeError(
            f"`shuffle` needs data with a length and an index, which a {type(data).__name__} lacks"
        )
    return _Stream(data, again, loading)
