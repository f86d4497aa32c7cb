"""What every screen has: the header, a body, the latest notice and a line of keys."""

from collections.abc import Mapping, Sequence

from textual.app import ComposeResult
from textual.screen import Screen

from ...text import plain, shorten_paths
from ..board import Board
from ..controls import Controls
from ..drawing import ink
from ..drawing.canvas import Canvas
from ..drawing.ink import REVERSE, Line, line
from ..panels.header import header, run_name
from ..view import View

Keys = Sequence[tuple[str, str]]


class Frame(Screen[None], inherit_bindings=False):
    def __init__(self, board: Board, pages: Mapping[str, type["Frame"]]) -> None:
        """`pages` are those that a key may open, by name."""
        super().__init__()
        self.board, self.pages = board, pages
        self.canvas = Canvas(self.draw)

    @property
    def view(self) -> View:
        return self.board.view

    @property
    def controls(self) -> Controls:
        return self.board.controls

    def body(self, width: int, height: int, tiny: bool) -> list[Line]:
        raise NotImplementedError

    def keys(self) -> tuple[Keys, Keys]:
        """The hints to show if there is room, and those to show in any case."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_screen_resume(self) -> None:
        self.canvas.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        tiny = ink.is_tiny(width, height)
        top = [] if tiny else header(self.view, run_name(self.board), width)
        room = max(height - len(top) - 1, 1)
        rows = ink.block([*top, *self.body(width, room, tiny)], width, len(top) + room)
        margin = 0 if tiny else 1
        toast = _toast(self.board, width - 2 * margin)[: max(min(room - 2, 3), 1)]
        rows = ink.overlay(rows, toast, margin, len(rows) - len(toast))
        if self.board.prompt:
            return [*rows, self.board.prompt.draw(width)]
        optional, always = self.keys()
        last = ink.hints(always[-2:] if tiny else always)
        first = [] if tiny else ink.hints(optional, width - ink.length(last) - 4)
        return [*rows, line(" ", ink.joined([first, last], gap="  "))]

    def close(self) -> None:
        """Back to the overview, which itself stays."""
        if self is self.app.screen and len(self.app.screen_stack) > 1:
            self.app.pop_screen()


def _toast(board: Board, width: int) -> list[Line]:
    """The newest notice, which among several runs says whose it is."""
    notices = [(notice, view) for view in board.views if (notice := view.notice)]
    if not notices:
        return []
    notice, view = max(notices, key=lambda each: (each[0].since, each[1] is board.view))
    whose, style = f"{view.name}: " if len(board.views) > 1 and notice.of_run else "", notice.style + REVERSE
    rows = ink.wrap(whose + shorten_paths(plain(notice.text[:1000]), view.folder), width - 2, style)
    widest = max(map(ink.length, rows))
    return [line((" ", style), row, (" " * (widest - ink.length(row) + 1), style)) for row in rows]
