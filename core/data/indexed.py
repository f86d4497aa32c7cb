"""Data with a length and an index. Its order depends on the seed and the epoch alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..graphs.pinned import PinnedPool
from .randomness import derived_seed, seed_all
from .source import Loading, Source, unchanged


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


class Tensors(_Indexed):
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
        at_once = self._loading.batch_size and getattr(self._samples, "__getitems__", None)
        samples = at_once(rows) if at_once else [self._samples[row] for row in rows]
        return self._loading.finished(self._loading.collate(samples))


class Samples(_Indexed):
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
                collate_fn=unchanged,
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
