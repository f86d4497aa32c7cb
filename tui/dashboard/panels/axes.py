"""What runs along the bottom of the large chart: the timeline of modes, and the steps or times."""

import math
from itertools import groupby

import numpy as np
from rich.style import Style

from ....core.protocol.events import StepMode
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, MAGENTA, Line, line
from ..drawing.plot import TimeScale, Window, round_values
from ..view import MODE_STYLES, View

_TRACKS = {"warmup": "·", "eager": "╍", "graph": "━", "": " "}
_TICK_EVERY = 11  # cells, at least
_TIME_STEPS = [*(n * unit for unit in (1, 60) for n in (1, 2, 5, 10, 30)), *(n * 3600 for n in (1, 2, 6, 12))]
_DAY = 86_400


def timeline(view: View, window: Window, cells: int) -> Line:
    """How each stretch of steps ran. One eager step marks its whole cell, and R is a recapture."""
    records, bits = window.series.records, np.zeros(cells, "u1")
    np.bitwise_or.at(bits, window.column(records["first"], cells * 2) // 2, records["modes"])
    modes: list[str] = []
    for cell in bits.tolist():
        ran = [mode for mode in (StepMode.EAGER, StepMode.WARMUP, StepMode.GRAPH) if cell >> mode & 1]
        modes.append(ran[0].name.lower() if ran else modes[-1] if modes else "")
    recaptures = [step + 1 for step in view.state.capture_steps[1:] if window.first <= step + 1]
    recaptures = [step for step in recaptures if step <= window.last + 1]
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


def ruler(window: Window, cells: int) -> Line:
    text = ""
    for column, label in _time_ticks(window.time, cells) if window.time else _step_ticks(window, cells):
        start = column // 2 - len(label) // 2 - 1
        if len(text) <= start <= cells - len(label) - 2:
            text = f"{text.ljust(start, '─')} {label} "
    return line((text, DIM))


def tagged(foot: Line, tag: Line, middle: int, width: int) -> Line:
    """`tag` over the ruler, about cell `middle`. A label that it would cut goes."""
    size = ink.length(tag)
    start, text = max(min(middle - size // 2, width - size), 0), "".join(part.text for part in foot)
    before, after = text[:start].ljust(start, "─"), text[start + size :]
    before = before[: before.rfind("─") + 1].ljust(start, "─")
    after = after[after.find("─") :].rjust(len(after), "─") if "─" in after else ""
    return line((before, DIM), tag, (after, DIM))


def _step_ticks(window: Window, cells: int) -> list[tuple[int, str]]:
    most = max(cells // max(_TICK_EVERY, len(f"{window.last:,}") + 3), 1)
    ticks = [int(tick) for tick in round_values(window.first, window.last, most) if tick % 1 == 0]
    unit, suffix = next(
        (unit, suffix)
        for unit, suffix in ((10**6, "M"), (10**3, "k"), (1, ""))
        if unit == 1 or (window.last >= 2 * unit and all(tick % (unit // 10) == 0 for tick in ticks))
    )
    labels = [f"{tick / unit:,.12g}{suffix}" for tick in ticks]
    return list(zip(window.column(ticks, cells * 2).tolist(), labels, strict=True))


def _time_ticks(scale: TimeScale, cells: int) -> list[tuple[int, str]]:
    most = max(cells // _TICK_EVERY, 2)
    least = (scale.end - scale.start) / most
    if least <= 0.5:
        ticks = round_values(scale.start, scale.end, most)
    else:
        step = next((each for each in _TIME_STEPS if each >= least), math.ceil(least / _DAY) * _DAY)
        ticks = [n * step for n in range(math.ceil(scale.start / step), int(scale.end // step) + 1)]
    return list(zip(scale.column(ticks, cells * 2).tolist(), map(_duration, ticks), strict=True))


def _duration(seconds: float) -> str:
    """1.25s, 2m, 1h30m"""
    minutes, rest = divmod(round(seconds, 6), 60)
    hours, minutes = divmod(minutes, 60)
    parts = zip((*divmod(hours, 24), minutes, round(rest, 6)), "dhms", strict=True)
    return (
        "".join(f"{f'{amount:f}'.rstrip('0').rstrip('.')}{unit}" for amount, unit in parts if amount) or "0"
    )
