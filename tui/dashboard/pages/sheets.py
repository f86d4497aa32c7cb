"""The pages of text that scroll."""

from typing import ClassVar

from textual.binding import BindingType

from ....core.protocol import events as ev
from ....core.protocol.findings import Finding
from ...text import tally
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, Line, line
from ..panels import findings, gauges, kernels, log, memory
from ..panels.about import about
from ..panels.help import manual
from ..terminal import key
from .frame import Keys
from .page import SCROLLING, Page


class Sheet(Page):
    """A page of text that scrolls."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *SCROLLING,
        key("q", "back"),
    ]
    top = 0  # the first row on screen
    _room = 1
    _last_top = 0

    def keys(self) -> tuple[Keys, Keys]:
        return [("↑↓", "scroll")], [("esc", "back")]

    def scrolled(self, title: ink.Part, rows: list[Line], width: int, height: int, tiny: bool) -> list[Line]:
        """`rows` are `width - 4` wide."""
        self._room = max(height if tiny else height - 2, 1)
        self._last_top = max(len(rows) - self._room, 0)
        self.top = min(self.top, self._last_top)
        shown = rows[self.top : self.top + self._room]
        where = f"{self.top + 1}-{self.top + len(shown)} of {len(rows)}" if self._last_top else ""
        return shown if tiny else ink.box(shown, width, height, title=title, note=(where, DIM))

    def action_move(self, by: int) -> None:
        self.scroll_rows(by)

    def action_turn(self, by: int) -> None:
        self.scroll_rows(by * max(self._room - 1, 1))

    def scroll_rows(self, by: int) -> None:
        self.top = max(min(self.top + by, self._last_top), 0)

    @property
    def at_end(self) -> bool:
        return self.top >= self._last_top


class Help(Sheet):
    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        return self.scrolled(("help", BOLD), manual(width - 4), width, height, tiny)


class About(Sheet):
    def keys(self) -> tuple[Keys, Keys]:
        runs = [(f"1-{min(len(self.board.views), 9)}", "run")] if len(self.board.views) > 1 else []
        return [("↑↓", "scroll"), *runs], [("esc", "back")]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        rows = about(self.view, self.board.views, width - 4)
        return self.scrolled(("what this run is", BOLD), rows, width, height, tiny)


class Gauges(Sheet):
    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        view, ranks = self.view, gauges.rank_count(self.view)
        rows = gauges.column(view, max(min(width - 4, 72), 24))
        if ranks > 1:
            rows[:0] = [gauges.rank_line(view, rank, width - 4) for rank in range(ranks)]
        return self.scrolled(("ranks and gauges" if ranks > 1 else "gauges", BOLD), rows, width, height, tiny)


class Profile(Sheet):
    def keys(self) -> tuple[Keys, Keys]:
        return [("p", "profile again"), ("m", "mode"), ("t", "all modules"), ("↑↓", "scroll")], [
            ("esc", "back")
        ]

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        return self.scrolled(("profile", BOLD), kernels.report(self.view, width - 4), width, height, tiny)


class MemoryPage(Sheet):
    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        self.controls.show_interest("memory")
        return self.scrolled(("memory", BOLD), memory.split(self.view, width - 4), width, height, tiny)


class OutputPage(Sheet):
    BINDINGS: ClassVar[list[BindingType]] = [key("tab", "filter")]
    _SHOWN = ("events and output", "output", "events")
    _filter = 0
    _held: list[ev.Event] | None = None  # the log as it was when the user scrolled back

    def keys(self) -> tuple[Keys, Keys]:
        return [("↑↓", "scroll"), ("end", "follow"), ("tab", "output or events only")], [("esc", "back")]

    def action_select(self, index: int) -> None:
        super().action_select(index)
        self._held = None

    def action_filter(self) -> None:
        self._filter, self._held = (self._filter + 1) % len(self._SHOWN), None

    def scroll_rows(self, by: int) -> None:
        super().scroll_rows(by)
        self._held = None if self.at_end else self._held or self.view.state.shown_log

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        shown = self._SHOWN[self._filter]
        events = self._held or self.view.state.shown_log
        kept = (each for each in events if ("output" if isinstance(each, ev.Output) else "events") in shown)
        rows = log.whole(self.view, kept, width - 4) or [line(("Nothing yet.", DIM))]
        if self._held is None:
            self.top = len(rows)
        return self.scrolled((shown, BOLD), rows, width, height, tiny)


class FindingsPage(Sheet):
    _selected = 0

    def keys(self) -> tuple[Keys, Keys]:
        keys = [("↑↓", "select"), ("e", "edit"), ("r", "reload and recapture"), ("pgup/dn", "scroll")]
        return [*keys, ("v", "verify")], [("esc", "back")]

    def finding(self) -> Finding | None:
        found = findings.in_order(self.view.state.findings)
        self._selected = max(min(self._selected, len(found) - 1), 0)
        return found[self._selected] if found else None

    def action_move(self, by: int) -> None:
        if len(self.view.state.findings) == 1:
            self.scroll_rows(by)
        else:
            self._selected, self.top = self._selected + by, 0

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        state, chosen = self.view.state, self.finding()
        if chosen is None:
            text = "The doctor has found nothing" + (" in the way of replay." if state.graph else " so far.")
            return self.scrolled(("findings", BOLD), ink.wrap(text, width - 4), width, height, tiny)
        listed = findings.listing(
            findings.in_order(state.findings), self._selected, width - 4, height // 4 or 1
        )
        title = ink.joined([("findings", BOLD), tally(state.findings) or "nothing to fix"])
        note = (f"{self._selected + 1} of {len(state.findings)}", DIM)
        top = listed if tiny else ink.box(listed, width, title=title, note=note)
        room, folder = height - len(top), self.view.folder
        detail = findings.detail(chosen, folder, width - 4, context=max((room - 12) // 2, 2))
        return [*top, *self.scrolled(findings.title(chosen, folder), detail, width, room, tiny)]
