"""`cgtop attach`, bare `cgtop`, and the far end of a remote attach."""

import os
import re
import shlex
import stat
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING

import click

from .options import complete_run, has_terminal, headless_option, json_option, ssh_options

if TYPE_CHECKING:
    from ...core.runs.feed import Feed

_REMOTE = re.compile(r"(?P<host>(?:[^/:@\[]*@)?\[[^]/]+\]|[^/:]+):(?P<run>.*)", re.DOTALL)


def open_feed(target: str, ssh: str, remote_command: str) -> "Feed":
    """For RUN, HOST:RUN, HOST: or nothing at all."""
    from ...core.runs.folder import find_run
    from ...core.runs.listing import default_run
    from ...core.runs.local import LocalFeed
    from ...core.runs.ssh.remote import RemoteFeed
    from ..text import plain

    if (remote := _REMOTE.fullmatch(target)) and not os.path.isdir(target):
        return RemoteFeed(
            re.sub(r"[][]", "", remote["host"]),
            remote["run"],
            ssh=ssh,
            remote_command=remote_command,
            show=lambda said: click.echo(plain(said), err=True),
        )
    return LocalFeed(find_run(target) if target else default_run())


def show_dashboard(feed: "Feed", target: str) -> int:
    from ..dashboard.app import run_dashboard
    from ..printing.lines import closing_line, exit_status, failure
    from ..text import one_line

    with closing(feed):
        outcome = run_dashboard(feed)
    state, link, target = outcome.state, outcome.link, shlex.quote(one_line(target))
    status = exit_status(state.status)
    if state.ended and not state.status.bad_config:
        click.echo(closing_line(state))
    if state.status.status == "failed":
        click.echo(failure(state, link.host), err=True)
    elif state.ended:
        pass
    elif link.state == "ended":
        click.echo(one_line(link.detail or "the run was lost"), err=True)
        status = 1
    elif outcome.stopping:
        click.echo(f"The run is stopping.\n  Watch it: cgtop attach {target}")
    else:
        click.echo(
            f"The run goes on.\n  Watch it: cgtop attach {target}\n  Stop it:  cgtop ctl {target} stop"
        )
    return 128 + outcome.signal if outcome.signal else status


def _print_lines(feed: "Feed", as_json: bool) -> int:
    from ..printing.printer import RunPrinter

    printer, link_state = RunPrinter(as_json), "live"
    with closing(feed):
        while not printer.gone:
            link = feed.link
            printer.show(feed.poll())
            if printer.state.ended:
                return printer.finish(link.host) or _output_status(printer.gone)
            if link.state == "ended":
                printer.warn(link.detail)
                return 1
            if link.state not in (link_state, "connecting"):
                link_state = link.state
                printer.warn(f"{link.state}: {link.detail}" if link.detail else link.state)
            time.sleep(0.1)
    return _output_status(printer.gone)


def _output_status(gone: bool) -> int:
    """A reader may leave, as `head` does. A file that takes no more is a failure."""
    mode = os.fstat(1).st_mode
    return int(gone and not stat.S_ISFIFO(mode) and not stat.S_ISSOCK(mode))


def choose() -> int:
    from ...core.runs.listing import list_runs
    from ...core.runs.local import LocalFeed
    from ...core.system.gpus import all_gpus
    from .ls import gpu_lines, run_table

    if not (entries := list_runs()) or not has_terminal():
        click.echo("\n".join([*gpu_lines(all_gpus()[0]), *run_table(entries)]))
        return 0

    from ..dashboard.picker import pick_run

    entry = pick_run(list_runs, all_gpus)
    return show_dashboard(LocalFeed(entry.folder), entry.name) if entry else 0


@click.command(short_help="Watch a run, here or on another machine.")
@click.argument("target", default="", metavar="[RUN | HOST:[RUN]]", shell_complete=complete_run)
@headless_option
@json_option
@ssh_options
def attach(target: str, headless: bool, as_json: bool, ssh: str, remote_command: str) -> None:
    """Watch a live, finished or crashed run.

    RUN is a name, a unique prefix or a run folder. Left out, it is the only live run or, with none live,
    the newest. HOST is anything that ssh accepts; the dashboard is drawn here.

    \b
    Examples:
      cgtop attach linear
      cgtop attach gpu17:linear --remote-command '~/project/.venv/bin/cgtop'
      cgtop attach me@gpu17: --ssh 'ssh -J bastion' --json
    """
    if headless or as_json or not has_terminal():
        sys.exit(_print_lines(open_feed(target, ssh, remote_command), as_json))
    if not target:
        from ...core.protocol.events import ENDED
        from ...core.runs.listing import default_run, list_runs

        if sum(entry.status not in ENDED for entry in list_runs()) > 1:
            sys.exit(choose())
        target = default_run().name
    sys.exit(show_dashboard(open_feed(target, ssh, remote_command), target))


@click.command(hidden=True)
@click.argument("run", default="")
def relay(run: str) -> None:
    """Stream RUN's frames on stdout, and take commands on stdin."""
    from ...core.runs.folder import find_run
    from ...core.runs.listing import default_run
    from ...core.runs.ssh import relay

    relay.relay(find_run(run) if run else default_run())
