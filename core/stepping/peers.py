"""Agreement among ranks, on the host: it never waits for a GPU."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ..protocol.findings import Finding
from ..system.forks import freeze_in_forks
from .failure import TrainingError

T = TypeVar("T")
_LOST = "Another rank has died or cannot be reached."


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class PeerLost(TrainingError):
    pass


class Peers:
    """A single process, or the ranks of a gloo group."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        if group is not None:
            freeze_in_forks()
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    @classmethod
    def of_world(cls, patience: float = 1800) -> "Peers":
        """Every rank must call this together. `patience` is how many seconds to wait for a rank."""
        if dist.is_available() and dist.is_initialized():
            freeze_in_forks()
        many = world_size() > 1
        return cls(dist.new_group(backend="gloo", timeout=timedelta(seconds=patience)) if many else None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            raise PeerLost(_LOST) from error
        return values

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """As `gather`, in one small collective: quick enough for every step."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        try:
            dist.all_reduce(table, group=self.group)
        except RuntimeError as error:
            raise PeerLost(_LOST) from error
        return table.tolist()

    def pooled(self, findings: Sequence[Finding]) -> list[Finding]:
        """All ranks' findings. One that not every rank has names its rank."""
        everyone = self.gather(list(findings))
        keys = [{(each.code, each.place) for each in theirs} for theirs in everyone]
        return [
            each if all((each.code, each.place) in theirs for theirs in keys) else replace(each, rank=rank)
            for rank, theirs in enumerate(everyone)
            for each in theirs
        ]
