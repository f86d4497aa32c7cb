"""`cgtop ls`, `logs` and `rm`."""

import re
import time
from typing import TYPE_CHECKING

import click

from ...core.runs.errors import BadRequest
from .options import complete_run, json_option, run_argument

if TYPE_CHECKING:
    from ...core.protocol.events import Event, Gpu
    from ...core.runs.listing import RunEntry

_NO_RUNS = "No runs yet. Start one with `cgtop CONFIG`, or try `cgtop demo`. `cgtop --help` says more."


def run_table(entries: list["RunEntry"]) -> list[str]:
    from rich.cells import cell_len

    from .. import text

    if not entries:
        return [_NO_RUNS]
    rows = [("NAME", "STATUS", "STEP", "MODE", "LOSS", "HOST", "UPDATED")]
    for entry in entries:
        age = time.time() - entry.updated
        tape = " (cpu tape)" if (entry.mode, entry.backend) == ("graph", "cpu tape") else ""
        rows.append(
            (
                text.one_line(entry.name),
                entry.status,
                text.count(entry.step) + (f"/{text.count(entry.total_steps)}" if entry.total_steps else ""),
                entry.mode + tape if entry.step else "-",
                "-" if entry.loss is None else text.number(entry.loss),
                text.one_line(entry.host),
                "-" if not entry.updated else "now" if age < 3 else f"{text.seconds(round(age))} ago",
            )
        )
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def gpu_lines(gpus: tuple["Gpu", ...]) -> list[str]:
    from .. import text

    lines = []
    for gpu in gpus:
        parts = [f"GPU{gpu.index}", text.one_line(gpu.name)]
        if gpu.utilization is not None:
            parts.append(f"{gpu.utilization:.0f}%")
        if gpu.memory_used is not None and gpu.memory_total:
            parts.append(f"{text.size(gpu.memory_used)} of {text.size(gpu.memory_total)}")
        lines.append("  ".join(parts))
    return lines


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List the runs, live ones first."""
    from ...core.runs.listing import list_runs
    from .report import json_line

    entries = list_runs()
    objects = (json_line(vars(entry) | {"folder": str(entry.folder)}) for entry in entries)
    for line in objects if as_json else run_table(entries):
        click.echo(line)


@click.command(short_help="Print a run's events and output.")
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the run ends.")
def logs(run: str, follow: bool) -> None:
    """Print RUN's events, what its code printed, and the traceback if it failed."""
    from ...core.protocol.events import ENDED, Setup, Started, StatusChanged
    from ...core.runs.folder import find_run
    from ...core.runs.reading import JournalReader, final_state, is_over

    folder = find_run(run)
    reader, ended, on_tape = JournalReader(folder), False, False
    while True:
        over = is_over(folder)
        for event in reader.read():
            on_tape = event.on_tape if isinstance(event, Setup) else on_tape
            _print_event(event, on_tape)
            if isinstance(event, Started | StatusChanged):
                ended = isinstance(event, StatusChanged) and event.status in ENDED
        if over and not ended:
            _print_event(final_state(folder).status, on_tape)
        if over or not follow:
            return
        time.sleep(0.2)


def _print_event(event: "Event", on_tape: bool) -> None:
    from ..text import plain
    from .report import log_line

    if (line := log_line(event, on_tape)) is not None:
        click.echo(line)
    if details := getattr(event, "traceback", ""):
        click.echo(plain(details).rstrip())


@click.command(short_help="Delete runs, with their checkpoints.")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=complete_run)
def rm(runs: tuple[str, ...]) -> None:
    """Delete each RUN with its journal and checkpoints. A live run is refused."""
    from ...core.runs.folder import find_run
    from ...core.runs.listing import remove_run
    from ..text import one_line

    folders = {run: find_run(run) for run in runs}
    for run, folder in folders.items():
        # Or a second `cgtop rm linear` would take linear-2 with it.
        if re.fullmatch(rf"{re.escape(run)}-\d+", folder.name):
            raise BadRequest(f"there is no run `{run}`. Did you mean `{folder.name}`?")
    for folder in dict.fromkeys(folders.values()):
        remove_run(folder)
        click.echo(f"removed {one_line(folder.name)}")
