"""Per-step metrics in bounded memory: buckets that keep min, max and non-finite marks."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .events import STEP_COLUMNS, Event, Steps

# A bucket is at most 1/DETAIL as wide as it is old, so any "last N steps" window has DETAIL buckets or more.
DETAIL = 512
MAX_METRICS = 100  # besides the STEP_COLUMNS. Each costs 20 bytes in every bucket, reported there or not.
_LOOSE_LIMIT = 4096


def first_metrics(names: Iterable[str]) -> tuple[str, ...]:
    """The names that a state keeps, in their order: the STEP_COLUMNS, and the first MAX_METRICS others."""
    distinct = dict.fromkeys(names)
    others = set(islice((name for name in distinct if name not in STEP_COLUMNS), MAX_METRICS))
    return tuple(name for name in distinct if name in others or name in STEP_COLUMNS)


class Buckets(Event, frozen=True):
    """A Series on the wire, or in a journal that has passed its size limit."""

    names: tuple[str, ...]
    records: bytes


@cache
def _record(metrics: int) -> np.dtype[Any]:
    shape = (metrics,)
    return np.dtype(
        [
            ("first", "<i8"),
            ("count", "<u4"),
            ("modes", "u1"),  # bit i: some step ran in StepMode(i)
            ("low", "<f4", shape),  # low, high and mean are over the finite values; NaN if there are none
            ("high", "<f4", shape),
            ("mean", "<f4", shape),
            ("finite", "<u4", shape),
            ("bad", "<u4", shape),  # NaN or infinite. A metric that a step lacks is neither finite nor bad.
        ]
    )


@dataclass(frozen=True)
class Series:
    """Buckets in step order. `records["low"][:, names.index("loss")]` is the loss's lower edge."""

    names: tuple[str, ...]
    records: NDArray[Any]

    @classmethod
    def empty(cls) -> Self:
        return cls((), np.zeros(0, _record(0)))

    @classmethod
    def of(cls, event: Steps | Buckets) -> Self:
        if isinstance(event, Buckets):
            return cls(event.names, np.frombuffer(event.records, _record(len(event.names))))
        rows = event.rows
        finite = np.isfinite(rows)
        records = np.empty(len(rows), _record(len(event.names)))
        records["first"] = np.arange(event.first, event.last + 1)
        records["count"] = 1
        records["modes"] = 1 << np.frombuffer(event.modes, "u1")
        records["low"] = records["high"] = records["mean"] = np.where(finite, rows, np.nan)
        records["finite"], records["bad"] = finite, ~finite
        return cls(event.names, records)

    @classmethod
    def coarse(cls, steps: Steps, width: int) -> Self:
        """Buckets that end on multiples of `width`, made without a record for each step."""
        count = len(steps.modes)
        starts = np.arange(-((steps.first - 1) % width), count, width)
        starts[0] = 0
        return cls.reduced(steps, starts, steps.first + starts)

    @classmethod
    def reduced(cls, steps: Steps, starts: NDArray[Any], firsts: NDArray[Any]) -> Self:
        """Buckets that begin at the rows `starts`, which are the steps `firsts`."""
        columns = np.ascontiguousarray(steps.rows.T)  # reducing along the last axis is several times quicker
        records = np.empty(len(starts), _record(len(steps.names)))
        records["first"] = firsts
        records["count"] = np.diff(starts, append=len(steps.modes))
        records["modes"] = np.bitwise_or.reduceat(1 << np.frombuffer(steps.modes, "u1"), starts)
        finite = np.isfinite(columns)
        marked = zeroed = columns
        if finite.all():
            records["finite"] = records["count"][:, None]
        else:
            marked, zeroed = np.where(finite, columns, np.nan), np.where(finite, columns, 0)
            records["finite"] = np.add.reduceat(finite, starts, 1, "u4").T
        records["bad"] = records["count"][:, None] - records["finite"]
        records["low"] = np.fmin.reduceat(marked, starts, 1).T
        records["high"] = np.fmax.reduceat(marked, starts, 1).T
        with np.errstate(invalid="ignore"):
            records["mean"] = np.add.reduceat(zeroed, starts, 1, "f8").T / records["finite"]
        return cls(steps.names, records)

    @classmethod
    def joined(cls, parts: list["Series"]) -> Self:
        names = first_metrics(name for part in parts for name in part.names)
        return cls(names, np.concatenate([part._with_columns(names) for part in parts]))

    def __len__(self) -> int:
        return len(self.records)

    @property
    def last(self) -> int:
        return int(self.records["first"][-1] + self.records["count"][-1] - 1) if len(self) else 0

    @cached_property
    def constants(self) -> dict[str, float]:
        """The metrics that have only ever had one value, and that a finite one."""
        if not len(self):
            return {}
        low, high = np.fmin.reduce(self.records["low"]), np.fmax.reduce(self.records["high"])
        same = (low == high) & ~self.records["bad"].any(axis=0)
        return {self.names[at]: float(low[at]) for at in np.flatnonzero(same)}

    def ends(self, limit: int = 0) -> NDArray[np.int64]:
        """The last step that each bucket may hold; the last one's is `limit` at least.

        A script can leave step numbers out, so a bucket of several may reach as far as the next one.
        """
        first, count = self.records["first"], self.records["count"]
        return np.where(count > 1, np.maximum(first + count - 1, np.append(first[1:] - 1, limit)), first)

    def between(self, first: int, last: int) -> "Series":
        """The buckets that hold any of those steps."""
        firsts = self.records["first"]
        start, stop = np.searchsorted(firsts, (first, last), "right").tolist()
        start -= bool(start and Series(self.names, self.records[start - 1 : start + 1]).ends()[0] >= first)
        return Series(self.names, self.records[start:stop])

    def only(self, name: str) -> "Series":
        """One metric, in the buckets where it was reported."""
        if name not in self.names:
            return Series.empty()
        index = self.names.index(name)
        known = self.records["finite"][:, index] | self.records["bad"][:, index] > 0
        records = np.empty(len(self), _record(1))
        for field in ("first", "count", "modes"):
            records[field] = self.records[field]
        for field in ("low", "high", "mean", "finite", "bad"):
            records[field][:, 0] = self.records[field][:, index]
        return Series((name,), records if known.all() else records[known])

    def in_buckets_of(self, width: int) -> "Series":
        """Sorted by step, and joined into buckets that end on multiples of `width`."""
        records = self.records[np.argsort(self.records["first"], kind="stable")]
        return Series(self.names, records).merged((records["first"] - 1) // width)

    def to_event(self, time: float = 0.0) -> Buckets:
        return Buckets(self.names, self.records.tobytes(), time=time)

    def merged(self, labels: NDArray[Any]) -> "Series":
        """Join each run of neighbours that share a label."""
        if not len(self):
            return self
        old = self.records
        starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
        new = np.empty(len(starts), old.dtype)
        new["first"] = old["first"][starts]
        for name, combine in (
            ("count", np.add),
            ("modes", np.bitwise_or),
            ("low", np.fmin),
            ("high", np.fmax),
            ("finite", np.add),
            ("bad", np.add),
        ):
            new[name] = combine.reduceat(old[name], starts)
        sums = np.add.reduceat(np.nan_to_num(old["mean"]).astype("f8") * old["finite"], starts)
        with np.errstate(invalid="ignore"):
            new["mean"] = sums / new["finite"]
        return Series(self.names, new)

    def _with_columns(self, names: tuple[str, ...]) -> NDArray[Any]:
        if names == self.names:
            return self.records
        wide = np.zeros(len(self), _record(len(names)))
        kept = [column for column, name in enumerate(self.names) if name in names]
        columns = [names.index(self.names[column]) for column in kept]
        for name in ("first", "count", "modes"):
            wide[name] = self.records[name]
        for name in ("low", "high", "mean", "finite", "bad"):
            wide[name] = 0 if name in ("finite", "bad") else np.nan
            wide[name][:, columns] = self.records[name][:, kept]
        return wide


class History:
    """A whole run, exact for the last thousand steps and coarser with age: 8,000 buckets at 10 million."""

    def __init__(self) -> None:
        self._parts = [Series.empty()]
        self._loose = 0

    def add(self, series: Series) -> None:
        self._parts.append(series)
        self._loose += len(series)
        if self._loose > _LOOSE_LIMIT:
            self.series()

    def series(self) -> Series:
        if len(self._parts) > 1:
            whole = Series.joined(self._parts)
            first = whole.records["first"]
            shift = np.log2(np.maximum((whole.last - first) // DETAIL, 1)).astype("i8")
            self._parts, self._loose = [whole.merged(((first - 1) >> shift) * 64 + shift)], 0
        return self._parts[0]

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`. A bucket that straddles it is shortened and keeps its extremes."""
        whole = self.series()
        kept = whole.records[whole.records["first"] <= step].copy()
        kept["count"] = np.minimum(kept["count"], step - kept["first"] + 1)
        self._parts = [Series(whole.names, kept)]
