"""What every screen has: the header, a body, the latest notice and a line of keys."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.screen import Screen

from ..text import plain, shorten_paths
from .controls import Controls
from .drawing import ink
from .drawing.canvas import Canvas
from .drawing.ink import REVERSE, Line, line
from .panels.header import header
from .view import Notice, View

Keys = Sequence[tuple[str, str]]


class Frame(Screen[None], inherit_bindings=False):
    def __init__(self, view: View, controls: Controls) -> None:
        super().__init__()
        self.view, self.controls = view, controls
        self.canvas = Canvas(self.draw)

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
        top = [] if tiny else header(self.view, width)
        room = max(height - len(top) - 1, 1)
        rows = ink.block([*top, *self.body(width, room, tiny)], width, len(top) + room)
        if notice := self.view.notice:
            margin = 0 if tiny else 2
            toast = _toast(notice, self.view.folder, width - 2 * margin)[: max(min(room - 2, 3), 1)]
            rows = ink.overlay(rows, toast, margin, len(rows) - len(toast))
        optional, always = self.keys()
        last = ink.hints(always)
        first = [] if tiny else ink.hints(optional, width - ink.length(last) - 4)
        return [*rows, line(" ", ink.joined([first, last], gap="  "))]

    def close(self) -> None:
        """Back to the overview, which itself stays."""
        if self is self.app.screen and len(self.app.screen_stack) > 1:
            self.app.pop_screen()


def _toast(notice: Notice, folder: str, width: int) -> list[Line]:
    style = notice.style + REVERSE
    rows = ink.wrap(shorten_paths(plain(notice.text[:1000]), folder), width - 2, style)
    widest = max(map(ink.length, rows))
    return [line((" ", style), row, (" " * (widest - ink.length(row) + 1), style)) for row in rows]
