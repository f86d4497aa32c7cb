"""The dashboard of one run, or of several side by side."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from textual import events
from textual.timer import Timer

from ...core.protocol.state import RunState
from ...core.runs.feed import Feed, Link
from .alarm import Alarm
from .board import Board
from .drawing import ascii_only
from .pages import sheets
from .pages.charts import MetricsPage, Overview
from .pages.frame import Frame
from .pages.layers import LayersPage
from .terminal import TerminalApp
from .view import View

_QUICK_FRAME, _FRAME, _SLOW_FRAME = 0.08, 0.25, 1.0  # seconds
_LOOK = 0.01  # seconds between two looks for a journal's answer
_CPU_SHARE = 0.06  # of a core; a huge terminal or a slow machine gets fewer frames
_PAGES: dict[str, type[Frame]] = {
    "metrics": MetricsPage,
    "about": sheets.About,
    "findings": sheets.FindingsPage,
    "output": sheets.OutputPage,
    "profile": sheets.Profile,
    "layers": LayersPage,
    "memory": sheets.MemoryPage,
    "gauges": sheets.Gauges,
    "help": sheets.Help,
}


@dataclass(frozen=True)
class Departure:
    state: RunState
    link: Link
    stopping: bool  # the user asked the run to stop
    signal: int | None = None  # set if a signal or a hang-up closed the dashboard
    others: tuple["Departure", ...] = ()  # one for each further feed, in their order


class Dashboard(TerminalApp[None]):
    TITLE = "cgtop"

    def __init__(self, *feeds: Feed, clock: Callable[[], float] = time.time) -> None:
        super().__init__()
        self.board = Board(feeds, clock)
        self._alarm = Alarm(self.board.views, self._write, ascii_only.wanted())
        self._drawn: object = None
        self._key_pending = False
        self._due = 0.0  # the next frame
        self._timer: Timer | None = None
        self._cpu_time = time.process_time()
        self._quick_until = time.monotonic() + 1  # the history is on its way

    @property
    def view(self) -> View:
        return self.board.view

    def get_default_screen(self) -> Overview:
        return Overview(self.board, _PAGES)

    def on_mount(self) -> None:
        self.app_suspend_signal.subscribe(self, lambda _: self._write(self._alarm.farewell()), immediate=True)
        self._frame()

    def take_terminal(self) -> None:
        try:
            super().take_terminal()
        finally:
            with suppress(OSError):  # it may have hung up
                os.write(2, self._alarm.farewell().encode())  # where Textual draws

    async def on_event(self, event: events.Event) -> None:
        board = self.board
        # A prompt takes its keys here, in the order typed: on their way to a screen, bindings overtake them.
        if board.prompt and isinstance(event, events.Paste):
            board.prompt.press("", event.text.strip())
        elif board.prompt and isinstance(event, events.Key) and event.key != "ctrl+z":
            if not board.prompt.press(event.key, (event.character or "") if event.is_printable else ""):
                board.prompt = None
        else:
            await super().on_event(event)
        if isinstance(event, events.Key | events.Paste):
            self._alarm.acknowledge()
            if board.view.awaited:
                self._quick_until = time.monotonic() + 1
            board.measure()
            # Behind the keys that are already waiting, so that a held key shares frames and never lags.
            if not self._key_pending:
                self._key_pending = True
                self.call_later(self._frame)

    def _write(self, sequence: str) -> None:
        """Through the driver, so that it does not land inside a sequence of Textual's."""
        if self._driver and not self.is_headless:
            self._driver.write(sequence)

    def _frame(self) -> None:
        """Draw, and plan the next frame: soon while a key awaits its answer, later if frames cost much."""
        # A key's answer does not wait for the other runs' news, nor does it put that off.
        early = self._key_pending and time.monotonic() < self._due
        self.tick(only_selected=early)
        before, self._cpu_time = self._cpu_time, time.process_time()
        pause = min(max((self._cpu_time - before) / _CPU_SHARE, _FRAME), _SLOW_FRAME)
        stopping = any("stop" in view.awaited and not view.over for view in self.board.views)
        due = time.monotonic() + (_QUICK_FRAME if stopping or time.monotonic() < self._quick_until else pause)
        self._due = min(due, self._due) if early else due
        self._plan()

    def _plan(self) -> None:
        if self._timer:
            self._timer.stop()
        left = max(self._due - time.monotonic(), _LOOK)
        self._timer = (
            self.set_timer(_LOOK, self._look) if self.board.waiting else self.set_timer(left, self._frame)
        )

    def _look(self) -> None:
        """Draw once the journals have answered, or a frame is due."""
        self.board.receive()
        self.board.ask_for_detail()
        if self.board.waiting and time.monotonic() < self._due:
            self._plan()
        else:
            self._frame()

    def tick(self, only_selected: bool = False) -> None:
        board, views = self.board, self.board.views
        pressed, self._key_pending = self._key_pending, False
        board.receive(only_selected)
        self._alarm.sound()
        stopping = [view.over for view in views if "stop" in view.awaited]
        if (stopping and all(stopping)) or all(view.state.status.bad_config for view in views):
            self.exit()
        board.ask_for_detail()
        # A run that is over has no clocks ticking, and may be left open for days.
        standing = [(view.events, view.link, view.notice) for view in views]
        if (pressed or standing != self._drawn or not all(view.over for view in views)) and self.screen_stack:
            cast(Frame, self.screen).canvas.redraw()
        self._drawn = standing


def run_dashboard(feed: Feed, *others: Feed) -> Departure:
    """Show the feeds until the user leaves. A run that fails for its config closes the dashboard."""
    app = Dashboard(feed, *others)
    app.take_terminal()
    first, *rest = (Departure(v.state, v.link, "stop" in v.awaited, app.signal) for v in app.board.views)
    return replace(first, others=tuple(rest))
