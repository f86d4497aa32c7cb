"""What the feeder asks of any data: epochs of batches, sharded, and resumable midway."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ..config.schema import Pad
from .padding import collate_ragged, padded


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
    is_scripted = False  # one piece of code runs on from batch to batch, and may steer the model
    repeats = True  # False: an iterator that can be read only once
    full_batches: int | None = None  # in an epoch, if known
    batches: int | None = None  # the short one too

    def open(self, epoch: int, skip: int = 0) -> None:
        raise NotImplementedError

    def bookmark(self, device: torch.device) -> Any:
        """Just before `open`: what must be put back for it to give the same epoch again."""
        return None

    def rewind(self, bookmark: Any, epoch: int, device: torch.device) -> None:
        """May change the global generators."""

    def __next__(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self

    def indices(self, most: int, multiple: int) -> tuple[Sequence[Tensor], Tensor] | None:
        """Take many full batches at once, as tensors and [batches, batch size] indices into them."""
        return None

    def close(self) -> None:
        pass


def unchanged(batch: Any) -> Any:
    """As a DataLoader's `collate_fn`."""
    return batch
