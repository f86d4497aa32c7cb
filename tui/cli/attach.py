"""`cgtop attach`, bare `cgtop`, and the far end of a remote attach."""

import os
import shlex
import stat
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

import click

from .options import alert_option, complete_run, has_terminal, headless_option, json_option, ssh_options

if TYPE_CHECKING:
    from ...core.runs.feed import Feed
    from ...core.runs.sifting import Sieve
    from ..dashboard.app import Departure


def open_feed(target: str, ssh: str, remote_command: str) -> "Feed":
    """For RUN, HOST:RUN, HOST: or nothing at all."""
    from ...core.runs.ssh.connection import split_target

    return _feed_on(*split_target(target), ssh, remote_command)


def _feed_on(host: str, run: str, ssh: str, remote_command: str) -> "Feed":
    from ...core.runs.local import LocalFeed
    from ...core.runs.ssh.remote import RemoteFeed
    from .targets import folder_of, say

    if host:
        return RemoteFeed(host, run, ssh=ssh, remote_command=remote_command, show=say)
    return LocalFeed(folder_of(run))


def _alerting(feed: "Feed", on_alert: str | None) -> "Feed":
    from ...core.runs.alerting import AlertingFeed
    from .targets import say

    return AlertingFeed(feed, on_alert, say) if on_alert else feed


def show_dashboard(feed: "Feed", target: str) -> int:
    return _show_all({target: lambda: feed})


def _show_all(openers: Mapping[str, Callable[[], "Feed"]], on_alert: str | None = None) -> int:
    """By the name that a command would take. The exit status is the worst of the runs'."""
    with ExitStack() as stack:
        feeds = [stack.enter_context(closing(_alerting(opener(), on_alert))) for opener in openers.values()]

        from ..dashboard.app import run_dashboard

        first = run_dashboard(*feeds)
    departures = zip((first, *first.others), openers, strict=False)
    status = max([_say_farewell(each, target, alone=len(feeds) == 1) for each, target in departures])
    return 128 + first.signal if first.signal else status


def _say_farewell(outcome: "Departure", target: str, alone: bool) -> int:
    from ..printing.lines import closing_line, exit_status, failure
    from ..text import one_line

    state, link, target = outcome.state, outcome.link, shlex.quote(one_line(target))
    status, subject = exit_status(state.status), "The run" if alone else target
    if state.ended and not state.status.bad_config:
        click.echo(closing_line(state))
    if state.status.status == "failed":
        click.echo(failure(state, link.host), err=True)
    elif state.ended:
        pass
    elif link.state == "ended":
        click.echo(one_line(link.detail or f"{subject} was lost"), err=True)
        status = 1
    elif outcome.stopping:
        click.echo(f"{subject} is stopping.\n  Watch it: cgtop attach {target}")
    elif link.host and state.started is None:
        click.echo(f"Nothing has come from {link.host} yet.\n  Watch it: cgtop attach {target}")
    else:
        click.echo(
            f"{subject} goes on.\n  Watch it: cgtop attach {target}\n  Stop it:  cgtop ctl {target} stop"
        )
    return status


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


def choose_here(on_alert: str | None = None) -> int:
    from ...core.runs.folder import all_folders
    from ...core.runs.sifting import Sieve
    from .targets import HERE

    if has_terminal() and all_folders():
        return choose([HERE], Sieve(), "", "", on_alert)

    from ...core.system.gpus import all_gpus
    from ..printing.tables import gpu_line
    from .lists import print_here

    for gpu in all_gpus()[0]:
        click.echo(gpu_line(gpu))
    return print_here(Sieve(), as_json=False)


def choose(
    targets: Sequence[str], sieve: "Sieve", ssh: str, remote_command: str, on_alert: str | None = None
) -> int:
    """The picker for these hosts, and then the dashboard of what is picked."""
    from ..printing.tables import target
    from .targets import hosts_of, watching

    hosts = hosts_of(targets)
    if any(start for starts in hosts.values() for start in starts):
        raise click.UsageError("give hosts alone, as in `cgtop gpu1: gpu2:`. `cgtop attach` takes HOST:RUN.")
    with watching(list(hosts), ssh, remote_command) as watchers:
        from ..dashboard.picker import pick_runs  # while the hosts are being asked

        picked = pick_runs(watchers, sieve)
    openers = {
        target(run): partial(_feed_on, run.remote, str(run.folder), ssh, remote_command) for run in picked
    }
    return _show_all(openers, on_alert) if picked else 0


@click.command(short_help="Watch a run or overlay several, here or on other machines.")
@click.argument("targets", nargs=-1, metavar="[RUN | HOST:[RUN]]...", shell_complete=complete_run)
@headless_option
@json_option
@alert_option
@ssh_options
def attach(
    targets: tuple[str, ...],
    headless: bool,
    as_json: bool,
    on_alert: str | None,
    ssh: str,
    remote_command: str,
) -> None:
    """Watch a live, finished or crashed run. Several runs are drawn over each other.

    RUN is a name, a unique prefix or a run folder. Left out, it is the only live run or, with none live,
    the newest. HOST is anything that ssh accepts; the dashboard is drawn here.

    \b
    Examples:
      cgtop attach linear
      cgtop attach linear linear-2 gpu17:linear
      cgtop attach gpu17:linear --remote-command '~/project/.venv/bin/cgtop'
      cgtop attach me@gpu17: --ssh 'ssh -J bastion' --json
    """
    if headless or as_json or not has_terminal():
        if len(targets) > 1:
            raise click.UsageError(
                "only the dashboard overlays runs, and it needs a terminal. `cgtop compare` prints a table."
            )
        sys.exit(_print_lines(_alerting(open_feed("".join(targets), ssh, remote_command), on_alert), as_json))
    if not any(targets):
        from ...core.runs.listing import default_run, list_runs

        if sum(not entry.ended for entry in list_runs(thorough=False)) > 1:
            sys.exit(choose_here(on_alert))
        targets = (default_run().name,)
    sys.exit(_show_all({each: partial(open_feed, each, ssh, remote_command) for each in targets}, on_alert))


@click.command(hidden=True)
@click.argument("run", default="")
def relay(run: str) -> None:
    """Stream RUN's frames on stdout, and take commands on stdin."""
    from ...core.runs.folder import find_run
    from ...core.runs.listing import default_run
    from ...core.runs.ssh import relay

    relay.relay(find_run(run) if run else default_run())
