"""Many metrics at once: a grid of small charts, and the values of those that get none."""

import math

from ..board import Board
from ..drawing import ink
from ..drawing.ink import DIM, KEY, Line, line
from ..reading.values import Metric
from . import charts, readings

_CHART_WIDTH, _CHART_HEIGHT = 38, 6  # at least


def matching(metrics: list[Metric], wanted: str) -> list[Metric]:
    """Those whose name holds every word, in any case."""
    words = wanted.casefold().split()
    return [m for m in metrics if all(word in f"{readings.label(m)} {m.name}".casefold() for word in words)]


def side_by_side(board: Board, metrics: list[Metric], hidden: int, width: int, height: int) -> list[Line]:
    """The count of `hidden` metrics goes under the last chart that has nothing else to say there."""
    last = next((metric for metric in reversed(metrics) if metric.name != "skipped"), metrics[-1])
    feet = [line(" ", _more(hidden), " ") if hidden and metric == last else [] for metric in metrics]
    parts = zip(metrics, ink.shares(width, len(metrics)), feet, strict=True)
    return ink.beside(*(charts.small_chart(board, m, cells, height, foot=foot) for m, cells, foot in parts))


def _more(hidden: int) -> Line:
    return line(("a", KEY), (f" {hidden} more", DIM)) if hidden else []


def values_line(board: Board, metrics: list[Metric], hidden: int, width: int) -> list[Line]:
    """As many values as fit, and a count of the rest, with `hidden` more."""
    if not metrics and not hidden:
        return []
    for shown in range(min(len(metrics), width // 6), -1, -1):
        values = ink.joined(readings.reading(board, metric, width // 2) for metric in metrics[:shown])
        more = _more(hidden + len(metrics) - shown)
        if ink.length(values) + ink.length(more) + 2 * bool(more) <= width - 2:
            break
    return [line(" ", ink.spread(values, more, width - 2))]


def grid(
    board: Board, metrics: list[Metric], chosen: Metric, width: int, height: int
) -> tuple[list[Line], range]:
    """The page of charts that holds `chosen`, and which of `metrics` are on it."""
    across = max(min(width // _CHART_WIDTH, math.ceil(len(metrics) / 2)), 1)
    down = max(min(height // _CHART_HEIGHT, math.ceil(len(metrics) / across)), 1)
    start = metrics.index(chosen) // (across * down) * across * down
    page, rows = metrics[start : start + across * down], []
    for row, tall in enumerate(ink.shares(height, down)):
        beside = page[row * across : (row + 1) * across]
        cells = zip(beside, ink.shares(width, len(beside)), strict=True)
        rows += ink.beside(
            *(charts.small_chart(board, m, wide, tall, chosen=m == chosen) for m, wide in cells)
        )
    return ink.block(rows, width, height), range(start, start + len(page))


def constants(board: Board, metrics: list[Metric], width: int, most: int) -> list[Line]:
    """The values of metrics that never change, in at most `most` rows."""
    if not metrics:
        return []
    parts = [line(("constant", DIM)), *(readings.reading(board, metric, width - 2) for metric in metrics)]
    rows = ink.flowed(parts, width - 2)
    while len(rows) > most and len(parts) > 1:
        parts.pop()
        rest = line((f"{len(metrics) - len(parts) + 1} more: ", DIM), ("/", KEY), (" filters", DIM))
        rows = ink.flowed([*parts, rest], width - 2)
    return [line(" ", row) for row in rows[:most]]
