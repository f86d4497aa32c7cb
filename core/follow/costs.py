"""What each line of the user's costs a followed step, measured."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FrameType

from msgspec.structs import replace

from ..doctor.explain import explain
from ..doctor.rules import Verdict, spoken
from ..protocol.findings import Effect, Finding
from ..purity.places import blamed, frames_inside, site_of
from ._torch import FUNCTION_PRELUDE

MOST_LINES = 200
ALL_TIMED = 64  # steps; after them, since finding a line takes a walk up the stack, only a sample
SAMPLED = 0.05
_GOLDEN = 0.6180339887498949  # its multiples fall in with no loop's period

CUSTOM_FUNCTION = Verdict(
    "unsupported",
    "is an autograd Function of your own or a library's, which runs eagerly",
    "Write it with torch's ops: `y + (z - y).detach()` has the value of z and the gradient of y.",
)
_FIXES = {
    "host-read": "Keep the value a tensor: choose with torch.where or clamp. If it is only to be looked at, "
    "return it from the step.",
    "unsupported": "Move it before the forward pass or after the update, where no graph is left to split.",
}


@dataclass(eq=False)
class _Line:
    finding: Finding
    seconds: float = 0.0  # in the timed steps since its last figure


class Costs:
    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}
        self._open: dict[_Line, float] = defaultdict(float)  # the running step's
        self._steps = self._done = 0
        self._sampled = True  # the running step
        self.news = False  # a line, or its first figure, has come since `findings` was last asked

    def split(self, name: str, verdict: Verdict, seconds: float) -> None:
        """The user's line that is running now has ended a graph."""
        if not self._sampled:
            return
        if name == FUNCTION_PRELUDE:
            name, verdict = "apply", CUSTOM_FUNCTION

        def message() -> str:
            return f"{spoken(name)} {verdict.deed}."

        self._add("splits", verdict.code, message, verdict.fix or _FIXES.get(verdict.code, ""), seconds)

    def eager(self, why: str | Exception, seconds: float, what: str = "The code up to this line") -> None:
        if not self._sampled:
            return
        if isinstance(why, Exception):
            if id(why) not in self._lines:
                self._lines[id(why)], self.news = _Line(_noted(explain(why, {}), "eager")), True
            self._open[self._lines[id(why)]] += seconds
        else:
            self._add("eager", "not-graphed", lambda: f"{what} {why}.", "", seconds, why)

    def something_new(self) -> None:
        """The running step has recorded or captured, and so may hold a line that is not known yet."""
        self._sampled = True

    def step_done(self, timed: bool) -> None:
        """A step that was recorded or captured is not `timed`: that work is no line's cost."""
        if timed and self._sampled:
            self._steps += 1
            for line, seconds in self._open.items():
                self.news |= bool(seconds) and line.finding.seconds is None
                line.seconds += seconds
        self._open.clear()
        self._done += 1
        self._sampled = self._done < ALL_TIMED or self._done * _GOLDEN % 1 < SAMPLED

    def findings(self) -> list[Finding]:
        """Over the steps since this was last asked. A line that cost nothing in them keeps its figure."""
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
        self._open[line] += seconds


def _noted(found: Finding, effect: Effect) -> Finding:
    """Training is right all the same."""
    return replace(found, severity="note", effect=effect)
