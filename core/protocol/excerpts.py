"""What a viewer asks of a run's journal when its history is too coarse, and the answer."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from .events import Event
from .history import Buckets, Series

MOST_BUCKETS = 2048  # in one answer

Purpose = Literal["window", "cursor", "seek", "clock"]


class Query(Struct, frozen=True, tag_field="type", tag="query"):
    """Steps `first` to `last`, or for `clock` their times. It replaces an open query of the same purpose."""

    purpose: Purpose
    first: int
    last: int
    width: int = 1  # steps a bucket


class Excerpt(Event, frozen=True):
    """It comes among a feed's events, but is no part of the run's state."""

    query: Query
    buckets: Buckets | None = None  # wider than asked for where the journal has passed its size limit
    clock: bytes = b""  # little-endian float64 pairs: a step, and the seconds that the run took up to it
    origin: float = 0.0  # a later step's time, less this, gives its seconds
    problem: str = ""  # why there is no answer

    @property
    def series(self) -> Series:
        return Series.of(self.buckets) if self.buckets else Series.empty()

    @property
    def times(self) -> NDArray[np.float64]:
        return np.frombuffer(self.clock, "<f8").reshape(-1, 2)
