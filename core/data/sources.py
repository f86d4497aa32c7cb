"""The right Source for whatever the user's data is."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ..system.forks import freeze_in_forks
from .indexed import Samples, Tensors
from .source import Loading, Source
from .stream import Stream


def _only_tensors(data: object) -> bool:
    if not isinstance(data, TensorDataset) or type(data).__getitem__ is not TensorDataset.__getitem__:
        return False
    plain = all(type(each) is Tensor and not each.requires_grad for each in data.tensors)
    if not plain or hasattr(data, "__getitems__"):
        return False
    return len({tensor.device for tensor in data.tensors}) == 1 and len(data) == len(data.tensors[0])


def _is_indexed(data: object) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, IterableDataset | DataLoader)


def source_of(data: Any, loading: Loading, again: Callable[[], Iterable[Any]] | None = None) -> Source:
    """`again` makes `data` anew, for an iterator that has run out."""
    freeze_in_forks()
    if loading.batch_size and not (loading.collate_fn or loading.pad) and _only_tensors(data):
        return Tensors(data.tensors, loading)
    # Ready batches that can be iterated are iterated: `__iter__` may shuffle, where indexing would not.
    own_order = loading.batch_size is None and not loading.shuffle and hasattr(data, "__iter__")
    if _is_indexed(data) and (type(data) in (list, tuple) or not own_order):
        return Samples(data, loading)
    if not isinstance(data, Iterable):
        raise TypeError(f"the data must be a Dataset or an iterable of batches, not a {type(data).__name__}")
    if loading.shuffle:
        raise TypeError(
            f"`shuffle` needs data with a length and an index, which a {type(data).__name__} lacks"
        )
    return Stream(data, again, loading)
