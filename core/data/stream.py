"""Data that can only be iterated: a DataLoader, a generator, an IterableDataset."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..graphs.nesting import own_copy
from . import randomness
from .source import Loading, Source, unchanged

_HOST = torch.device("cpu")


class Stream(Source):
    """Every rank reads all of it and keeps its own batch of each round, unless its sampler shards it."""

    def __init__(
        self, data: Iterable[Any], again: Callable[[], Iterable[Any]] | None, loading: Loading
    ) -> None:
        self._data: Iterable[Any] | None = data
        self._batches: Iterator[Any] = iter(())
        self._again, self._loading = again if isinstance(data, Iterator) else None, loading
        self.repeats = again is not None or not isinstance(data, Iterator)
        in_workers = isinstance(data, IterableDataset) and loading.num_workers
        self.is_scripted = not (isinstance(data, DataLoader) or in_workers)
        self._samplers = _samplers(data)
        sharded = any(isinstance(each, DistributedSampler) for each in self._samplers)
        self._rank, self._ranks = (0, 1) if sharded else (loading.rank, loading.ranks)
        self._shared_rng: dict[str, Any] | None = None
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            self.batches = len(data) // self._ranks

    def open(self, epoch: int, skip: int = 0) -> None:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        self._shared_rng = None
        self._batches = self._own_batches(epoch)
        for _ in islice(self._batches, skip):
            pass

    def bookmark(self, device: torch.device) -> Any:
        own = [generator.get_state() for generator in self._generators()]
        return {"global": randomness.get_states(device), "own": own}

    def rewind(self, bookmark: Any, epoch: int, device: torch.device) -> None:
        if epoch and isinstance(self._data, DataLoader) and self._data.persistent_workers:
            iter(self._data)  # only the first epoch draws a seed for the workers
        randomness.set_states(bookmark["global"], device)
        for generator, state in zip(self._generators(), bookmark["own"], strict=False):
            generator.set_state(state)

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        self._batches = iter(())

    def _own_batches(self, epoch: int) -> Iterator[Any]:
        loading, size = self._loading, self._loading.batch_size or 1
        with self._alike_on_all_ranks(epoch):
            items = iter(self._iterable(epoch))
        while True:
            own: list[Any] = []
            with self._alike_on_all_ranks(epoch):
                for rank in range(self._ranks):
                    group = list(islice(items, size))
                    if not group or (loading.drop_last and len(group) < size):
                        return
                    if rank == self._rank:  # a generator may refill the tensors that it gave
                        own = group if rank == self._ranks - 1 else own_copy(group)
            yield loading.finished(loading.collate(own))

    def _iterable(self, epoch: int) -> Iterable[Any]:
        data, workers = self._data, self._loading.num_workers
        if self._again is not None:
            data, self._data = self._again() if data is None else data, None
        assert data is not None
        if isinstance(data, IterableDataset) and workers:
            generator = torch.Generator().manual_seed(randomness.derived_seed(self._loading.seed, epoch))
            return DataLoader(data, None, num_workers=workers, collate_fn=unchanged, generator=generator)
        return data

    def _alike_on_all_ranks(self, epoch: int) -> AbstractContextManager[None]:
        return nullcontext() if self._ranks == 1 else self._with_shared_rng(epoch)

    @contextmanager
    def _with_shared_rng(self, epoch: int) -> Iterator[None]:
        """Taking turns splits the data only if every rank sees the same order."""
        own = randomness.get_states(_HOST)
        if self._shared_rng is None:
            randomness.seed_host(randomness.derived_seed(self._loading.seed, epoch))
        else:
            randomness.set_states(self._shared_rng, _HOST)
        try:
            yield
        finally:
            self._shared_rng = randomness.get_states(_HOST)
            randomness.set_states(own, _HOST)

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in (self._data, *self._samplers))
        return [each for each in found if isinstance(each, torch.Generator)]


def _samplers(data: object) -> list[Any]:
    if not isinstance(data, DataLoader):
        return []
    return [data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None)]
