"""What the dashboard knows of a run: its state, its link, and what it has been asked."""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from rich.style import Style

from ...core.protocol import events as ev
from ...core.protocol.alerts import Alert, AlertRule
from ...core.protocol.excerpts import Excerpt
from ...core.protocol.state import Reset, RunState
from ...core.runs.feed import Link
from ..text import one_line
from .drawing.ink import BLUE, CYAN, GREEN, PLAIN, RED, YELLOW
from .reading.closeups import Closeups

MODE_STYLES = {"warmup": BLUE, "eager": YELLOW, "graph": GREEN}
STATUS_STYLES = {
    "starting": BLUE,
    "running": GREEN,
    "paused": YELLOW,
    "finished": CYAN,
    "stopped": CYAN,
    "failed": RED,
}


@dataclass(frozen=True)
class Notice:
    text: str
    style: Style
    since: float
    until: float
    of_run: bool = True  # else it is about the dashboard


class View:
    def __init__(self, link: Link, clock: Callable[[], float] = time.time) -> None:
        self.state = RunState()
        self.link = link
        self.clock = clock
        self.heard = clock()  # when the last event arrived
        self.events = 0  # how many have
        self.closeups = Closeups()
        self.awaited: dict[str, float] = {}  # commands not answered yet, and when they were sent
        self.verified_at: float | None = None  # when the answer to this viewer's `verify` came
        self.timings: deque[ev.Timing] = deque(maxlen=160)  # rank 0's, since this viewer came
        self.edit_timed: ev.EditTimed | None = None  # the latest
        self._rule = AlertRule()
        self._alerts: list[Alert] = []
        self._notice: Notice | None = None

    def apply(self, event: ev.Event) -> None:
        self.events += 1
        if isinstance(event, Excerpt):
            known, timed = self.closeups.problem, event.query.purpose == "clock"
            # Every move of the cursor asks again.
            if self.closeups.take(event) and event.problem and (timed or event.problem != known):
                self.say(f"No {'times' if timed else 'single steps'}: {event.problem}.", YELLOW)
            return
        self.heard = self.clock()
        self.state.apply(event)
        self._alerts += self._rule.see(event)
        if isinstance(event, Reset | ev.Rewound):
            self.closeups.forget()
        if isinstance(event, Reset):
            self.timings.clear()
        elif isinstance(event, ev.Timing) and event.rank == 0 and 0 < event.wall < math.inf:
            self.timings.append(event)
        elif isinstance(event, ev.EditTimed):
            self.edit_timed = event

    def take_alerts(self) -> list[Alert]:
        alerts, self._alerts = self._alerts, []
        return alerts

    @property
    def name(self) -> str:
        """As `cgtop attach` takes it, and safe to show."""
        name = self.state.started.name if self.state.started else ""
        return one_line(f"{self.link.host}:{name}" if self.link.host else name or "a run")

    @property
    def over(self) -> bool:
        """Nothing more will happen."""
        return self.state.ended or self.link.state == "ended"

    @property
    def now(self) -> float:
        """The time on the run's clock, which on another host may not agree with ours."""
        if self.over:
            return self.state.updated
        if self.link.host:
            return self.state.updated + self.clock() - self.heard
        return max(self.clock(), self.state.updated)

    @property
    def folder(self) -> str:
        """What paths are shown relative to. Those of another host stay whole."""
        try:
            return "" if self.link.host else os.getcwd()
        except OSError:  # it was deleted
            return ""

    @property
    def ran(self) -> str:
        """How the last step really ran: warmup, eager or graph."""
        return self.state.totals.mode.name.lower()

    def mode_label(self, mode: str) -> str:
        return "cpu tape" if mode == "graph" and self.state.on_tape else mode

    def step_time(self, mode: str | None = None) -> float | None:
        """The median of the last few timings, in `mode` or the current one."""
        mode = mode or self.state.ran_as
        latest = self.state.timing.get(mode)  # all that a late viewer has
        walls = [timing.wall for timing in self.timings if timing.mode == mode][-7:]
        pace = median(walls or [latest.wall]) if latest else 0
        return pace if 0 < pace < math.inf else None

    def mode_times(self) -> dict[str, float | None]:
        """Step times by mode. Both are given only if they compare like with like."""
        latest = self.state.rank_timing.get(0)
        if latest is None or latest.compared is None:
            return {mode: self.step_time(mode) for mode in ("graph", "eager")}
        times = latest.compared or {self.state.ran_as: self.step_time() or 0}
        usable = {mode: pace for mode, pace in times.items() if 0 < pace < math.inf}
        return {mode: usable.get(mode) for mode in ("graph", "eager")}

    def say(self, text: str, style: Style = PLAIN) -> None:
        """Show `text` for about as long as it takes to read."""
        self._notice = Notice(text, style, self.clock(), self.clock() + min(2 + len(text) / 15, 15))

    def hint(self, text: str) -> None:
        self.say(text)
        self._notice = self._notice and replace(self._notice, of_run=False)

    def hush(self) -> None:
        self._notice = None

    @property
    def notice(self) -> Notice | None:
        return self._notice if self._notice and self.clock() < self._notice.until else None
