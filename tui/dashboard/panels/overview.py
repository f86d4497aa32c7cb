"""The main page: which panels there is room for, and where they go."""

from itertools import pairwise

from ...text import one_line, seconds
from ..board import Board
from ..drawing import ink
from ..drawing.ink import BOLD, CYAN, DIM, GREEN, RED, Line, line
from ..view import View
from . import charts, gauges, header, log, metrics, readings
from .banners import Banner, banners
from .legend import legend

_SIDE_FROM = 100  # columns at which the figures get a column of their own
_SIDE_HEIGHT = 14
_CHART_HEIGHT = 8


def overview(board: Board, width: int, height: int) -> list[Line]:
    return (_one_run if board.alone else _compared)(board, width, height)


def _one_run(board: Board, width: int, height: int) -> list[Line]:
    view = board.view
    top = _banners(view, banners(view), width, height)
    ranks = gauges.ranks(view, width, 2 if height < 28 else 4)
    room = height - len(top) - len(ranks)
    if room < _CHART_HEIGHT:
        ranks, room = [], height - len(top)

    log_height = min(max(room // 6 + 1, 4), 12) if room >= _CHART_HEIGHT + 6 else 0
    if log_height and not view.state.totals.step:
        log_height = max(log_height, min(room - 12, room // 2))
    strip = _strip(board, width, min(max(room // 5 + 1, 4), 10) if room >= _CHART_HEIGHT + 9 else 0)
    return [
        *top,
        *_middle(board, width, room - log_height - len(strip)),
        *ranks,
        *strip,
        *(_log(view, width, log_height) if log_height else ()),
    ]


def _compared(board: Board, width: int, height: int) -> list[Line]:
    """The legend says that a run has ended, so only the selected run's other banners are shown."""
    rows = legend(board, width, max(height // 2 - 2, 1))
    pressing = [banner for banner in banners(board.view) if not banner.routine]
    top = _banners(board.view, pressing, width, height)
    top = top if height - len(rows) - len(top) >= _CHART_HEIGHT else []
    room = height - len(rows) - len(top)
    strip = _strip(board, width, min(room // 3, 10) if room >= 2 * _CHART_HEIGHT + 2 else 0)
    return [*top, *rows, *_main(board, width, room - len(strip)), *strip]


def glance(board: Board, width: int, height: int) -> list[Line]:
    """For a terminal too small for panels."""
    view = board.view
    warnings = [line((banner.title, banner.style + BOLD)) for banner in banners(view)[:1]]
    phases = view.state.phases
    busy = line((one_line(phases[-1].name), CYAN)) if phases and phases[-1].name != "training" else []
    name = header.run_name(board)
    brief = ink.length(header.badges(view)) + 1 + ink.length(name) > width
    rows = [
        ink.joined([header.badges(view, brief), name], width, gap=" "),
        *warnings,
        header.progress(view, width),
        readings.reading(board, board.metric, width) if board.metrics else [],
        busy if busy and not view.over else gauges.speed(view, width),
    ]
    rows = [row for row in rows if row]
    if height - len(rows) >= 5 and width >= 20 and board.metrics:
        rows += charts.large_chart(board, width, height - len(rows))
    return rows


def _banners(view: View, found: list[Banner], width: int, height: int) -> list[Line]:
    top: list[Line] = []
    for banner in found:
        rows = banner.draw(view.folder, width, 2 if height < 28 else 4)
        if not top or len(top) + len(rows) <= height // 3:
            top += rows
    return top


def _strip(board: Board, width: int, height: int) -> list[Line]:
    """Small charts, if `height` is not 0, and a line for the metrics that get none."""
    large = board.metric
    charted, flat = charts.by_interest(board, [metric for metric in board.metrics if metric != large])
    if not height or not charted:
        return metrics.values_line(board, [*charted, *flat], 0, width)
    small = charted[: charts.strip_room(charted, width)]
    hidden = len(charted) - len(small)
    if flat:
        return [
            *metrics.side_by_side(board, small, 0, width, height),
            *metrics.values_line(board, flat, hidden, width),
        ]
    return metrics.side_by_side(board, small, hidden, width, height)


def _middle(board: Board, width: int, height: int) -> list[Line]:
    if width >= _SIDE_FROM and height >= _SIDE_HEIGHT:
        side = min(max(width // 3 + 2, 40), 48)
        return ink.beside(_main(board, width - side, height), gauges.column(board.view, side, height))
    folded = [row for row in gauges.folded(board.view, width) if ink.length(row) > 1]
    return [*(_main(board, width, height - len(folded)) if height >= 6 else ()), *folded]


def _main(board: Board, width: int, height: int) -> list[Line]:
    if any(len(view.state.history.series()) for view in board.shown):
        return charts.large_chart(board, width, height)
    rows = _phases(board.view, width - 4)[-(height - 2) :]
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
