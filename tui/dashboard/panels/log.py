"""The run's events and the user's own prints, as lines."""

import time
from collections.abc import Iterable
from functools import lru_cache

from rich.style import Style

from ....core.protocol import events as ev
from ....core.protocol.state import LOG_LENGTH
from ...text import describe, plain, shorten_paths
from ..drawing import ink
from ..drawing.ink import BLUE, CYAN, DIM, GREEN, MAGENTA, PLAIN, RED, YELLOW, Line, line
from ..view import View

_LONGEST = 20_000  # characters of one entry


def tail(view: View, width: int, height: int) -> list[Line]:
    """The last `height` lines, cut at the right edge."""
    rows: list[Line] = []
    for event in reversed(view.state.shown_log):
        if len(rows) >= height:
            break
        if (text := _text(view, event)) is not None:
            label, style = _label(event), _ink(event)
            lines = text.split("\n")[:height]
            rows[:0] = [
                ink.clip(line(" " * ink.length(label) if index else label, (each[: width * 2], style)), width)
                for index, each in enumerate(lines)
            ]
    return rows[-height:]


def whole(view: View, events: Iterable[ev.Event], width: int) -> list[Line]:
    """Every line, wrapped, tracebacks too."""
    rows: list[Line] = []
    for event in events:
        if isinstance(event, ev.StatusChanged) and event.traceback:
            rows += _wrapped(tuple(_label(event)), plain(event.traceback[-_LONGEST:]).rstrip(), width, PLAIN)
        if (text := _text(view, event)) is not None:
            rows += _wrapped(tuple(_label(event)), text, width, _ink(event))
    return rows


@lru_cache(LOG_LENGTH + 100)
def _wrapped(label: tuple, text: str, width: int, style: Style) -> list[Line]:
    return ink.hanging(list(label) if width >= 40 else "", text, width, style)


def _text(view: View, event: ev.Event) -> str | None:
    if (text := describe(event, view.state.on_tape)) is None:
        return None
    return text[:_LONGEST] if isinstance(event, ev.Output) else shorten_paths(text[:_LONGEST], view.folder)


def _label(event: ev.Event) -> Line:
    return _stamp(int(event.time), *_mark(event))


@lru_cache(LOG_LENGTH + 100)
def _stamp(when: int, glyph: str, style: Style) -> Line:
    return line((time.strftime("%H:%M:%S ", time.localtime(when)), DIM), (glyph, style), " ")


def _mark(event: ev.Event) -> tuple[str, Style]:
    match event:
        case ev.Output():
            return "│", YELLOW if event.stream == "stderr" else DIM
        case ev.Captured() | ev.Verified(same=True) | ev.ModeChanged(wanted="graph", fallback=""):
            return "●", GREEN
        case ev.ModeChanged():
            return "●", YELLOW
        case ev.Validated():
            return "◆", MAGENTA
        case ev.Checkpointed() | ev.Profiled() | ev.EditTimed():
            return "●", CYAN
    return "●", _ink(event) or BLUE


def _ink(event: ev.Event) -> Style:
    match event:
        case ev.Message(level="warning") | ev.Verified(compared=False):
            return YELLOW
        case ev.Message(level="error") | ev.StatusChanged(status="failed") | ev.Verified(same=False):
            return RED
        case ev.Overflow() | ev.MemorySplit():
            return RED
        case ev.Findings() if any(finding.severity == "error" for finding in event.new):
            return RED
    return PLAIN
