"""The charts: one large, over the timeline of modes, and small ones. Compared runs share each chart."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....core.protocol.history import Series
from ...text import count, counted, number, seconds
from ..board import SETTINGS, Board
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, MAGENTA, RED, REVERSE, YELLOW, Line, line
from ..drawing.plot import Axis, Curve, Floats, Plot, Window
from ..reading.closeups import widest
from ..reading.values import Metric
from ..view import View
from . import axes, readings
from .legend import run_mark

_STRIP = ("loss", "loss_scale", "lr", "skipped", "grad_norm")
_SKIPPED = Metric("skipped")
_MARK_EVERY = 28  # cells along a compared run's curve


@dataclass(frozen=True)
class _Chart:
    rows: list[Line]
    gutter: int  # the width of the labels
    axis: Axis


def large_chart(board: Board, width: int, height: int) -> list[Line]:
    metric, metrics, window = board.metric, board.metrics, board.window(board.view, board.metric)
    chart = _chart(board, metric, width - 4, height - 2 - board.alone)
    cells, viewport = width - 4 - chart.gutter, board.viewport
    timeline = [line(" " * chart.gutter, axes.timeline(board.view, window, cells))] if board.alone else []
    title = _title(board, metric, width - 6, large=True)
    notes = [
        (_coarseness(board, window), YELLOW),
        ("log" if chart.axis.log else "", DIM),
        (_stretch_shown(board), DIM),
        ("" if board.smoothing == "light" else f"smoothing {board.smoothing}", DIM),
        (f"{metrics.index(metric) + 1}/{len(metrics)}" if metric in metrics[1:] else "", DIM),
    ]
    note = ink.joined(notes, max(width - 9 - ink.length(title), width // 3))
    title = _title(board, metric, width - 9 - ink.length(note), large=True)
    foot = line(("─" * chart.gutter, DIM), axes.ruler(window, cells))
    if viewport.cursor:
        tag = ink.clip(cursor_tag(board), width - 4)
        middle = chart.gutter + int(window.column(viewport.cursor, cells * 2)) // 2
        foot = axes.tagged(foot, tag, middle, width - 4)
    return ink.box([*chart.rows, *timeline], width, height, title=title, note=note, foot=foot)


def cursor_tag(board: Board) -> Line:
    """Where the cursor is. At one time, compared runs are at different steps, which the legend gives."""
    if not (cursor := board.viewport.cursor):
        return []
    scale, places = board.window(board.view, board.metric).time, [f"step {count(cursor)}"]
    if scale:
        places = [*places[: board.alone], seconds(float(scale.of(cursor)))]
    return line((f" {' · '.join(places)} ", REVERSE + BOLD))


def small_chart(
    board: Board, metric: Metric, width: int, height: int, *, chosen: bool = False, foot: ink.Part = ""
) -> list[Line]:
    foot = foot or (_last_skip(board.view) if metric == _SKIPPED and board.alone else [])
    foot = foot if ink.length(foot) <= width - 4 else []
    title = line(("▶ ", ink.KEY) if chosen else "", _title(board, metric, width - 6 - 2 * chosen))
    rows = _chart(board, metric, width - 4, height - 2).rows
    return ink.box(rows, width, height, title=title, foot=foot, edge=ink.CYAN if chosen else DIM)


def by_interest(board: Board, metrics: list[Metric]) -> tuple[list[Metric], list[Metric]]:
    """Those worth a chart, the standard ones first; and those that have only ever had one value a run."""

    def is_flat(metric: Metric) -> bool:
        if metric.validated or (board.alone and readings.last_validated(board.view, metric.name) is not None):
            return False
        histories = [view.state.history.series() for view in board.shown]
        return all(metric.name in each.constants for each in histories if metric.name in each.names)

    ordered = sorted(
        metrics, key=lambda each: _STRIP.index(each.name) if each.name in _STRIP else len(_STRIP)
    )
    flat = [metric for metric in ordered if is_flat(metric)]
    return [metric for metric in ordered if metric not in flat], flat


def strip_room(charted: list[Metric], width: int) -> int:
    """How many small charts go side by side. They get narrower for the sake of the standard metrics."""
    standard = sum(metric.name in _STRIP for metric in charted)
    return max(width // 28, min(max(standard, 3), width // 20))


def is_log(board: Board, metric: Metric) -> bool:
    return _is_log(board, metric, _values_shown(board, metric, _compared_curves(board, metric, 100)))


def _is_log(board: Board, metric: Metric, values: Floats) -> bool:
    """The user's choice; until there is one, a log axis for what spans orders of magnitude."""
    if metric in board.log_axes or metric.name in SETTINGS:
        return metric != _SKIPPED and board.log_axes.get(metric, metric.name == "loss_scale")
    extremes = Axis.over(values, log=False)
    return 0 < extremes.low < extremes.high / 50


