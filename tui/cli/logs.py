"""`cgtop logs`."""

import select
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from . import stdout
from .options import run_argument, ssh_options

if TYPE_CHECKING:
    from ...core.protocol.events import Event


@click.command(short_help="Print a run's events and output.")
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the run ends; exit 1 if it fails.")
@ssh_options
def logs(run: str, follow: bool, ssh: str, remote_command: str) -> None:
    """Print RUN's events, what its code printed, and the traceback if it failed. RUN may be HOST:RUN."""
    from ...core.runs.folder import find_run
    from ...core.runs.ssh.asking import RemoteLog
    from ..text import plain
    from .targets import route_of

    route, run = route_of(run, ssh, remote_command)
    if not route:
        sys.exit(_print_log(find_run(run), follow))
    log = RemoteLog(route, run, follow)
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that ssh ends too
    try:
        with closing(log.lines()) as lines:
            for line in lines:
                stdout.echo(plain(line))
    finally:
        signal.signal(signal.SIGTERM, before)
    sys.exit(int(log.run_failed))


def _print_log(folder: Path, follow: bool) -> int:
    from ...core.protocol.events import ENDED, Setup, Started, StatusChanged
    from ...core.runs.journal_reader import JournalReader, final_state, is_over

    reader_gone = select.poll()
    reader_gone.register(1, 0)  # as when ssh hangs up: a quiet run would keep this process for days
    reader, status, on_tape = JournalReader(folder), "starting", False
    setup: Setup | None = None
    while True:
        over = is_over(folder)
        for event in reader.read():
            if isinstance(event, Setup):
                earlier, setup, on_tape = setup, event, event.on_tape
                if event.only_retotals(earlier):
                    continue
            _print_event(event, on_tape)
            if isinstance(event, Started | StatusChanged):
                status = event.status if isinstance(event, StatusChanged) else "starting"
        if over and status not in ENDED:
            _print_event(end := final_state(folder).status, on_tape)
            status = end.status
        if over or not follow:
            return int(follow and status == "failed")
        if reader_gone.poll(200):
            return 0


def _print_event(event: "Event", on_tape: bool) -> None:
    from ..printing.lines import log_line
    from ..text import plain

    if (line := log_line(event, on_tape)) is not None:
        stdout.echo(line)
    if details := getattr(event, "traceback", ""):
        stdout.echo(plain(details).rstrip())
