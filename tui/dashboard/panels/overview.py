"""The main page: which panels there is room for, and where they go."""

from itertools import pairwise

from ...text import one_line, seconds
from ..drawing import ink
from ..drawing.ink import BOLD, CYAN, DIM, GREEN, RED, Line, line
from ..drawing.plot import Window
from ..view import View
from . import charts, gauges, header, log
from .banners import banners

_SIDE_FROM = 100  # columns at which the figures get a column of their own
_SIDE_HEIGHT = 14
_CHART_HEIGHT = 8


def overview(view: View, width: int, height: int) -> list[Line]:
    window = Window.of(view.state.history.series(), view.span)
    top: list[Line] = []
    for banner in banners(view):
        rows = banner.draw(view.folder, width, 2 if height < 28 else 4)
        if not top or len(top) + len(rows) <= height // 3:
            top += rows
    ranks = gauges.ranks(view, width, 2 if height < 28 else 4)
    room = height - len(top) - len(ranks)
    if room < _CHART_HEIGHT:
        ranks, room = [], height - len(top)

    small = charts.strip_metrics(view, width)
    log_height = min(max(room // 6 + 1, 4), 12) if room >= _CHART_HEIGHT + 6 else 0
    strip_height = min(max(room // 5 + 1, 4), 10) if small and room >= _CHART_HEIGHT + 9 else 0
    if log_height and not view.state.totals.step:
        log_height = max(log_height, min(room - 12, room // 2))
    if strip_height:
        strip = charts.strip(view, window, small, width, strip_height)
    else:
        readings = ink.joined((charts.reading(view, name, width) for name in small), width - 2)
        strip = [line(" ", readings)] if small else []
    return [
        *top,
        *_middle(view, window, width, room - log_height - len(strip)),
        *ranks,
        *strip,
        *(_log(view, width, log_height) if log_height else ()),
    ]


def glance(view: View, width: int, height: int) -> list[Line]:
    """For a terminal too small for panels."""
    warnings = [line((banner.title, banner.style + BOLD)) for banner in banners(view)[:1]]
    phases = view.state.phases
    busy = line((one_line(phases[-1].name), CYAN)) if phases and phases[-1].name != "training" else []
    rows = [
        ink.joined([header.badges(view), header.run_name(view)], width, gap=" "),
        *warnings,
        header.progress(view, width),
        charts.reading(view, view.metric, width) if view.metrics else [],
        busy if busy and not view.over else gauges.speed(view, width),
    ]
    rows = [row for row in rows if row]
    if height - len(rows) >= 5 and width >= 20 and view.metrics:
        window = Window.of(view.state.history.series(), view.span)
        rows += charts.large_chart(view, window, width, height - len(rows))
    return rows


def _middle(view: View, window: Window, width: int, height: int) -> list[Line]:
    if width >= _SIDE_FROM and height >= _SIDE_HEIGHT:
        side = min(max(width // 3 + 2, 40), 48)
        return ink.beside(_main(view, window, width - side, height), gauges.column(view, side, height))
    folded = gauges.folded(view, width)
    return [*(_main(view, window, width, height - 2) if height >= 6 else ()), *folded]


def _main(view: View, window: Window, width: int, height: int) -> list[Line]:
    if len(window.series):
        return charts.large_chart(view, window, width, height)
    rows = _phases(view, width - 4)[-(height - 2) :]
    margin: list[Line] = [[] for _ in range(min((height - 2 - len(rows)) // 2, 1))]
    return ink.box([*margin, *rows], width, height, title=("start-up", BOLD))


def _phases(view: View, width: int) -> list[Line]:
    """Each phase with its time, the current one ticking, so that a slow import never looks like a hang."""
    phases = list(view.state.phases)
    if not phases:
        waiting = (
            "the run ended before it began" if view.over else f"{header.spinner(view)} waiting for the run"
        )
        return [line(" ", (waiting, DIM))]
    rows = []
    for phase, (start, end) in zip(
        phases, pairwise([*(each.time for each in phases), view.now]), strict=True
    ):
        mark = ("✓", GREEN)
        if phase is phases[-1]:
            mark = ("✗", RED) if view.over else (header.spinner(view), CYAN)
        name = (one_line(phase.name).ljust(11), BOLD if phase is phases[-1] else ink.PLAIN)
        took = max(end - start, 0)
        clock = f"{took:.1f} s" if took < 60 else seconds(took)
        rows.append(line(" ", mark, " ", name, clock.rjust(7), "  ", (one_line(phase.detail), DIM)))
    return rows


def _log(view: View, width: int, height: int) -> list[Line]:
    rows = log.tail(view, width - 4, height - 2)
    return ink.box(rows, width, height, title=("events and output", BOLD), note=ink.hints([("o", "all")]))