def _stretch_shown(board: Board) -> str:
    viewport = board.viewport
    if not viewport.span:
        return ""
    return counted(viewport.size, "step") if viewport.end else f"last {count(viewport.span)}"


def _coarseness(board: Board, window: Window) -> str:
    """Says so if a chart that stands still is drawn from buckets wider than its cells."""
    if not board.viewport.end or (width := widest(window.series)) <= 2 * board.viewport.stride:
        return ""
    return "reading…" if board.view.closeups.awaits("window") else f"{count(width)} steps a point"


def _title(board: Board, metric: Metric, width: int, large: bool = False) -> Line:
    view, name = board.view, metric.name
    if not board.alone and large:  # the legend has the values
        return ink.clip((readings.label(metric), BOLD), width)
    totals, parts = view.state.totals, [readings.reading(board, metric, width)]
    if board.viewport.cursor:
        parts.append(_nearby(board, metric) if large else [])
    elif metric == _SKIPPED and totals.skipped and totals.step:
        parts.append(line((_percent(totals.skipped / totals.step, 2), DIM)))
    if board.alone and (validated := readings.figure(board, view, Metric(name, validated=True))):
        parts.append(line(("◆ val ", MAGENTA), validated))
    if name in (series := board.history(view, metric)).names:
        bad = int(series.records["bad"][:, series.names.index(name)].sum())
        parts.append(line((f"! {count(bad)} not finite" if bad else "", RED)))
    return ink.joined(parts, width)


def _nearby(board: Board, metric: Metric) -> Line:
    """The extremes of the steps that the cursor passes over."""
    cursor, reach = board.viewport.cursor or 0, board.viewport.stride // 2
    series = board.window(board.view, metric).series.between(cursor - reach, cursor + reach)
    axis = Axis.over(_column(series, metric.name, "low", "high"), log=False)
    if not reach or axis.low == axis.high or metric == _SKIPPED:
        return []
    return line((f"nearby {number(axis.low, 3)} to {number(axis.high, 3)}", DIM))


def _last_skip(view: View) -> Line:
    totals = view.state.totals
    if not totals.last_skip:
        return []
    ago = totals.step - totals.last_skip
    return line((f" last {counted(ago, 'step')} ago " if ago else " skipping now ", DIM))


def _column(series: Series, name: str, *fields: str) -> Floats:
    if name not in series.names:
        return np.zeros(0)
    return np.concatenate(
        [series.records[field][:, series.names.index(name)] for field in fields], dtype=float
    )


def _validations(board: Board, metric: Metric) -> tuple[list[int], Floats]:
    """The steps and values of those on screen."""
    first, last = board.viewport.shown
    first -= first == 1  # a validation may come before the first step
    shown = [e for e in board.view.state.validations if first <= e.step <= last and metric.name in e.metrics]
    return [each.step for each in shown], np.array([each.metrics[metric.name] for each in shown], float)


def _values_shown(board: Board, metric: Metric, curves: list[Curve]) -> Floats:
    """What the axis must hold."""
    if board.alone:
        series = board.window(board.view, metric).series
        return np.r_[_column(series, metric.name, "low", "high"), _validations(board, metric)[1]]
    return np.concatenate([curve.mean for curve in curves])


def _compared_curves(board: Board, metric: Metric, cells: int) -> list[Curve]:
    return [] if board.alone else [_curve(board, view, metric, 2 * max(cells, 1)) for view in board.views]


def _curve(board: Board, view: View, metric: Metric, columns: int) -> Curve:
    exact = metric.name in SETTINGS or metric.validated
    return Curve.of(board.window(view, metric), metric.name, columns, "off" if exact else board.smoothing)


def _chart(board: Board, metric: Metric, width: int, height: int) -> _Chart:
    if metric == _SKIPPED and board.alone:
        return _skip_chart(board, width, height)
    # Compared curves set the axis, whose labels set their width in turn: so those get a usual width.
    least = 5 if board.alone else 7
    curves = _compared_curves(board, metric, width - least)
    values, scale = _values_shown(board, metric, curves), metric.name == "loss_scale"
    axis = Axis.over(values, _is_log(board, metric, values))
    labels = _labels(axis, height, readings.power_of_two if scale else number, not scale)
    labels = labels if np.isfinite(values).any() else {}
    gutter = max([least, *(len(label) + 1 for label in labels.values())])
    plot = Plot(axis, max(width - gutter, 1), height)
    if board.alone:
        _draw_run(plot, board, metric)
    else:
        _draw_runs(
            plot,
            curves if gutter == least else _compared_curves(board, metric, width - gutter),
            board.selected,
        )
    return _finished(plot, board, labels, gutter)


