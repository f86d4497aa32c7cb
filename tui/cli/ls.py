"""`cgtop ls`."""

import time
from typing import TYPE_CHECKING

import click

from . import stdout
from .options import json_option

if TYPE_CHECKING:
    from ...core.protocol.events import Gpu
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
    from ..printing.lines import json_line

    entries = list_runs()
    objects = (json_line(vars(entry) | {"folder": str(entry.folder)}) for entry in entries)
    for line in objects if as_json else run_table(entries):
        stdout.echo(line)
