"""The objects of `show --json` as text to read: one run, or several side by side."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from rich.cells import cell_len

from ...core.protocol.findings import Finding
from ...core.protocol.ranking import Criterion
from ...core.protocol.settings import differing_settings, flattened, value_text
from .. import text
from .tables import GAP, aligned, clipped, figure, target_on

Run = dict[str, Any]
_UNRECORDED = "not recorded by the cgtop that ran it"


def one_run(run: Run) -> list[str]:
    validation, recorded = run["validation"], run["command"] is not None
    goal = Criterion.parse(validation["criterion"])
    best = _metrics(validation["best"], validation["best_step"])
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run["started"])) if run["started"] else ""
    facts = {
        "run": _name(run),
        "status": _joined(run["status"], f"step {_steps(run)}", run["cause"]),
        "loss": figure(run["loss"]),
        "last validation": _metrics(validation["last"], validation["last_step"]),
        "best validation": best and f"{best} (the {'highest' if goal.highest else 'lowest'} {goal.metric})",
        "speed": _speed(run) and f"{_speed(run)} steps/s, {_mode(run)}",
        "steps ran": _ways(run),
        "started": started and f"{started} on {run['host']}",
        "source": run["source"],
        "command": shlex.join(run["command"]) if recorded else _UNRECORDED,
        "directory": run["directory"],
        "git": _git(run, 40) or (recorded and "no commit was found"),
        "versions": _joined(*(f"{name} {version}" for name, version in run["versions"].items())),
        "device": _device(run),
        "hardware": _hardware(run["hardware"]),
        "config": run["config"] is None and ("none was given" if recorded else _UNRECORDED),
    }
    lines = aligned([(label, text.one_line(fact)) for label, fact in facts.items() if fact])
    if findings := msgspec.convert(run["findings"], list[Finding]):
        said = text.plain("\n".join(text.finding_lines(each, advice=True) for each in findings))
        lines += ["", "findings", *(f"  {each}" for each in said.split("\n"))]
    if settings := flattened(run["config"] or {}):
        rows = [
            (f"  {text.one_line(key)}", text.one_line(value_text(each))) for key, each in settings.items()
        ]
        lines += ["", "config", *aligned(rows)]
    return lines


def several_runs(runs: Sequence[Run], width: int | None) -> list[str]:
    """A column for each run. With a `width`, the runs that do not fit go on in a further table."""
    differing = differing_settings([run["config"] for run in runs])
    settings = [
        [
            key,
            *(
                "?" if run["config"] is None else _setting(value)
                for run, value in zip(runs, values, strict=True)
            ),
        ]
        for key, values in differing.items()
    ]
    circumstances = {
        "git": [_git(run, 7) for run in runs],
        "device": [run["device_name"] for run in runs],
        **{
            name: [run["versions"].get(name) for run in runs]
            for name in dict.fromkeys(name for run in runs for name in run["versions"])
        },
    }
    settings += [
        [label, *cells] for label, cells in circumstances.items() if len(set(filter(None, cells))) > 1
    ]
    results, notes = _results(runs)
    blank = [""] * (len(runs) + 1)
    rows = [["", *map(_name, runs)], *_filled(settings), *[blank] * bool(settings), *_filled(results)]
    if unknown := [_name(run) for run in runs if run["config"] is None]:
        notes.append(f"No config was recorded for {', '.join(unknown)}.")
    if not differing and len(runs) - len(unknown) > 1:
        notes.append("The recorded configs are the same.")
    tables = _wrapped([[text.one_line(cell) for cell in row] for row in rows], width)
    return [*tables, *[""] * bool(notes), *map(text.one_line, notes)]


def _results(runs: Sequence[Run]) -> tuple[list[list[str]], list[str]]:
    validations = [run["validation"] for run in runs]
    rows = [
        ["status", *(run["status"] for run in runs)],
        ["step", *map(_steps, runs)],
        ["training loss", *(figure(run["loss"]) for run in runs)],
    ]
    for name in dict.fromkeys(name for each in validations for name in each["last"] or ()):
        rows.append([f"last val/{name}", *(figure((each["last"] or {}).get(name)) for each in validations)])
    notes = []
    for spelled in dict.fromkeys(each["criterion"] for each in validations if each["best"]):
        goal = Criterion.parse(spelled)
        bests = [each if each["best"] and each["criterion"] == spelled else None for each in validations]
        values = [each and each["best"][goal.metric] for each in bests]
        rows.append([f"best val/{goal.metric}", *map(figure, values)])
        rows.append(["  at step", *(text.count(each["best_step"]) if each else "" for each in bests)])
        if sum(map(bool, bests)) > 1:
            least = min(map(goal.cost, values))
            winners = [
                _name(run) for run, value in zip(runs, values, strict=True) if goal.cost(value) == least
            ]
            notes.append(f"{'Highest' if goal.highest else 'Lowest'} val/{goal.metric}: {', '.join(winners)}")
    rows += [["steps/s", *map(_speed, runs)], ["mode", *map(_mode, runs)]]
    return rows, notes


def _filled(rows: Sequence[Sequence[str | None]]) -> list[list[str]]:
    return [[cell or "-" for cell in row] for row in rows]


def _wrapped(rows: list[list[str]], width: int | None) -> list[str]:
    if width is None:
        return aligned(rows)
    rows = [[clipped(cell, max((width - GAP) // 2, 8)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    tables: list[list[int]] = []
    for column in range(1, len(widths)):
        if not tables or sum(widths[each] + GAP for each in tables[-1]) + widths[column] > width:
            tables.append([0])
        tables[-1].append(column)
    lines = [line for table in tables for line in ("", *aligned([[row[i] for i in table] for row in rows]))]
    return lines[1:]


def _setting(value: Any) -> str:
    return "" if value is None else value_text(value)


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def _name(run: Run) -> str:
    return target_on(run["remote"] or "", run["name"])


def _steps(run: Run) -> str:
    return text.count(run["step"]) + (f"/{text.count(run['total_steps'])}" if run["total_steps"] else "")


def _speed(run: Run) -> str:
    return text.number(run["steps_per_second"], 3) if run["steps_per_second"] else ""


def _mode(run: Run) -> str:
    mode = "cpu tape" if (run["mode"], run["backend"]) == ("graph", "cpu tape") else run["mode"]
    return text.with_way(mode, run["way"]) if run["step"] else ""


def _ways(run: Run) -> str:
    graph, followed = run["graph_steps"], run["followed_steps"]
    steps = {"sealed": graph - followed, "followed": followed, "eager": run["step"] - graph}
    return _joined(*(f"{text.count(number)} {way}" for way, number in steps.items() if number))


def _metrics(metrics: dict[str, float] | None, step: int) -> str:
    values = _joined(*(f"{name} {figure(value)}" for name, value in (metrics or {}).items()))
    return values and f"{values} at step {text.count(step)}"


def _git(run: Run, digits: int) -> str:
    git = run["git"]
    states = {True: " (dirty)", False: "", None: " (not known to be clean)"}
    return git["commit"][:digits] + states[git["dirty"]] if git else ""


def _device(run: Run) -> str:
    if not run["device"]:
        return ""
    return _joined(
        f"{run['device_name']} ({run['device']})",
        run["precision"],
        text.counted(run["parameters"], "parameter") if run["parameters"] else "",
        text.counted(run["ranks"], "rank") if run["ranks"] > 1 else "",
    )


def _hardware(hardware: dict[str, Any]) -> str:
    cards = Counter(
        gpu["name"] + (f" ({text.size(gpu['memory'])})" if gpu["memory"] else "")
        for gpu in hardware.get("gpus", ())
    )
    return _joined(
        *(f"{count} × {card}" for card, count in cards.items()),
        hardware.get("cpu"),
        text.counted(hardware["cores"], "core") if hardware.get("cores") else "",
        text.size(hardware["memory"]) if hardware.get("memory") else "",
        hardware.get("platform"),
    )
