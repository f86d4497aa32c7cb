"""A script's first steps, plain and under cgtop: their pace, and whether their losses agree."""

import json
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..launch.script.target import BootPlan, Script
from ..launch.script.trial import NO_STEP, run_trial
from ..protocol import events as ev
from ..protocol.state import RunState
from ..runs.errors import RunError
from .results import loss_difference, loss_tolerance

GPU_CHECKED_STEPS = 48  # rounding sets two runs further apart with every step
_CPU_TOLERANCE = 1e-6  # a step's loss is a sum in float32
_FEWEST_STEPS = 4
_LAST_LINES = 20


@dataclass
class ScriptRow:
    name: str
    label: str
    card: str = ""
    torch: str = ""
    uses_cgtop: bool = False
    times: dict[int, float] = field(default_factory=dict)  # by step, when it ended
    losses: dict[int, float] = field(default_factory=dict)
    graphed: set[int] = field(default_factory=set)
    state: RunState = field(default_factory=RunState)

    def hear(self, event: ev.Event) -> None:
        if isinstance(event, ev.Steps):
            steps = range(event.first, event.last + 1)
            self.graphed.update(
                n for n, mode in zip(steps, event.modes, strict=True) if mode == ev.StepMode.GRAPH
            )
            if "loss" in event.names:
                self.losses.update(zip(steps, event.rows[:, event.names.index("loss")].tolist(), strict=True))


@dataclass
class ScriptReport:
    """The first half of the steps, in which cgtop records and captures, is timed apart."""

    plain: ScriptRow
    ours: ScriptRow
    again: ScriptRow | None = None  # a second plain run, if the losses differ

    @property
    def rows(self) -> tuple[ScriptRow, ScriptRow]:
        return self.plain, self.ours

    @property
    def on_gpu(self) -> bool:
        return self.plain.card != "CPU" and not self.ours.state.on_tape

    @property
    def marks(self) -> tuple[int, int, int]:
        """The first, middle and last step that both have timed."""
        steps = sorted(self.plain.times.keys() & self.ours.times.keys())
        if len(steps) < _FEWEST_STEPS:
            raise RunError(f"The script took too few steps to time: it takes {_FEWEST_STEPS} at least.")
        return steps[0], steps[len(steps) // 2 - 1], steps[-1]

    def seconds(self, row: ScriptRow) -> float:
        _, middle, last = self.marks
        return (row.times[last] - row.times[middle]) / (last - middle)

    def first_half(self, row: ScriptRow) -> float:
        first, middle, _ = self.marks
        return row.times[middle] - row.times[first]

    def replayed(self, row: ScriptRow) -> float:
        _, middle, last = self.marks
        return sum(middle < step <= last for step in row.graphed) / (last - middle)

    @property
    def speedup(self) -> float | None:
        return None if self.differs else self.seconds(self.plain) / self.seconds(self.ours)

    @property
    def checked(self) -> list[int]:
        steps = sorted(self.plain.losses.keys() & self.ours.losses.keys())
        return steps[:GPU_CHECKED_STEPS] if self.on_gpu else steps

    def gap(self, row: ScriptRow) -> float:
        """From the plain run's losses."""
        ours, plain = (
            [each.losses.get(step, math.nan) for step in self.checked] for each in (row, self.plain)
        )
        return 0.0 if repr(ours) == repr(plain) else loss_difference(tuple(ours), tuple(plain))

    def agrees(self, row: ScriptRow) -> bool:
        return self.gap(row) <= (loss_tolerance("bf16") if self.on_gpu else _CPU_TOLERANCE)

    @property
    def losses_agree(self) -> bool | None:
        """None if there are none, or if two plain runs do not agree either."""
        if not self.checked or (self.again and not self.agrees(self.again)):
            return None
        return self.agrees(self.ours)

    @property
    def differs(self) -> bool:
        return self.losses_agree is False


def bench_script(script: Script, steps: int, tell: Callable[[str], None]) -> ScriptReport:
    def run(name: str, label: str, plan: BootPlan) -> ScriptRow:
        tell(label)
        return _run(script, ScriptRow(name, label), plan._replace(most_steps=steps))

    os.environ.setdefault("PYTHONHASHSEED", "0")
    baseline = "eager", "plain", BootPlan(plain=True)
    plain = run(*baseline)
    if plain.uses_cgtop:
        baseline = "cgtop-eager", "cgtop --mode eager", BootPlan(wants_graph=False)
        plain = run(*baseline)
    report = ScriptReport(plain, run("cgtop", "cgtop", BootPlan()))
    if report.differs:
        report.again = run(baseline[0], f"{baseline[1]} again, since the losses differ", baseline[2])
    return report


def _run(script: Script, row: ScriptRow, plan: BootPlan) -> ScriptRow:
    with tempfile.TemporaryDirectory(prefix="cgtop-bench-") as folder, tempfile.TemporaryFile() as output:
        file = Path(folder, "timings.json")
        row.state = run_trial(
            script, plan._replace(timings=str(file)), output, has_input=False, hear=row.hear
        )
        if (status := row.state.status).status != "finished":
            output.seek(max(0, output.seek(0, os.SEEK_END) - 8000))
            printed = output.read().decode(errors="replace").splitlines()[-_LAST_LINES:]
            raise RunError(
                "\n  ".join([f"{row.label}: {status.cause or 'the script was stopped'}", *printed])
            )
        record = json.loads(file.read_text()) if file.exists() else {}
    row.uses_cgtop = record.get("uses_cgtop", False)
    if not record.get("times") and not row.uses_cgtop:
        raise RunError(NO_STEP)
    row.card, row.torch, row.times = record["card"], record["torch"], dict(record["times"])
    row.losses |= {step: loss for step, loss in enumerate(record.get("losses", ()), 1) if loss is not None}
    return row
