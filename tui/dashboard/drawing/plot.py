"""Buckets to braille. Each dot column spans its steps' extremes, so one spike in a million shows."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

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


@dataclass(frozen=True)
class Window:
    """The steps on screen, and their buckets."""

    first: int
    last: int
    series: Series

    @classmethod
    def of(cls, series: Series, span: int | None) -> Self:
        """The last `span` steps, or all of them."""
        firsts = series.records["first"]
        first = max(int(firsts[0]) if len(series) else 1, series.last - span + 1 if span else 1)
        start = max(int(np.searchsorted(firsts, first, "right")) - 1, 0)
        return cls(first, max(series.last, first), Series(series.names, series.records[start:]))

    @property
    def span(self) -> int:
        return self.last - self.first + 1

    def column(self, steps: ArrayLike, columns: int) -> NDArray[np.int64]:
        offsets = np.clip(np.asarray(steps, np.int64) - self.first, 0, self.span - 1)
        if self.span >= columns:
            return offsets * columns // self.span
        return offsets * (columns - 1) // max(self.span - 1, 1)

    def binned(self, columns: int) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The columns that have steps, and one bucket for each."""
        records = self.series.merged(self.column(self.series.records["first"], columns)).records
        return self.column(records["first"], columns), records


@dataclass(frozen=True)
class Curve:
    """One metric, by dot column. NaN is a gap."""

    low: Floats
    high: Floats
    mean: Floats
    bad: NDArray[np.bool_]  # some step was NaN or infinite

    @classmethod
    def of(cls, window: Window, name: str, columns: int, smooth: bool = False) -> Self:
        low, high, mean = np.full((3, columns), np.nan)
        bad = np.zeros(columns, bool)
        if name not in window.series.names or not len(window.series):
            return cls(low, high, mean, bad)
        at, records = window.binned(columns)
        index = window.series.names.index(name)
        finite, broken = records["finite"][:, index], records["bad"][:, index]
        bad[at] = broken > 0
        # Columns between two reports are joined up; next to a NaN step they are not.
        known = (finite > 0) | (broken > 0)
        if known.any():
            values = {field: records[field][known, index].astype(float) for field in ("low", "high", "mean")}
            if smooth:
                values["mean"] = _smoothed(values["mean"], finite[known], taper=window.first == 1)
            for field, out in (("low", low), ("high", high), ("mean", mean)):
                out[:] = np.interp(np.arange(columns), at[known], values[field], left=np.nan, right=np.nan)
                out[at[known]] = values[field]
        return cls(low, high, mean, bad)


def _smoothed(means: Floats, weights: NDArray[Any], taper: bool) -> Floats:
    """A centred average. `taper` narrows it towards the run's start, where a loss falls fastest."""
    size = len(means)
    reach = min(max(int(_SMOOTH_OVER * size / max(weights.sum(), 1) / 2), 1), size // 24)
    index = np.arange(size)
    near = np.abs(index[:, None] - index) <= (np.minimum(index // 2, reach)[:, None] if taper else reach)
    with np.errstate(invalid="ignore"):
        average = (near * (np.nan_to_num(means) * weights)).sum(axis=1) / (near * weights).sum(axis=1)
    return np.where(np.isnan(means), np.nan, average) if reach else means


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
        self._axis, self._width, self._height = axis, width, height
        self._glyphs = np.full((height, width), ord(" "), "<u4")
        self._inks = np.zeros((height, width), int)
        self._styles = [PLAIN]

    def band(self, low: Floats, high: Floats, style: Style, join: bool = True) -> None:
        """Fill from `low` to `high` in each dot column; `join` stretches neighbours until they touch."""
        rows = self._height * 4
        top, bottom = self._axis.dot_row(high, rows), self._axis.dot_row(low, rows)
        if join:
            top, bottom = _stretched(top, bottom), -_stretched(-bottom, -top)
        y = np.arange(rows)[:, None]
        dots = ((y >= top) & (y <= bottom)).reshape(self._height, 4, self._width, 2)
        bits = (dots * DOT_BITS[:, None, :]).sum(axis=(1, 3))
        self._put(bits > 0, BRAILLE + bits[bits > 0], style)

    def curve(self, values: Floats, style: Style) -> None:
        self.band(values, values, style)

    def points(self, columns: NDArray[Any], values: Floats, glyph: str, style: Style) -> None:
        """Marks at dot `columns`."""
        rows = self._axis.dot_row(values, self._height * 4).astype(int) // 4
        self._put((rows, columns // 2), ord(glyph), style)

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
    neighbour = np.fmin(np.r_[np.nan, far[:-1]], np.r_[far[1:], np.nan])
    return np.where(neighbour < near, np.ceil((neighbour + near) / 2), near)
