"""The one widget: it shows the lines that a function draws, and repaints only those that changed."""

from collections.abc import Callable

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from . import ink
from .ink import Line


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], list[Line]]) -> None:
        super().__init__()
        self._draw = draw
        self._lines: list[Line] = []

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        width, height = self.size
        if not width or not height:
            return
        before, self._lines = self._lines, ink.block(self._draw(width, height), width, height)
        changed = [y for y, row in enumerate(self._lines) if y >= len(before) or row != before[y]]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        if not self._lines:
            self.redraw()
        return Strip(self._lines[y]) if y < len(self._lines) else Strip.blank(self.size.width, ink.PLAIN)
