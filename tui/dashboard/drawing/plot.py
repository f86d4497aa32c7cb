"""Buckets to braille. Each dot column spans its steps' extremes, so one spike in a million shows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.segment import Segment
from rich.style import Style

from ....core.protocol.history import Series
from .ink import PLAIN, Line

BRAILLE = 0x2800
DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_SMOOTH_OVER = 64  # steps, where a column holds fewer

Floats = NDArray[np.float64]
Smoothing = Literal["light", "medium", "heavy", "off"]


@dataclass(frozen=True)
class TimeScale:
    """The seconds on screen."""

    of: Callable[[ArrayLike], Floats]  # those that the run had taken at given steps
    start: float
    end: float

    def column(self, seconds: ArrayLike, columns: int) -> NDArray[np.int64]:
        share = (np.asarray(seconds, float) - self.start) / max(self.end - self.start, 1e-9)
        return np.round(np.clip(share, 0, 1) * (columns - 1)).astype(np.int64)


@dataclass(frozen=True)
class Window:
    """The steps on screen, and their buckets."""

    first: int
    last: int
    series: Series
    time: TimeScale | None = None  # None if the axis is steps

    @property
    def span(self) -> int:
        return self.last - self.first + 1

    def column(self, steps: ArrayLike, columns: int) -> NDArray[np.int64]:
        if self.time:
            return self.time.column(self.time.of(steps), columns)
        offsets = np.clip(np.asarray(steps, np.int64) - self.first, 0, self.span - 1)
        if self.span >= columns:
            return offsets * columns // self.span
        return offsets * (columns - 1) // max(self.span - 1, 1)


@dataclass(frozen=True)
class Curve:
    """One metric, by dot column. NaN is a gap."""

    low: Floats
    high: Floats
    mean: Floats
    bad: NDArray[np.bool_]  # some step was NaN or infinite

    @classmethod
    def of(cls, window: Window, name: str, columns: int, smoothing: Smoothing = "off") -> Self:
        low, high, mean = np.full((3, columns), np.nan)
        bad, series = np.zeros(columns, bool), window.series
        if name not in series.names or not len(series):
            return cls(low, high, mean, bad)
        # Only this metric's fields are touched: a frame may draw a hundred curves of 5,000 buckets.
        records, index = series.records, series.names.index(name)
        finite, broken, means = (records[field][:, index] for field in ("finite", "bad", "mean"))
        everywhere = window.column(records["first"], columns)
        starts = np.flatnonzero(np.append(True, everywhere[1:] != everywhere[:-1]))
        weights, nans = np.add.reduceat(finite, starts), np.add.reduceat(broken, starts)
        # Columns between two reports are joined up; next to a NaN step they are not.
        if not (known := weights + nans > 0).any():
            return cls(low, high, mean, bad)
        at = everywhere[starts[known]]
        bad[at] = nans[known] > 0
        with np.errstate(invalid="ignore"):
            average = np.add.reduceat(np.where(finite, means, 0) * finite.astype(float), starts) / weights
        # The last bucket may be wider than a column.
        end = int(window.column(series.last, columns) if finite[-1] == records["count"][-1] else at[-1])
        for out, values in (
            (low, np.fmin.reduceat(records["low"][:, index], starts)[known]),
            (high, np.fmax.reduceat(records["high"][:, index], starts)[known]),
            (mean, _smoothed(average[known], weights[known], smoothing, taper=window.first == 1)),
        ):
            out[: end + 1] = np.interp(np.arange(end + 1), at, values, left=np.nan)
            out[at] = values
        return cls(low, high, mean, bad)


def _smoothed(means: Floats, weights: NDArray[Any], smoothing: Smoothing, taper: bool) -> Floats:
    """A centred average. `taper` narrows it towards the run's start, where a loss falls fastest."""
    size, steps = len(means), int(weights.sum())
    light = min(max(_SMOOTH_OVER * size // max(steps, 1) // 2, 1), size // 24) if steps > _SMOOTH_OVER else 0
    reach = {"off": 0, "light": light, "medium": max(size // 16, light), "heavy": size // 6}[smoothing]
    if not reach:
        return means
    index = np.arange(size)
    reaches = np.minimum(index // 2, reach) if taper else reach
    edges = np.clip(np.column_stack([index - reaches, index + reaches + 1]), 0, size).ravel()
    gaps = np.isnan(means)
    # Not differences of a running sum, in which one huge value would drown all that follow.
    sums, counts = (
        np.add.reduceat(np.append(each, 0), edges)[::2]
        for each in (np.where(gaps, 0, means) * weights, weights)
    )
    return np.where(gaps, np.nan, sums / np.maximum(counts, 1))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool = False

    @classmethod
    def over(cls, values: Floats, log: bool) -> Self:
        """The axis that holds every finite value; on a log axis, those below zero rest on the floor."""
        values = values[np.isfinite(values)]
        log = log and bool((values > 0).any())
        values = values[values > 0] if log else values
        return cls(float(values.min()), float(values.max()), log) if len(values) else cls(0, 0)

    def dot_row(self, values: ArrayLike, rows: int) -> Floats:
        """0 is the top. A flat curve runs through the middle."""
        low, high, clipped = self.low, self.high, np.clip(np.asarray(values, float), self.low, self.high)
        if self.log:
            low, high, clipped = math.log(low), math.log(high), np.log(clipped)
        share = (high - clipped) / (high - low) if high > low else clipped * 0 + 0.5
        return np.round(share * (rows - 1))

    def ticks(self, most: int) -> list[float]:
        """Round values inside the axis."""
        if not self.log or self.high < 8 * self.low:
            return round_values(self.low, self.high, most)
        decades = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for leads in ((1, 2, 5), (1, 3), (1,)):
            ticks = [v for d in decades for lead in leads if self.low <= (v := lead * 10.0**d) <= self.high]
            if len(ticks) <= most:
                break
        return ticks[:: max(math.ceil(len(ticks) / most), 1)]


def round_values(low: float, high: float, most: int) -> list[float]:
    """At most `most` evenly spaced multiples of 1, 2 or 5 times a power of ten."""
    if high <= low:
        return []
    least = (high - low) / (most - 0.01)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(lead * power for lead in (1, 2, 5, 10, 20) if lead * power >= least)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Plot:
    """A grid of cells. A cell has one colour, so what is drawn later replaces what was there."""

    def __init__(self, axis: Axis, width: int, height: int) -> None:
        self.axis, self.columns, self._width, self._height = axis, 2 * width, width, height
        self._glyphs = np.full((height, width), ord(" "), "<u4")
        self._inks = np.zeros((height, width), int)
        self._styles = [PLAIN]

    def band(self, low: Floats, high: Floats, style: Style, join: bool = True, over: bool = False) -> None:
        """Fill from `low` to `high` in each dot column.

        `join` stretches neighbours until they touch, and `over` keeps the dots that a cell already has.
        """
        rows = self._height * 4
        top, bottom = self.axis.dot_row(high, rows), self.axis.dot_row(low, rows)
        if join:
            top, bottom = _stretched(top, bottom), -_stretched(-bottom, -top)
        y = np.arange(rows)[:, None]
        dots = ((y >= top) & (y <= bottom)).reshape(self._height, 4, self._width, 2)
        bits = (dots * DOT_BITS[:, None, :]).sum(axis=(1, 3))
        kept = np.where(over & (self._glyphs >> 8 == BRAILLE >> 8), self._glyphs, BRAILLE)
        self._put(bits > 0, (kept | bits)[bits > 0], style)

    def curve(self, values: Floats, style: Style, over: bool = False) -> None:
        self.band(values, values, style, over=over)

    def rule(self, column: int, glyph: str, style: Style) -> None:
        """A line from top to bottom at a dot column, behind all that is drawn."""
        self._put((self._glyphs[:, column // 2] == ord(" "), column // 2), ord(glyph), style)

    def points(self, columns: NDArray[Any], values: Floats, glyph: str, style: Style) -> None:
        """Marks at dot `columns`."""
        self._put((self._rows(values), columns // 2), ord(glyph), style)

    def cells(self, columns: NDArray[Any], values: Floats) -> list[tuple[int, int]]:
        """The row and the cell in it that each of `points` would take."""
        return list(zip(self._rows(values).tolist(), (columns // 2).tolist(), strict=True))

    def _rows(self, values: Floats) -> NDArray[Any]:
        return self.axis.dot_row(values, self._height * 4).astype(int) // 4

    def flags(self, columns: NDArray[Any], glyph: str, style: Style) -> None:
        """Marks along the top edge."""
        self._put((0, columns // 2), ord(glyph), style)

    def _put(self, where: Any, glyphs: Any, style: Style) -> None:
        self._glyphs[where], self._inks[where] = glyphs, len(self._styles)
        self._styles.append(style)

    def lines(self) -> list[Line]:
        lines = []
        for glyphs, inks in zip(self._glyphs, self._inks.tolist(), strict=True):
            text, start, runs = glyphs.tobytes().decode("utf-32-le"), 0, []
            for ink, run in groupby(inks):
                end = start + len(list(run))
                runs.append(Segment(text[start:end], self._styles[ink]))
                start = end
            lines.append(runs)
        return lines


def _stretched(near: Floats, far: Floats) -> Floats:
    """Move each `near` edge halfway to a neighbour that lies wholly beyond it."""
    neighbour = np.fmin(np.append(np.nan, far[:-1]), np.append(far[1:], np.nan))
    return np.where(neighbour < near, np.ceil((neighbour + near) / 2), near)
