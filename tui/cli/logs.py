"""`cgtop logs`."""

import time
from typing import TYPE_CHECKING

import click

from .options import run_argument

if TYPE_CHECKING:
    from ...core.protocol.events import Event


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
    from .lines import log_line

    if (line := log_line(event, on_tape)) is not None:
        click.echo(line)
    if details := getattr(event, "traceback", ""):
        click.echo(plain(details).rstrip())
