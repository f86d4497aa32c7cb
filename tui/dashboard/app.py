"""The dashboard of one run."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from textual import events

from ...core.protocol.state import RunState
from ...core.runs.feed import Feed
from .controls import Controls
from .pages import Frame, Overview
from .terminal import TerminalApp
from .view import View

FRAME_SECONDS = 0.25


@dataclass(frozen=True)
class Outcome:
    state: RunState
    left_running: bool
    signal: int | None = None  # set if a signal or a hang-up closed the dashboard


class Dashboard(TerminalApp[None]):
    TITLE = "cgtop"

    def __init__(self, feed: Feed, clock: Callable[[], float] = time.time) -> None:
        super().__init__()
        self.view = View(feed.link, clock)
        self._controls = Controls(feed, self.view)
        self._standing: object = None

    def get_default_screen(self) -> Overview:
        return Overview(self.view, self._controls)

    def on_mount(self) -> None:
        self.tick()
        self.set_interval(FRAME_SECONDS, self.tick)

    async def on_event(self, event: events.Event) -> None:
        await super().on_event(event)
        if isinstance(event, events.Key):
            self.redraw()

    def tick(self) -> None:
        view = self.view
        self._controls.receive()
        if view.state.status.bad_config or (view.over and "stop" in view.awaited):
            self.exit()
        # A run that is over has no clocks ticking, and may be left open for days.
        standing = (view.heard, view.link, view.notice) if view.over else None
        if standing is None or standing != self._standing:
            self.redraw()
        self._standing = standing

    def redraw(self) -> None:
        if self.screen_stack and isinstance(self.screen, Frame):
            self.screen.canvas.redraw()


def run_dashboard(feed: Feed) -> Outcome:
    """Show `feed` until the user leaves. A run that fails for its config closes the dashboard by itself."""
    app = Dashboard(feed)
    app.take_terminal()
    return Outcome(app.view.state, left_running=not app.view.over, signal=app.signal)
