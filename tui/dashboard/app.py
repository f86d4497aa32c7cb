"""The dashboard of one run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from textual import events
from textual.timer import Timer

from ...core.protocol.state import RunState
from ...core.runs.feed import Feed, Link
from .controls import Controls
from .frame import Frame
from .pages import Overview
from .terminal import TerminalApp
from .view import View

_QUICK_FRAME, _FRAME, _SLOW_FRAME = 0.08, 0.25, 1.0  # seconds
_CPU_SHARE = 0.06  # of a core; a huge terminal or a slow machine gets fewer frames


@dataclass(frozen=True)
class Departure:
    state: RunState
    link: Link
    stopping: bool  # the user asked the run to stop
    signal: int | None = None  # set if a signal or a hang-up closed the dashboard
    others: tuple["Departure", ...] = ()  # one for each further feed, in their order


class Dashboard(TerminalApp[None]):
    TITLE = "cgtop"

    def __init__(self, feed: Feed, clock: Callable[[], float] = time.time) -> None:
        super().__init__()
        self.view = View(feed.link, clock)
        self._controls = Controls(feed, self.view)
        self._standing: object = None
        self._timer: Timer | None = None
        self._cpu_time = time.process_time()
        self._quick_until = time.monotonic() + 1  # the history is on its way

    def get_default_screen(self) -> Overview:
        return Overview(self.view, self._controls)

    def on_mount(self) -> None:
        self._frame()

    async def on_event(self, event: events.Event) -> None:
        await super().on_event(event)
        if isinstance(event, events.Key):
            self._quick_until = time.monotonic() + 1
            self._standing = None
            self._frame()

    def _frame(self) -> None:
        """Draw, and plan the next frame: soon while a key awaits its answer, later if frames cost much."""
        self.tick()
        before, self._cpu_time = self._cpu_time, time.process_time()
        pause = min(max((self._cpu_time - before) / _CPU_SHARE, _FRAME), _SLOW_FRAME)
        if self._timer:
            self._timer.stop()
        quick = time.monotonic() < self._quick_until or "stop" in self.view.awaited
        self._timer = self.set_timer(_QUICK_FRAME if quick else pause, self._frame)

    def tick(self) -> None:
        view = self.view
        self._controls.receive()
        if view.state.status.bad_config or (view.over and "stop" in view.awaited):
            self.exit()
        # A run that is over has no clocks ticking, and may be left open for days.
        standing = (view.heard, view.link, view.notice) if view.over else None
        if (standing is None or standing != self._standing) and self.screen_stack:
            cast(Frame, self.screen).canvas.redraw()
        self._standing = standing


def run_dashboard(feed: Feed, *others: Feed) -> Departure:
    """Show `feed` until the user leaves. A run that fails for its config closes the dashboard by itself."""
    app = Dashboard(feed)
    app.take_terminal()
    return Departure(app.view.state, app.view.link, "stop" in app.view.awaited, app.signal)
