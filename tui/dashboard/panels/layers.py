"""The table of the layers page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....core.protocol.state import RunState
from ...text import count, counted, number, one_line, seconds
from ..drawing import ink
from ..drawing.ink import BOLD, CYAN, DIM, KEY, PLAIN, RED, REVERSE, YELLOW, Line, line
from ..drawing.plot import BRAILLE, DOT_BITS
from ..reading.layer_table import Floats, LayerTable

_NAME = 22  # cells that a module's name has at least
_FLAT = 1.05  # a course that stays within this ratio is not stretched to fill its height


@dataclass(frozen=True)
class LayerColumn:
    key: str
    title: str
    width: int
    text: Callable[[float], str]
    alarming: float = math.inf  # from this value up
    has_course: bool = False


def _elements(value: float) -> str:
    """768, 12.3k, 1.5B"""
    for unit in ("", "k", "M"):
        if value < 999.5:
            return f"{value:.3g}{unit}" if value else ""
        value /= 1000
    return f"{value:.3g}B"


def _share(value: float) -> str:
    return "inf" if math.isinf(value) else "<1%" if 0 < value < 0.01 else f"{min(value, 99):.0%}"


COLUMNS = (
    LayerColumn("parameters", "params", 6, _elements),
    LayerColumn("gradient", "gradient", 8, lambda value: number(value, 3), has_course=True),
    LayerColumn("weight", "weights", 8, lambda value: number(value, 3), has_course=True),
    LayerColumn("overflows", "overflow", 8, count, 1),
    LayerColumn("underflow", "underflow", 9, _share, 0.2),
    LayerColumn("peak", "peak", 5, _share, 1),
    LayerColumn("forward", "forward", 8, seconds),
    LayerColumn("backward", "backward", 8, seconds),
)


class LayerReadings:
    """What the table shows at one moment."""

    def __init__(self, table: LayerTable, state: RunState) -> None:
        self.table, self.course = table, table.course(state.layer_samples)
        self.values = {"parameters": table.parameters, **(self.course[-1] if self.course else {})}
        # A sample may have no gradients, as of a skipped step.
        if known := [each for each in self.course if not np.isnan(each["gradient"]).all()]:
            self.values |= {name: known[-1][name] for name in ("gradient", "peak", "underflow")}
        self.has_gradients = bool(known)
        if profiles := [each for each in state.profiles.values() if each.modules]:
            self.values |= table.times(max(profiles, key=lambda each: each.time))
        self.columns = [each for each in COLUMNS if each.key in self.values]
        self._samples = state.layer_samples[-1].gradient_samples if state.layer_samples else 0
        path = state.overflow.module if state.overflow else ""
        self.culprit = table.paths.index(path) if path and path in table.paths else None

    def rows(self, shown: Sequence[int], selected: int, order: LayerColumn | None, width: int) -> list[Line]:
        """A heading, then one for each of `shown`."""
        columns, course = self._fitting(order, width)
        room = width - sum(
            each.width + 1 + (course + 1) * (each.has_course and course > 0) for each in columns
        )
        head = ink.fit(("  module", DIM), room)
        for column in columns:
            head += line(" ", (column.title.rjust(column.width), KEY if column is order else DIM))
            head += line(" " * (course + 1) * (column.has_course and course > 0))
        rows = [head]
        for at in shown:
            row = ink.fit(self._name(at, at == selected, order is not None, room), room)
            for column in columns:
                row += line(" ", self._cell(column, at))
                if column.has_course and course:
                    row += line(" ", (_spark([each[column.key][at] for each in self.course], course), CYAN))
            rows.append(row)
        return rows

    def detail(self, at: int, width: int) -> Line:
        """All that is known of one module, as far as there is room."""
        known = {key: float(values[at]) for key, values in self.values.items() if not np.isnan(values[at])}
        parts: list[ink.Part] = [
            (_tail(one_line(self.table.paths[at]), width), BOLD),
            one_line(self.table.layers.kinds[at]),
        ]
        if known.get("overflows"):
            parts.append(
                (f"overflowed in {count(known['overflows'])} of {counted(self._samples, 'sample')}", RED)
            )
        if "forward" in known:
            parts.append(f"{seconds(known['forward'])} forward, {seconds(known['backward'])} backward")
        if "peak" in known:
            parts.append(f"largest gradient at {_share(known['peak'])} of fp16's limit")
        return ink.joined([*parts, counted(int(known["parameters"]), "parameter")], width)

    def _fitting(self, order: LayerColumn | None, width: int) -> tuple[list[LayerColumn], int]:
        """The columns that there is room for, and the cells of a course."""
        columns = list(self.columns)

        def spare() -> int:
            return width - _NAME - sum(each.width + 1 for each in columns)

        for key in ("peak", "backward", "forward", "underflow", "parameters", "weight", "overflows"):
            if spare() < 8:
                columns = [each for each in columns if each.key != key or each is order]
        return columns, max(min(spare() // 2 - 1, max(spare() // 4, 4), 12), 0)

    def _name(self, at: int, selected: bool, whole_path: bool, room: int) -> Line:
        table, kind = self.table, one_line(self.table.layers.kinds[at])
        hides = self.culprit is not None and at in table.folded and not whole_path
        hides = hides and table.paths[self.culprit or 0].startswith(f"{table.paths[at]}.")
        style = (RED + BOLD if at == self.culprit or hides else PLAIN) + (REVERSE if selected else PLAIN)
        mark = ("▶" if selected else "!" if at == self.culprit or hides else " ", RED if style.color else KEY)
        if whole_path:
            return line(mark, " ", (_tail(one_line(table.paths[at]) or kind, room - 2), style))
        fold = "▸ " if at in table.folded else "▾ " if table.parts[at] else "  "
        name, indent = one_line(table.layers.names[at]), " " * min(table.depths[at], room // 3)
        label = line(mark, " ", indent, (fold, DIM), (name or kind, style))
        return ink.joined([label, (kind if name else "", DIM)], room, gap=" ")

    def _cell(self, column: LayerColumn, at: int) -> ink.Part:
        value = float(self.values[column.key][at])
        if math.isnan(value):
            return ("-" if self.table.parameters[at] else "").rjust(column.width), DIM
        style = PLAIN if value else DIM
        if value >= column.alarming:
            style = YELLOW if column.key == "underflow" else RED + BOLD
        return column.text(value).rjust(column.width), style


def _tail(path: str, width: int) -> str:
    return path if len(path) <= width else "…" + path[len(path) - max(width - 1, 0) :]


def _spark(course: Sequence[float] | Floats, width: int) -> str:
    """Two samples a cell, on a log axis. One that is not finite fills its height."""
    values = [each for each in course if not math.isnan(each)][-2 * width :]
    logs = [math.log(each) for each in values if 0 < each < math.inf] or [0]
    middle, span = (max(logs) + min(logs)) / 2, max(max(logs) - min(logs), math.log(_FLAT))
    cells = [0] * width
    for x, value in enumerate(values, 2 * width - len(values)):
        height = min(int(((math.log(value) - middle) / span + 0.5) * 4), 3) if 0 < value < math.inf else 0
        dots = DOT_BITS[:, x % 2].sum() if math.isinf(value) else DOT_BITS[3 - max(height, 0), x % 2]
        cells[x // 2] |= int(dots)
    return "".join(chr(BRAILLE + each) if each else " " for each in cells)
