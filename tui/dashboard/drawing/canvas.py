"""The one widget: it shows the lines that a function draws, and repaints only what changed."""

from collections.abc import Callable
from itertools import takewhile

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
        self._lines = []
        self.redraw()

    def redraw(self) -> None:
        width, height = self.size
        if not width or not height:
            return
        before, self._lines = self._lines, ink.block(self._draw(width, height), width, height)
        changed = []
        for y, new in enumerate(self._lines):
            if new != (old := before[y] if y < len(before) else []):
                left, right = _shared(old, new), _shared(old[::-1], new[::-1])
                changed.append(Region(left, y, width - left - right, 1))
        if changed:
            self.refresh(*changed)

    def render_line(self, y: int) -> Strip:
        if not self._lines:
            self.redraw()
        return Strip(self._lines[y]) if y < len(self._lines) else Strip.blank(self.size.width, ink.PLAIN)


def _shared(old: Line, new: Line) -> int:
    """The cells at the start that are the same."""
    return ink.length(
        [each for each, _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))]
    )
