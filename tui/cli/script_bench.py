"""`cgtop bench SCRIPT`."""

import json
import math
from typing import Any

import click

from ...core.bench.script import ScriptReport, bench_script
from ...core.launch.script.target import Script
from ...core.launch.script.trial import SIDE_EFFECTS
from .. import text
from . import stdout

_WORTHWHILE = 1.1


def run(script: Script, steps: int, as_json: bool) -> int:
    said = f"Running {script.source} for {text.counted(steps, 'step')}, plain and under cgtop. {SIDE_EFFECTS}"
    click.echo(text.plain(said), err=True)
    report = bench_script(script, steps, lambda label: click.echo(f"  {label}", err=True))
    if as_json:
        stdout.echo(json.dumps(to_json(script, report), allow_nan=False))
    else:
        stdout.echo(text.plain("\n".join(to_lines(script, report))))
    return int(report.differs)


def to_json(script: Script, report: ScriptReport) -> dict[str, Any]:
    rows = []
    for row in report.rows:
        is_ours = row is report.ours
        gap = report.gap(row) if is_ours and report.checked else None
        rows.append(
            {
                "name": row.name,
                "label": row.label,
                "problem": None,
                "us_per_step": report.seconds(row) * 1e6,
                "first_half_seconds": report.first_half(row),
                "speedup_over_eager": report.speedup if is_ours else 1.0,
                "replayed": report.replayed(row) if is_ours else None,
                "loss_difference": gap if gap is None or math.isfinite(gap) else "inf",
                "losses_agree": report.losses_agree if is_ours else None,
            }
        )
    return {
        "type": "bench",
        "script": script.words,
        "device": "cuda" if report.on_gpu else "cpu",
        "card": report.plain.card,
        "torch": report.plain.torch,
        "steps": report.marks[-1],
        "rows": rows,
        "losses_agree": report.losses_agree,
        "loss_reference": report.plain.name,
        "notes": [*_notes(report), SIDE_EFFECTS],
        "advice": _advice(report),
    }


def to_lines(script: Script, report: ScriptReport) -> list[str]:
    _, middle, last = report.marks
    table = [["", "µs/step", "speed/plain", "replayed", f"steps 2 to {middle:,}"]]
    for row in report.rows:
        is_ours = row is report.ours
        speedup = report.speedup if is_ours else 1.0
        table.append(
            [
                row.label + " (cpu tape)" * (is_ours and not report.on_gpu),
                text.count(report.seconds(row) * 1e6),
                f"{speedup:.2f}x" if speedup else "",
                f"{report.replayed(row):.0%}" if is_ours else "",
                text.seconds(report.first_half(row)),
            ]
        )
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        f"{script.source}, {report.plain.card}, torch {report.plain.torch}, steps {middle + 1:,} to {last:,}",
        "",
        *("  ".join([label.ljust(first), *map(str.rjust, rest, widths)]) for label, *rest in table),
        "",
        *_notes(report),
        _advice(report),
    ]


def _notes(report: ScriptReport) -> list[str]:
    state = report.ours.state
    notes = text.warnings_in(state.log)
    if report.plain.name != "eager":
        notes.append("The script uses cgtop itself, so its eager mode stands for plain.")
    return [*filter(None, [*notes, state.mode.fallback]), _losses(report)]


def _losses(report: ScriptReport) -> str:
    if not report.checked:
        return "The losses were not compared: the script calls backward on no single number."
    count, gap = f"losses up to step {report.checked[-1]:,}", report.gap(report.ours)
    if report.again and report.losses_agree is None:
        return (
            f"The losses cannot be compared: two plain runs are {report.gap(report.again):.2%} apart, "
            f"and cgtop's {gap:.2%}. Seed the script's own generators, and keep it from resuming."
        )
    if report.differs:
        return f"The {count} differ from plain's, by {gap:.3%} in the mean, though two plain runs agree."
    return f"The {count} agree with plain's" + (f": mean gap {gap:.3%}." if gap else " exactly.")


def _advice(report: ScriptReport) -> str:
    if (gain := report.speedup) is None:
        return "So the times do not compare. `--mode eager` runs the script with no graphs."
    if not report.on_gpu:
        return "These are CPU times, and the cpu tape says nothing about CUDA graphs: run this on a GPU."
    lead = f"cgtop is {gain:.1f}x as fast as plain"
    if (replayed := report.replayed(report.ours)) < 0.9:
        return f"{lead}, and replayed only {replayed:.0%} of these steps: `cgtop check` names the lines."
    if gain < _WORTHWHILE:
        return f"{lead}: the time goes to data, to Python or to a busy GPU, and not to launching kernels."
    return f"{lead}. `cgtop check` lists the lines that still cost time."
