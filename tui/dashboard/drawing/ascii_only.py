"""The fallback for terminals that cannot draw braille: each cell becomes one ASCII character."""

import codecs
import locale
import os
import sys

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

from .plot import BRAILLE, DOT_BITS

_LOOKALIKES = {
    "+": "╭╮╰╯",
    "-": "─╍",
    "=": "━╸",
    "|": "│┤▌┊",
    ".": "·",
    "~": "…≈",
    "*": "●◐◓◑◒",
    "o": "◆○✓",
    "x": "×✗",
    "u": "µ",
    " ": "°",
    ">": "→▶▸",
    "<": "←",
    "^": "↑",
    "v": "↓▾",
}


def wanted() -> bool:
    """CGTOP_ASCII decides; without it, the locale and the terminal do."""
    if choice := os.environ.get("CGTOP_ASCII"):
        return choice != "0"
    encodings = (locale.getencoding(), getattr(sys.__stderr__, "encoding", "utf-8"))
    if any(codecs.lookup(encoding).name != "utf-8" for encoding in encodings):
        return True
    return os.environ.get("TERM") in ("linux", "vt100", "vt220")


def _stroke(dots: int) -> str:
    rows = [y for y, bits in enumerate(DOT_BITS.sum(axis=1)) if dots & bits]
    if not rows:
        return " "
    return ":" if rows[-1] - rows[0] >= 2 else "''--.._"[rows[0] + rows[-1]]


class AsciiOnly(LineFilter):
    def __init__(self) -> None:
        super().__init__()
        self._table = {ord(glyph): plain for plain, glyphs in _LOOKALIKES.items() for glyph in glyphs}
        self._table |= {BRAILLE + dots: _stroke(dots) for dots in range(256)}

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(self._convert(text), style, control) for text, style, control in segments]

    def _convert(self, text: str) -> str:
        text = text.translate(self._table)
        return text if text.isascii() else "".join(c if c.isascii() else "?" * cell_len(c) for c in text)
