"""The charts: one large, over the timeline of modes, and a strip of small ones."""

import math
from collections.abc import Callable
from itertools import groupby

import numpy as np
from rich.style import Style

from ....core.protocol.events import StepMode
from ...text import count, counted, number, one_line
from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, MAGENTA, RED, YELLOW, Line, line
from ..drawing.plot import Axis, Curve, Floats, Plot, Window, round_values
from ..view import MODE_STYLES, View

_COLOURS = {"loss": CYAN, "loss_scale": MAGENTA, "lr": BLUE, "skipped": RED, "grad_norm": YELLOW}
_TITLES = {"loss_scale": "loss scale", "grad_norm": "grad norm"}
_STRIP = ("loss", "loss_scale", "lr", "skipped", "grad_norm")
_SETTINGS = ("loss_scale", "lr", "skipped")  # exact values, not noisy measurements
_TRACKS = {"warmup": "·", "eager": "╍", "graph": "━", "": " "}


def large_chart(view: View, window: Window, width: int, height: int) -> list[Line]:
    name, metrics = view.metric, view.metrics
    rows, gutter, axis = _chart(view, window, name, width - 4, height - 3)
    cells = width - 4 - gutter
    rows.append(line(" " * gutter, timeline(view, window, cells)))
    notes = [
        "log" if axis.log else "",
        f"last {count(view.span)}" if view.span else "",
        f"{metrics.index(name) + 1}/{len(metrics)}" if name in metrics[1:] else "",
    ]
    note = ink.joined((text, DIM) for text in notes)
    title = _title(view, name, width - 9 - ink.length(note))
    foot = line(("─" * gutter, DIM), _step_axis(window, cells))
    return ink.box(rows, width, height, title=title, note=note, foot=foot)


