"""A config's data, as a Trainer takes it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from ...config.errors import ConfigError
from ...config.objects import build
from ...config.schema import Data
from ...data import randomness
from ...data.source import Loading, Source
from ...stepping.failure import TrainingError
from ...stepping.peers import Peers
from ..building import as_source, build_loading

_END = object()


class Epochs:
    """A Source as a loader that resumes in the middle of an epoch, where a DataLoader starts it again."""

    def __init__(self, source: Source, trainer: Any | None) -> None:
        """Without `trainer` every pass is the same one, as validation's are."""
        self.source, self._trainer = source, trainer
        self._resumed: dict[str, Any] | None = None
        self._epoch, self._bookmark = 0, None

    def __len__(self) -> int:
        if self.source.batches is None:
            raise NotImplementedError  # how Lightning's own loaders say that they have no length
        return self.source.batches

    def __iter__(self) -> Iterator[Any]:
        empty = not self._open()
        while (batch := next(self.source, _END)) is not _END:
            empty = False
            yield batch
        if empty:  # Lightning would go from one empty epoch to the next for ever
            raise TrainingError("The data has no batches.")

    def state_dict(self) -> dict[str, Any]:
        assert self._trainer is not None
        if self._trainer.is_last_batch:
            return {"epoch": self._epoch + 1, "batches": 0, "bookmark": None}
        taken = self._trainer.fit_loop.epoch_loop.batch_idx + 1
        return {"epoch": self._epoch, "batches": taken, "bookmark": self._bookmark}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state

    def _open(self) -> int:
        """Gives the number of batches that an earlier process has trained on."""
        if self._trainer is None:
            self.source.open(0)
            return 0
        device, resumed, self._resumed = self._trainer.strategy.root_device, self._resumed, None
        self._epoch = self._trainer.current_epoch if resumed is None else resumed["epoch"]
        if resumed is None or not resumed["batches"]:
            self._bookmark = self.source.bookmark(device)
            self.source.open(self._epoch)
            return 0
        self._bookmark, generators = resumed["bookmark"], randomness.get_states(device)
        self.source.rewind(self._bookmark, self._epoch, device)
        self.source.open(self._epoch, resumed["batches"])
        randomness.set_states(generators, device)
        return resumed["batches"]


def loader_for(data: Data, seed: int, package: Any, trainer: Any | None, peers: Peers) -> Any:
    """A LightningDataModule or a plain DataLoader stays as it is."""
    built = build(data.source)
    loading = build_loading(data)
    if isinstance(built, package.LightningDataModule) and loading != Loading():
        raise ConfigError(
            data.source.place,
            "a LightningDataModule makes its own loaders: give it `batch_size` and the like in `init_args`.",
        )
    if isinstance(built, package.LightningDataModule | DataLoader) and loading == Loading():
        return built
    loading = replace(loading, seed=seed, rank=peers.rank, ranks=peers.size)
    return Epochs(as_source(built, data, loading), trainer)
