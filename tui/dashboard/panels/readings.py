"""A metric's name and value as text: the latest, or the one at the cursor."""

import math

import numpy as np
from rich.style import Style

from ...text import count, number, one_line
from ..board import Board
from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, MAGENTA, RED, YELLOW, Line, line
from ..reading.values import Metric
from ..view import View

_COLOURS = {"loss": CYAN, "loss_scale": MAGENTA, "lr": BLUE, "skipped": RED, "grad_norm": YELLOW}
_TITLES = {"loss_scale": "loss scale", "grad_norm": "grad norm"}


def colour(metric: Metric) -> Style:
    return MAGENTA if metric.validated else _COLOURS.get(metric.name, GREEN)


def _ink(board: Board, metric: Metric) -> Style:
    """Among compared runs, a colour stands for a run."""
    return colour(metric) + BOLD if board.alone else BOLD


def label(metric: Metric) -> str:
    return ("val " if metric.validated else "") + one_line(_TITLES.get(metric.name, metric.name))


def power_of_two(value: float, digits: int) -> str:
    mantissa, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if mantissa == 0.5 and value != 1 else number(value, digits)


def every_digit(value: float) -> str:
    """The fewest that tell a float32 from its neighbours."""
    single = np.float32(value)
    if value == 0 or 1e-4 <= abs(value) < 1e9:
        return np.format_float_positional(single, trim="-")
    return np.format_float_scientific(single, trim="-", exp_digits=1).replace("+", "")


def figure(board: Board, view: View, metric: Metric) -> Line:
    if board.viewport.cursor:
        return _at_cursor(board, view, metric)
    state, name = view.state, metric.name
    if metric == Metric("skipped"):
        return line((count(state.totals.skipped), RED + BOLD if state.totals.skipped else BOLD))
    value = last_validated(view, name) if metric.validated else state.totals.latest.get(name)
    if value is None:
        return []
    text = power_of_two(value, 4) if name == "loss_scale" else number(value)
    return line((text, _ink(board, metric) if math.isfinite(value) else RED + BOLD))


def last_validated(view: View, name: str) -> float | None:
    return next(
        (each.metrics[name] for each in reversed(view.state.validations) if name in each.metrics), None
    )


def _at_cursor(board: Board, view: View, metric: Metric) -> Line:
    if (readout := board.readout(view, metric)) is None:
        return []
    value, style, cursor = readout.value, _ink(board, metric), board.cursor(view)
    if not math.isfinite(value):
        text, style = "not finite", RED + BOLD
    elif not readout.exact:
        text = f"≈{number(value)}"
    elif metric.name == "skipped":
        text, style = ("yes", style) if value else ("no", BOLD)
    else:
        text = power_of_two(value, 8) if metric.name == "loss_scale" else every_digit(value)
    elsewhere = f" at {count(readout.step)}" if readout.placed and readout.step != cursor else ""
    return line((text, style), (elsewhere, DIM))


def reading(board: Board, metric: Metric, width: int) -> Line:
    """The selected run's. Where name and value do not fit, the name gives way."""
    value = figure(board, board.view, metric)
    value = line(("▶ ", ink.KEY), value) if value and not board.alone else value
    room, name = width - ink.length(value) - bool(value), label(metric)
    name = name.split()[-1] if metric.name in _TITLES and len(name) > room else name
    return line(ink.clip((name, BOLD), max(room, min(width // 3, len(name)))), " " * bool(value), value)