def strip_metrics(view: View, width: int) -> list[str]:
    """For the small charts: the standard metrics that say something, then others while there is room."""
    totals, large = view.state.totals, view.metric
    names = [name for name in view.metrics if name != large]
    unscaled = totals.latest.get("loss_scale", 1) == 1 and not totals.skipped
    idle = ("loss_scale", "skipped") if unscaled else ()
    standard = [name for name in _STRIP if name in names and name not in idle]
    room = max(width // 28, min(max(len(standard), 3), width // 20))
    others = sorted((name for name in names if name not in standard), key=idle.__contains__)
    chosen = (standard + others)[:room]
    return sorted(chosen, key=lambda name: _STRIP.index(name) if name in _STRIP else len(_STRIP))


def strip(view: View, window: Window, names: list[str], width: int, height: int) -> list[Line]:
    boxes = []
    for name, cells in zip(names, ink.shares(width, len(names)), strict=True):
        rows, _, _ = _chart(view, window, name, cells - 4, height - 2)
        foot = _last_skip(view) if name == "skipped" else []
        foot = foot if ink.length(foot) <= cells - 4 else []
        boxes.append(ink.box(rows, cells, height, title=_title(view, name, cells - 6), foot=foot))
    return ink.beside(*boxes)


def is_log(view: View, window: Window, name: str) -> bool:
    """The user's choice; until there is one, a log axis for what spans orders of magnitude."""
    if name in view.log_axes or name in _SETTINGS:
        return name != "skipped" and view.log_axes.get(name, name == "loss_scale")
    extremes = Axis.over(_extremes(window, name), log=False)
    return 0 < extremes.low < extremes.high / 50


def reading(view: View, name: str, width: int) -> Line:
    """A metric's name and its latest value. Where they do not fit, the name gives way."""
    totals, value = view.state.totals, view.state.totals.latest.get(name)
    if name == "skipped":
        figure = line(" ", (count(totals.skipped), RED + BOLD if totals.skipped else BOLD))
    elif value is None:
        figure = []
    else:
        text = _power_of_two(value, 4) if name == "loss_scale" else number(value)
        figure = line(" ", (text, (_COLOURS.get(name, GREEN) if math.isfinite(value) else RED) + BOLD))
    room = width - ink.length(figure)
    label = one_line(_TITLES.get(name, name))
    label = label.split()[-1] if name in _TITLES and len(label) > room else label
    return line(ink.clip((label, BOLD), room), figure)


def _title(view: View, name: str, width: int) -> Line:
    totals, validations = view.state.totals, view.state.validations
    parts = [reading(view, name, width)]
    if name == "skipped" and totals.skipped and totals.step:
        parts.append(line((_percent(totals.skipped / totals.step, 2), DIM)))
    if validations and name in validations[-1].metrics:
        parts.append(line(("◆ val ", MAGENTA), (number(validations[-1].metrics[name]), MAGENTA + BOLD)))
    if name in (series := view.state.history.series()).names:
        bad = int(series.records["bad"][:, series.names.index(name)].sum())
        parts.append(line((f"! {count(bad)} not finite" if bad else "", RED)))
    return ink.joined(parts, width)


def _last_skip(view: View) -> Line:
    totals = view.state.totals
    if not totals.last_skip:
        return []
    ago = totals.step - totals.last_skip
    return line((f" last {counted(ago, 'step')} ago " if ago else " skipping now ", DIM))


def _extremes(window: Window, name: str) -> Floats:
    series = window.series
    if name not in series.names:
        return np.zeros(0)
    index = series.names.index(name)
    return np.r_[series.records["low"][:, index], series.records["high"][:, index]].astype(float)


def _chart(view: View, window: Window, name: str, width: int, height: int) -> tuple[list[Line], int, Axis]:
    """The rows, the width of their labels, and the axis."""
    if name == "skipped":
        return _skip_chart(window, width, height)
    colour = _COLOURS.get(name, GREEN)
    shown = [each for each in view.state.validations if each.step >= window.first and name in each.metrics]
    validated = np.array([each.metrics[name] for each in shown], float)
    axis = Axis.over(np.r_[_extremes(window, name), validated], is_log(view, window, name))
    labels = _labels(axis, height, _power_of_two if name == "loss_scale" else number, name != "loss_scale")
    gutter = max(map(len, ["1234", *labels.values()])) + 1
    cells = max(width - gutter, 1)
    curve = Curve.of(window, name, cells * 2, smooth=name not in _SETTINGS)
    plot = Plot(axis, cells, height)
    plot.band(curve.low, curve.high, colour + DIM)
    plot.curve(curve.mean, colour + BOLD)
    at, finite = window.column([each.step for each in shown], cells * 2), np.isfinite(validated)
    plot.points(at[finite], validated[finite], "◆", MAGENTA)
    plot.flags(np.r_[np.flatnonzero(curve.bad), at[~finite]], "!", RED + BOLD)
    return _with_labels(plot, labels, gutter), gutter, axis


def _skip_chart(window: Window, width: int, height: int) -> tuple[list[Line], int, Axis]:
    """The share of steps skipped."""
    gutter = 6
    cells = max(width - gutter, 1)
    share = Curve.of(window, "skipped", cells * 2).mean
    top = float(np.nan_to_num(share).max())
    axis = Axis(0, top or 1)
    plot = Plot(axis, cells, height)
    # However many skips there are elsewhere, one lifts the line off the floor.
    lifted = np.where(share > 0, np.maximum(share, axis.high / (height * 4 - 1)), share)
    plot.curve(lifted, RED + BOLD if top else DIM)
    labels = {height - 1: "0"} | ({0: _percent(top, 2)} if top else {})
    return _with_labels(plot, labels, gutter), gutter, axis


def _with_labels(plot: Plot, labels: dict[int, str], gutter: int) -> list[Line]:
    rows = enumerate(plot.lines())
    return [line((labels.get(y, "").rjust(gutter - 1) + " ", DIM), row) for y, row in rows]


def _labels(axis: Axis, height: int, spell: Callable[[float, int], str], rounded: bool) -> dict[int, str]:
    """Row to label: round values where there is room for them, else the extremes."""
    ticks = axis.ticks((height + 1) // 2) if rounded and height >= 6 else []
    ticks = ticks if len(ticks) > 1 else sorted({axis.low, axis.high})
    digits = next((n for n in range(3, 8) if len({spell(tick, n) for tick in ticks}) == len(ticks)), 8)
    rows = axis.dot_row(ticks, height * 4).astype(int) // 4
    return {int(row): spell(tick, digits) for row, tick in zip(rows, ticks, strict=True)}


def _power_of_two(value: float, digits: int) -> str:
    mantissa, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if mantissa == 0.5 and value != 1 else number(value, digits)


def _percent(share: float, digits: int) -> str:
    if share < 1e-4:
        return "<.01%"
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.{digits if share >= 0.001 else 1}g}%"


def timeline(view: View, window: Window, cells: int) -> Line:
    """How each stretch of steps ran. One eager step marks its whole cell, and R is a recapture."""
    at, records = window.binned(cells * 2)
    bits = np.zeros(cells, int)
    np.bitwise_or.at(bits, at // 2, records["modes"])
    modes: list[str] = []
    for cell in bits.tolist():
        ran = [mode for mode in (StepMode.EAGER, StepMode.WARMUP, StepMode.GRAPH) if cell >> mode & 1]
        modes.append(ran[0].name.lower() if ran else modes[-1] if modes else "")
    recaptures = [step + 1 for step in view.state.capture_steps[1:] if step + 1 >= window.first]
    marked = set((window.column(recaptures, cells * 2) // 2).tolist())
    track: Line = []
    stretches = groupby("R" if cell in marked else mode for cell, mode in enumerate(modes))
    for mode, stretch in stretches:
        size = len(list(stretch))
        track += line(("R" * size, MAGENTA + BOLD) if mode == "R" else _stretch(view, mode, size))
    return track


def _stretch(view: View, mode: str, size: int) -> tuple[str, Style]:
    label = f" {view.mode_label(mode)} "
    return (label if size >= len(label) else "").center(size, _TRACKS[mode]), MODE_STYLES.get(mode, DIM)


def _step_axis(window: Window, cells: int) -> Line:
    ticks = [
        int(tick) for tick in round_values(window.first, window.last, max(cells // 11, 1)) if tick % 1 == 0
    ]
    unit, suffix = next(
        (unit, suffix)
        for unit, suffix in ((10**6, "M"), (10**3, "k"), (1, ""))
        if unit == 1 or (window.last >= 2 * unit and all(tick % (unit // 10) == 0 for tick in ticks))
    )
    text = ""
    for tick, column in zip(ticks, window.column(ticks, cells * 2).tolist(), strict=True):
        label = f" {tick / unit:,.12g}{suffix} "
        start = column // 2 - len(label) // 2
        if len(text) <= start <= cells - len(label):
            text = text.ljust(start, "─") + label
    return line((text, DIM))