def _draw_run(plot: Plot, board: Board, metric: Metric) -> None:
    curve, colour = _curve(board, board.view, metric, plot.columns), readings.colour(metric)
    plot.band(curve.low, curve.high, colour + DIM)
    plot.curve(curve.mean, colour + BOLD)
    steps, validated = _validations(board, metric)
    at, finite = board.window(board.view, metric).column(steps, plot.columns), np.isfinite(validated)
    plot.points(at[finite], validated[finite], "◆", MAGENTA)
    plot.flags(np.r_[np.flatnonzero(curve.bad), at[~finite]], "!", RED + BOLD)


def _draw_runs(plot: Plot, of_runs: list[Curve], selected: int) -> None:
    """Each curve carries its run's mark now and then, so that it can be told without colour."""
    order = sorted(range(len(of_runs)), key=lambda index: index == selected)
    curves = {index: of_runs[index] for index in order}
    for index, curve in curves.items():
        plot.curve(curve.mean, run_mark(index)[1] + (BOLD if index == selected else ink.PLAIN), over=True)
    for index, curve in curves.items():
        plot.flags(np.flatnonzero(curve.bad), "!", run_mark(index)[1] + BOLD)
    period = max(_MARK_EVERY, 3 * len(order))
    taken: set[tuple[int, int]] = set()  # cells; two marks side by side would read as one number
    for index, curve in reversed(curves.items()):
        if not len(drawn := np.flatnonzero(np.isfinite(curve.mean))):
            continue
        offset = (2 * index + 1) * min(period, plot.columns // 2) // (2 * len(order))
        wanted = drawn[(drawn % (2 * period) == 2 * offset) & (drawn < drawn[-1] - 8)].tolist()
        if drawn[-1] < plot.columns - 2 or not wanted:  # a curve that ends early is marked there
            wanted.append(int(drawn[-1]))
        cells = dict(zip(wanted, plot.cells(np.array(wanted), curve.mean[wanted]), strict=True))
        at = [column for column, cell in cells.items() if cell not in taken]
        taken |= {(cells[column][0], cells[column][1] + side) for column in at for side in (-1, 0, 1)}
        plot.points(np.array(at, int), curve.mean[at], run_mark(index)[0], run_mark(index)[1] + BOLD)


def _skip_chart(board: Board, width: int, height: int) -> _Chart:
    """The share of steps skipped."""
    gutter = 6
    cells = max(width - gutter, 1)
    share = _curve(board, board.view, _SKIPPED, cells * 2).mean
    top = float(np.nan_to_num(share).max())
    plot = Plot(Axis(0, top or 1), cells, height)
    # However many skips there are elsewhere, one lifts the line off the floor.
    lifted = np.where(share > 0, np.maximum(share, plot.axis.high / (height * 4 - 1)), share)
    plot.curve(lifted, RED + BOLD if top else DIM)
    return _finished(plot, board, {height - 1: "0"} | ({0: _percent(top, 2)} if top else {}), gutter)


def _finished(plot: Plot, board: Board, labels: dict[int, str], gutter: int) -> _Chart:
    if cursor := board.viewport.cursor:
        plot.rule(int(board.window(board.view, _SKIPPED).column(cursor, plot.columns)), "┊", ink.PLAIN)
    rows = [line((labels.get(y, "").rjust(gutter - 1) + " ", DIM), row) for y, row in enumerate(plot.lines())]
    return _Chart(rows, gutter, plot.axis)


def _labels(axis: Axis, height: int, spell: Callable[[float, int], str], rounded: bool) -> dict[int, str]:
    """Row to label: round values where there is room for them, else the extremes."""
    ticks = axis.ticks((height + 1) // 2) if rounded and height >= 6 else []
    ticks = ticks if len(ticks) > 1 else sorted({axis.low, axis.high})
    digits = next((n for n in range(3, 8) if len({spell(tick, n) for tick in ticks}) == len(ticks)), 8)
    rows = axis.dot_row(ticks, height * 4).astype(int) // 4
    return {int(row): spell(tick, digits) for row, tick in zip(rows, ticks, strict=True)}


def _percent(share: float, digits: int) -> str:
    if share < 1e-4:
        return "<.01%"
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.{digits if share >= 0.001 else 1}g}%"
