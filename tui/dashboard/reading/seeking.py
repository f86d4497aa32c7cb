"""The next spike, NaN or skip: found in the history's buckets, then narrowed to its step in the journal."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ....core.protocol.excerpts import Query
from ....core.protocol.history import Series
from .closeups import width_for

Target = Literal["spike", "NaN", "skip", "capture"]

_BEFORE, _AROUND = 5, 12  # buckets that give the level before a spike, and the noise on each side of it
_JITTERS = 6  # times the usual change from one bucket to the next
_HEAD = 16  # buckets at the start, where a loss falls so fast that one of them can hide a spike


class Found(NamedTuple):
    first: int
    last: int  # later than `first` where the single steps cannot be had


class _Lead(NamedTuple):
    bucket: Found
    closer: "Finder"  # for the buckets that this one is made of


Finder = Callable[[Series, int], list[_Lead]]  # of a series, and the step that it reaches at least
Search = Generator[Query, Series, Found | None]


def seek(target: Target, name: str, history: Series, shown: Series, start: int, forward: bool) -> Search:
    """The nearest beyond `start`. A stretch of NaN or skipped steps counts once, at its first step."""
    if target != "spike":
        finder = partial(_onsets, name if target == "NaN" else None, False)
        return (yield from _nearest(finder, history, start, forward))
    # What stands out on screen counts, though it may not in the whole run.
    if len(shown) and (found := (yield from _nearest(partial(_spikes, name), shown, start, forward))):
        return found
    while len(head := Series(history.names, history.records[:_HEAD])) and head.records["count"].max() > 1:
        finer = yield _query(Found(int(head.records["first"][0]), int(history.ends()[len(head) - 1])))
        if len(finer) <= len(head):
            break
        history = Series.joined([finer, Series(history.names, history.records[_HEAD:])])
    return (yield from _nearest(partial(_spikes, name), history, start, forward))


def _query(steps: Found) -> Query:
    return Query("seek", *steps, width_for(*steps))


def _nearest(finder: Finder, series: Series, start: int, forward: bool, limit: int = 0) -> Search:
    for bucket, closer in finder(series, limit)[:: 1 if forward else -1]:
        if not (bucket.last > start if forward else bucket.first < start):
            continue
        if bucket.first == bucket.last:
            return bucket
        finer = yield _query(bucket)
        if len(finer) > 1:
            if found := (yield from _nearest(closer, finer, start, forward, bucket.last)):
                return found
        elif not bucket.first <= start <= bucket.last:
            return bucket
    return None


def _reports(series: Series, name: str, limit: int) -> dict[str, NDArray[Any]]:
    """One metric's fields, in the buckets that have it."""
    if not len(records := series.only(name).records):
        return {}
    fields = {field: records[field][:, 0].astype(float) for field in ("low", "high", "mean", "finite", "bad")}
    ends = series.ends(limit)[np.searchsorted(series.records["first"], records["first"])]
    return fields | {"first": records["first"], "last": ends}


def _bucket(fields: dict[str, NDArray[Any]], at: int) -> Found:
    return Found(int(fields["first"][at]), int(fields["last"][at]))


def _onsets(name: str | None, under_way: bool, series: Series, limit: int) -> list[_Lead]:
    """Where `name` stops being finite or, without one, where skipping starts."""
    if not (fields := _reports(series, name or "skipped", limit)):
        return []
    some, every = (
        (fields["bad"] > 0, fields["finite"] == 0) if name else (fields["high"] > 0, fields["low"] > 0)
    )
    before, all_before = np.r_[under_way, some[:-1]], np.r_[under_way, every[:-1]]
    starts = np.flatnonzero(some & ~(every & before)).tolist()
    return [_Lead(_bucket(fields, at), partial(_onsets, name, bool(all_before[at]))) for at in starts]


def _spikes(name: str, series: Series, limit: int, level: float | None = None) -> list[_Lead]:
    """The top of each rise above `level`; without one, above what came before by more than the noise."""
    fields = _reports(series, name, limit)
    if not fields or not (finite := fields["finite"] > 0).any():
        return []
    fields = {field: values[finite] for field, values in fields.items()}
    high = fields["high"]
    levels = np.full(len(high), level) if level is not None else _levels(high, fields["mean"])
    edges = np.flatnonzero(np.diff(np.r_[False, high > levels, False])).reshape(-1, 2).tolist()
    tops = [start + int(high[start:stop].argmax()) for start, stop in edges]
    return [_Lead(_bucket(fields, at), partial(_spikes, name, level=levels[at])) for at in tops]


def _levels(high: NDArray[Any], mean: NDArray[Any]) -> NDArray[Any]:
    def usual(values: NDArray[Any]) -> NDArray[Any]:
        return np.median(sliding_window_view(np.pad(values, _AROUND, "reflect"), 2 * _AROUND + 1), axis=1)

    before = np.median(sliding_window_view(np.pad(high, (_BEFORE, 0), "edge")[:-1], _BEFORE), axis=1)
    noise = np.maximum(_JITTERS * usual(np.abs(np.diff(high, prepend=high[0]))), usual(high - mean))
    return before + np.maximum(noise, np.abs(before) / 100)
