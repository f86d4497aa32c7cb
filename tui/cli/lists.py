"""Runs as a printed table or as JSON lines, from this machine or from several."""

import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from ...core.runs.listing import RunEntry, in_usual_order, list_runs
from ...core.runs.sifting import Sieve, distinction_texts, distinctions
from ...core.runs.watching import HostReport, HostWatcher
from ..printing.lines import json_line
from ..printing.tables import aligned, clipped, fitted, gpu_line, run_cells, target_on
from ..text import counted, one_line
from . import stdout
from .options import has_terminal
from .targets import hosts_of, say, watching

_NO_RUNS = "No runs yet. Start one with `cgtop CONFIG`, or try `cgtop demo`. `cgtop --help` says more."
_ONLY_IF_FILLED = ("val", "best", "steps/s", "settings")
_TOGETHER = 2.0  # seconds for which the first hosts to answer wait for the others, to share one table
_PATIENCE = 15.0


def print_here(sieve: Sieve, as_json: bool) -> int:
    _print_runs(list_runs(), sieve, as_json, _NO_RUNS)
    return 0


def print_hosts(targets: Sequence[str], sieve: Sieve, as_json: bool, ssh: str, remote_command: str) -> int:
    hosts, status = hosts_of(targets), 0
    may_prompt = len(hosts) == 1 and has_terminal()  # several prompts would share one keyboard
    with watching(list(hosts), ssh, remote_command, once=True, may_prompt=may_prompt) as watchers:
        for reports in _answers(watchers, math.inf if may_prompt else _PATIENCE):
            live = [report for report in reports if report.state == "live"]
            for line in [] if as_json else (line for report in live for line in _host_lines(report)):
                stdout.echo(line)
            runs = [run for each in live for run in each.runs if run.name.startswith(tuple(hosts[each.host]))]
            if live:
                _print_runs(in_usual_order(runs), sieve, as_json, "No runs.")
            for report in reports:
                if report.state != "live":
                    status = 1
                    say(report.detail if report.state == "down" else f"{report.host}: {report.detail}")
    return status


def _answers(watchers: list[HostWatcher], patience: float) -> Iterator[list[HostReport]]:
    """Each host's report once, in groups. A slow host comes in a later group than the others."""
    waiting, deadline, due = list(watchers), time.monotonic() + patience, math.inf
    ready: list[HostReport] = []
    while waiting:
        time.sleep(0.02)
        now = time.monotonic()
        for watcher in list(waiting):
            if (report := watcher.report).state in ("live", "down") or now > deadline:
                waiting.remove(watcher)
                ready.append(report)
                due = min(due, now + _TOGETHER) if report.state == "live" else due
        if ready and (not waiting or now > due):
            hosts = [watcher.report.host for watcher in watchers]
            yield sorted(ready, key=lambda report: hosts.index(report.host))
            ready, due = [], math.inf


def _host_lines(report: HostReport) -> list[str]:
    name = one_line(target_on(report.host, "") or "here:")
    lines = [f"{name}  {gpu_line(gpu)}" for gpu in report.gpus] or [f"{name}  {one_line(report.gpu_problem)}"]
    return (
        [*lines, f"{name}  its older cgtop lists no validation, speed or settings"] if report.older else lines
    )


def _print_runs(runs: list[RunEntry], sieve: Sieve, as_json: bool, if_none: str) -> None:
    found = distinctions(runs)
    texts = distinction_texts(found)
    shown = sieve.sift(runs, texts)
    if as_json:
        lines = [_json(runs[index], found[index]) for index in shown]
    elif shown:
        lines = _table([run_cells(runs[index], texts[index], time.time()) for index in shown], runs, sieve)
    else:
        lines = [f"None of {counted(len(runs), 'run')} matches the filter." if runs else if_none]
    if lines:
        stdout.echo("\n".join(lines))


def _json(run: RunEntry, differing: dict[str, object]) -> str:
    fields = vars(run) | {"folder": str(run.folder), "settings": differing, "remote": run.remote or None}
    return json_line(fields)


def _table(rows: list[dict[str, str]], runs: list[RunEntry], sieve: Sieve) -> list[str]:
    heads = [head for head in rows[0] if head not in _ONLY_IF_FILLED or any(row[head] for row in rows)]
    widths = {head: max(len(head), *(cell_len(row[head]) for row in rows)) for head in heads}
    if os.isatty(1):
        keep = [sieve.column, "host" if any(run.remote for run in runs) else ""]
        widths = fitted(widths, shutil.get_terminal_size().columns, keep)
    cells = [[clipped(row[head] or "-", width) for head, width in widths.items()] for row in rows]
    lines = aligned([[head.upper() for head in widths], *cells])
    hidden = ", ".join(head for head in heads if head not in widths)
    return [*lines, f"(no room for {hidden}; a pipe gets every column)"] if hidden else lines
