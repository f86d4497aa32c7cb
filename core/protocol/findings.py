"""The doctor's findings, as viewers receive them."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Severity = Literal["error", "note"]
# What a line does to a run: it ends a graph, keeps the step's Python running, or has work launched op by op.
Effect = Literal["splits", "python", "eager"]


class StackFrame(Struct, frozen=True):
    file: str
    line: int
    function: str
    code: str = ""


class Finding(Struct, frozen=True):
    """An `error` will not capture, or would replay wrongly. Source travels along, for remote viewers."""

    severity: Severity
    code: str
    message: str
    fix: str = ""
    file: str = ""
    line: int = 0
    op: str = ""
    module: str = ""  # path inside the model, such as `blocks.0.attention`
    stack: tuple[StackFrame, ...] = ()  # the user's frames, outermost first
    tensors: tuple[tuple[str, str], ...] = ()  # that frame's tensors: ("x", "float32[16, 8]")
    source: str = ""  # the lines around `line`
    source_start: int = 0  # number of the first line of `source`
    rank: int | None = None
    cures: str = ""  # of a `cured` note: the code of the error that it would be outside a run
    keeps_state: bool = False  # of a `side-effect` note: it changes Python state, which other code may read
    effect: Effect | None = None
    seconds: float | None = None  # that it costs a step, as measured

    @property
    def unmeasured(self) -> "Finding":
        """What stays the same when its cost is measured again."""
        return replace(self, seconds=None)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file and self.line else self.file

    @property
    def headline(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


def dearest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda each: -(each.seconds or 0)))


def errors_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda each: each.severity != "error"))
