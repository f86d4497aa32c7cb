"""The layers page: the module tree, to fold, sort and filter."""

from typing import ClassVar

from textual.binding import BindingType

from ...text import count, counted, one_line
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, Line
from ..panels.layers import LayerColumn, LayerReadings
from ..prompt import Prompt
from ..reading.layer_table import LayerTable
from ..terminal import key
from .frame import Keys
from .page import SCROLLING, Page


class LayersPage(Page):
    BINDINGS: ClassVar[list[BindingType]] = [
        *SCROLLING,
        key("left", "fold"),
        key("right", "unfold"),
        key("enter", "open"),
        key("plus,equals_sign", "deepen(1)"),
        key("minus,underscore", "deepen(-1)"),
        key("s,tab", "sort(1)"),
        key("shift+tab", "sort(-1)"),
        key("S,shift+s", "reverse"),
        key("slash", "filter"),
        key("q", "back"),
    ]
    _table: LayerTable | None = None
    _order: LayerColumn | None = None  # None: as in the model
    _rising = False
    _filter = ""
    _selected: int | None = None  # a module; None: the first row
    _room = 1

    def keys(self) -> tuple[Keys, Keys]:
        moves = [("enter", "show in the tree")] if self._flat else [("←→", "fold"), ("+-", "depth")]
        sorts = [("s", "sort"), *([("S", "reverse")] if self._order else [])]
        return [("↑↓", "select"), *moves, *sorts, ("/", "filter"), ("u", "memory"), ("p", "time")], [
            ("esc", "back")
        ]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        self.controls.show_interest("layers")
        if (readings := self._readings()) is None:
            why = "This run recorded no layers." if self.view.over else "No layers have been seen yet."
            text = ink.wrap(why, width - 4, DIM)
            return text if tiny else ink.box(text, width, height, title=("layers", BOLD))
        rows, place = self._rows(readings)
        inner, self._room = width if tiny else width - 4, max(height - (1 if tiny else 4), 1)
        shown = [rows[each] for each in ink.around(place, len(rows), self._room)]
        table = readings.rows(shown, rows[place] if rows else -1, self._order, inner)
        if tiny:
            return table
        detail = readings.detail(rows[place], inner) if rows else ink.line(("No module matches.", DIM))
        samples = self.view.state.layer_samples
        title: list[ink.Part] = [
            ("layers", BOLD),
            f"at step {count(samples[-1].step)}" if samples else "",
            f"by {self._order.title}, {'lowest' if self._rising else 'highest'} first" if self._order else "",
            f"/{one_line(self._filter)}" if self._filter else "",
            ("" if readings.has_gradients else "no gradients seen", DIM),
        ]
        note = f"{count(min(place + 1, len(rows)))} of {counted(len(rows), 'row')}"
        body = [*ink.block(table, inner, height - 3), detail]
        return ink.box(body, width, height, title=ink.joined(title), note=(note, DIM))

    def action_move(self, by: int) -> None:
        rows, place = self._rows(self._readings())
        if rows:
            self._selected = rows[min(max(place + by, 0), len(rows) - 1)]

    def action_turn(self, by: int) -> None:
        self.action_move(by * max(self._room - 1, 1))

    def action_fold(self) -> None:
        """Or go up to the module that it is a part of."""
        if (at := self._current()) is not None and (table := self._table) and not self._flat:
            if table.parts[at] and at not in table.folded:
                table.folded.add(at)
            elif table.layers.parents[at] >= 0:
                self._selected = table.layers.parents[at]

    def action_unfold(self) -> None:
        if (at := self._current()) is not None and self._table and not self._flat:
            self._table.folded.discard(at)

    def action_open(self) -> None:
        if (at := self._current()) is None or (table := self._table) is None:
            return
        if self._flat:
            self._order, self._filter, self._selected = None, "", at
            table.reveal(at)
        elif table.parts[at]:
            table.folded ^= {at}

    def action_deepen(self, by: int) -> None:
        if self._readings() and (table := self._table):
            rows = table.tree_rows()
            closed = [table.depths[at] for at in rows if at in table.folded]
            deepest = max(table.depths[at] for at in rows)
            table.unfold_to(min(closed, default=deepest) + 1 if by > 0 else deepest - 1)

    def action_sort(self, by: int) -> None:
        if readings := self._readings():
            orders = [None, *readings.columns]
            now = orders.index(self._order) if self._order in orders else 0
            self._order, self._rising, self._selected = orders[(now + by) % len(orders)], False, None

    def action_reverse(self) -> None:
        if self._order:
            self._rising, self._selected = not self._rising, None

    def action_filter(self) -> None:
        def change(text: str) -> None:
            self._filter, self._selected = text.strip(), None

        self.board.prompt = Prompt("Modules whose path or class has:", change, change, self._filter)

    @property
    def _flat(self) -> bool:
        return bool(self._order or self._filter)

    def _current(self) -> int | None:
        rows, place = self._rows(self._readings())
        return rows[place] if rows else None

    def _readings(self) -> LayerReadings | None:
        state, table = self.view.state, self._table
        if state.layers is None or not state.layers.names:
            return None
        if table is not None and table.layers is state.layers:
            return LayerReadings(table, state)
        self._table = LayerTable(state.layers)
        readings = LayerReadings(self._table, state)
        if table is not None and table.paths == self._table.paths:  # as after a reconnection
            self._table.folded = table.folded
        elif (culprit := readings.culprit) is not None:
            self._table.reveal(culprit)
            self._selected = culprit
        else:
            self._selected = None
        return readings

    def _rows(self, readings: LayerReadings | None) -> tuple[list[int], int]:
        """The modules that have a row, and the place of the selected one."""
        if readings is None:
            return [], 0
        table, selected = readings.table, self._selected
        if self._order is not None and self._order.key in readings.values:
            rows = table.ranked_rows(readings.values[self._order.key], self._rising)
        else:
            rows = list(range(len(table.paths))) if self._filter else table.tree_rows()
        if words := self._filter.lower().split():
            texts = ((at, f"{table.paths[at]} {table.layers.kinds[at]}".lower()) for at in rows)
            rows = [at for at, text in texts if all(word in text for word in words)]
        while selected is not None and selected >= 0 and selected not in rows:  # it was folded away
            selected = table.layers.parents[selected]
        return rows, rows.index(selected) if selected is not None and selected >= 0 else 0
