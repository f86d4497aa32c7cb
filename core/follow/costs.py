"""What each line of the user's costs a followed step, measured."""

import re
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FrameType

from msgspec.structs import replace

from ..doctor.explain import explain
from ..doctor.rules import Verdict
from ..protocol.findings import Effect, Finding
from ..purity.places import blamed, frames_inside, site_of

MOST_LINES = 200

_FIXES = {
    "host-read": "Keep the value a tensor, or read it after the update, where no graph is left to split.",
    "unsupported": "Move it before the forward pass or after the update, where no graph is left to split.",
}


@dataclass
class _Line:
    finding: Finding
    seconds: float = 0.0


class Costs:
    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}
        self._steps = 0
        self.news = False  # a line has come since `findings` was last asked

    def split(self, name: str, verdict: Verdict, seconds: float) -> None:
        """The user's line that is running now has ended a graph."""

        def message() -> str:
            cause = re.sub(", (so it|which) cannot be captured$", "", verdict.cause)
            return f"`{name}` {cause}, which splits the graph."

        self._add("splits", verdict.code, message, verdict.fix or _FIXES.get(verdict.code, ""), seconds)

    def eager(self, why: str | Exception, seconds: float, what: str = "The code up to this line") -> None:
        if isinstance(why, Exception):
            line = self._lines.setdefault(id(why), _Line(_noted(explain(why, {}), "eager")))
            self.news |= not line.seconds
            line.seconds += seconds
        else:
            self._add("eager", "not-graphed", lambda: f"{what} {why}, so it runs eagerly.", "", seconds, why)

    def step_done(self) -> None:
        self._steps += 1

    def findings(self) -> list[Finding]:
        """Over the steps since this was last asked. A line that cost nothing in them keeps its last figure."""
        for line in (each for each in self._lines.values() if each.seconds and self._steps):
            line.finding, line.seconds = replace(line.finding, seconds=line.seconds / self._steps), 0.0
        self._steps, self.news = 0, False
        return [line.finding for line in self._lines.values()]

    def _add(
        self,
        effect: Effect,
        code: str,
        message: Callable[[], str],
        fix: str,
        seconds: float,
        detail: str = "",
    ) -> None:
        frame: FrameType | None = blamed(frames_inside(sys._getframe(1)))
        key = (frame and frame.f_code.co_filename, frame and frame.f_lineno, code, detail)
        if (line := self._lines.get(key)) is None:
            if len(self._lines) >= MOST_LINES:
                return
            site = site_of([(each, each.f_lineno) for each in frames_inside(sys._getframe(1))], {})
            line = self._lines[key] = _Line(_noted(site.finding(code, message(), fix=fix), effect))
            self.news = True
        line.seconds += seconds


def _noted(found: Finding, effect: Effect) -> Finding:
    """Training is right all the same."""
    return replace(found, severity="note", effect=effect)
