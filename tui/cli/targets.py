"""From RUN, HOST:RUN and HOST: on the command line to what reads them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import click

from ...core.protocol.state import RunState
from ...core.runs.description import current_state
from ...core.runs.errors import BadRequest
from ...core.runs.folder import find_run
from ...core.runs.listing import default_run
from ...core.runs.ssh.asking import remote_state
from ...core.runs.ssh.connection import SshRoute, split_target
from ...core.runs.ssh.hosts import RemoteWatcher
from ...core.runs.watching import HostWatcher, LocalWatcher
from ..text import plain

HERE = ":"  # this machine, in a list of hosts


def say(text: str) -> None:
    click.echo(plain(text), err=True)


def route_of(target: str, ssh: str, remote_command: str) -> tuple[SshRoute | None, str]:
    """The route is None for a run on this machine. On it, ssh may ask for a passphrase."""
    host, run = split_target(target)
    return SshRoute(host, ssh, remote_command, say) if host else None, run


def folder_of(run: str) -> Path:
    return find_run(run) if run else default_run()


def state_of(target: str, ssh: str, remote_command: str) -> tuple[str, RunState, str]:
    """The run's name, its state and, if it is remote, its host."""
    route, run = route_of(target, ssh, remote_command)
    if route:
        return *remote_state(route, run), route.host
    folder = find_run(run)
    return folder.name, current_state(folder), ""


def hosts_of(targets: Sequence[str]) -> dict[str, list[str]]:
    """The starts of the run names that are asked for, by host. This machine is the empty host."""
    hosts: dict[str, list[str]] = {}
    for target in targets:
        host, start = ("", "") if target == HERE else split_target(target)
        if not host and target != HERE:
            raise BadRequest(
                f"`{target}` is not a host, which ends with a colon: `gpu1:`. --filter picks runs by name."
            )
        hosts.setdefault(host, []).append(start)
    return hosts


@contextmanager
def watching(
    hosts: Sequence[str], ssh: str, remote_command: str, *, once: bool = False, may_prompt: bool = False
) -> Iterator[list[HostWatcher]]:
    def watcher(host: str) -> HostWatcher:
        route = SshRoute(host, ssh, remote_command, say if may_prompt else None)
        return RemoteWatcher(route) if host else LocalWatcher(once=once)

    with ExitStack() as stack:
        yield [stack.enter_context(closing(watcher(host))) for host in hosts]
