"""Compared runs, one a row: each one's mark, the settings that differ, and its figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from rich.style import Style

from ....core.protocol.ranking import best_of
from ....core.protocol.settings import differing_settings, setting_text, short_keys
from ...text import count, number, one_line
from ..board import Board
from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, KEY, MAGENTA, PLAIN, RED, YELLOW, Line, line
from ..reading.values import Metric
from ..view import STATUS_STYLES, View
from . import readings

_MARKS = "123456789" + ascii_uppercase
_INKS = (CYAN, YELLOW, MAGENTA, GREEN, BLUE, RED, PLAIN)
_GAP = 2
_WIDEST_SETTING = 18


@dataclass(frozen=True)
class _LegendColumn:
    heading: str
    cells: list[Line]
    widest: int = 40

    @property
    def width(self) -> int:
        return min(max(ink.length(self.heading), *map(ink.length, self.cells)), self.widest)


def run_mark(index: int) -> tuple[str, Style]:
    return _MARKS[index] if index < len(_MARKS) else "+", _INKS[index % len(_INKS)]


def differences(views: Sequence[View]) -> list[tuple[str, str, list[str]]]:
    """Each setting's whole key, its short one, and every run's value."""
    configs = [view.state.config for view in views]
    differing = differing_settings(configs)
    names = short_keys(differing)

    def cell(key: str, value: object, config: object) -> str:
        return "?" if config is None else "-" if value is None else one_line(setting_text(key, value))

    return [
        (
            one_line(key),
            one_line(names[key]),
            [cell(key, *each) for each in zip(values, configs, strict=True)],
        )
        for key, values in differing.items()
    ]


def legend(board: Board, width: int, most: int) -> list[Line]:
    """A row of headings, and at most `most` runs."""
    views, metric = board.views, board.metric
    listed = ink.around(board.selected, len(views), most)
    where = f"{listed.start + 1}-{listed.stop} of {len(views)}" if len(listed) < len(views) else "run"
    names = _LegendColumn(
        f"    {where}", [_name(board, index) for index in range(len(views))], max(width // 4, 16)
    )
    status = _LegendColumn("", [_status(view) for view in views])
    value = _LegendColumn(
        readings.label(metric), [readings.figure(board, view, metric) for view in views], 24
    )
    settings = [
        _LegendColumn(name, [line(each) for each in values], _WIDEST_SETTING)
        for _, name, values in differences(views)
    ]
    best, extras = _best(views), _extras(board)
    room = width - 1 - sum(each.width + _GAP for each in (names, status, value, *best))
    kept = _fitting(settings, room)
    if len(kept) < len(settings):
        kept = _fitting(settings, room - len(f"+{len(settings)} i") - _GAP)
        kept.append(_LegendColumn(f"+{len(settings) - len(kept)} i", [[]] * len(views)))
    extras = _fitting(extras, room - sum(each.width + _GAP for each in kept))
    columns = [names, status, *kept, value, *best, *extras]
    widths = [each.width for each in columns]

    def row(cells: Sequence[ink.Part]) -> Line:
        return line(" ", ink.joined(map(ink.fit, cells, widths), gap=" " * _GAP))

    return [
        row([(each.heading, DIM) for each in columns]),
        *(row([c.cells[at] for c in columns]) for at in listed),
    ]


def _fitting(columns: list[_LegendColumn], room: int) -> list[_LegendColumn]:
    kept = []
    for column in columns:
        if column.width + _GAP <= room:
            kept.append(column)
            room -= column.width + _GAP
    return kept


def _name(board: Board, index: int) -> Line:
    (mark, style), chosen = run_mark(index), index == board.selected
    name = (board.views[index].name, style + BOLD if chosen else style)
    return line(("▶ " if chosen else "  ", KEY), (mark, style + BOLD), " ", name)


def _status(view: View) -> Line:
    state = view.state
    if view.over and not state.ended:
        return line(("lost", RED))
    if not view.over and view.link.state not in ("live", "read-only"):
        return line((view.link.state, YELLOW))
    if state.stalled and not view.over:
        return line(("stalled", RED))
    return line((state.status.status, STATUS_STYLES[state.status.status]))


def _best(views: Sequence[View]) -> list[_LegendColumn]:
    """By the criterion of the first run that has a best validation; the winner is starred."""
    criterion = next((view.state.criterion for view in views if view.state.best_validation), None)
    if criterion is None:
        return []
    bests = [best_of(view.state.validations, criterion) for view in views]
    values = [best.metrics[criterion.metric] if best else None for best in bests]
    winner = min(values, key=criterion.cost)
    cells = [
        [] if value is None else line((f"{number(value)} *", BOLD) if value == winner else number(value))
        for value in values
    ]
    return [_LegendColumn(f"best {readings.label(Metric(criterion.metric, validated=True))}", cells, 20)]


def _extras(board: Board) -> list[_LegendColumn]:
    views = board.views
    steps = [min(board.cursor(view) or view.state.totals.step, view.state.totals.step) for view in views]
    paces = [view.state.steps_per_second for view in views]
    return [
        _LegendColumn("step", [line(count(step)) for step in steps]),
        _LegendColumn("steps/s", [line(number(pace, 3) if pace else "") for pace in paces]),
    ]
