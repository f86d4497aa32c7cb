"""`cgtop logs`."""

import sys
import time
from typing import TYPE_CHECKING

import click

from . import stdout
from .options import run_argument

if TYPE_CHECKING:
    from ...core.protocol.events import Event


@click.command(short_help="Print a run's events and output.")
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the run ends; exit 1 if it fails.")
def logs(run: str, follow: bool) -> None:
    """Print RUN's events, what its code printed, and the traceback if it failed."""
    from ...core.protocol.events import ENDED, Setup, Started, StatusChanged
    from ...core.runs.folder import find_run
    from ...core.runs.journal_reader import JournalReader, final_state, is_over

    folder = find_run(run)
    reader, status, on_tape = JournalReader(folder), "starting", False
    while True:
        over = is_over(folder)
        for event in reader.read():
            on_tape = event.on_tape if isinstance(event, Setup) else on_tape
            _print_event(event, on_tape)
            if isinstance(event, Started | StatusChanged):
                status = event.status if isinstance(event, StatusChanged) else "starting"
        if over and status not in ENDED:
            _print_event(end := final_state(folder).status, on_tape)
            status = end.status
        if over or not follow:
            sys.exit(1 if follow and status == "failed" else 0)
        time.sleep(0.2)


def _print_event(event: "Event", on_tape: bool) -> None:
    from ..printing.lines import log_line
    from ..text import plain

    if (line := log_line(event, on_tape)) is not None:
        stdout.echo(line)
    if details := getattr(event, "traceback", ""):
        stdout.echo(plain(details).rstrip())
