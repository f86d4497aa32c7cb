"""`cgtop ls`, and `cgtop HOST: ...`."""

import sys

import click

from .options import has_terminal, json_option, list_options, ssh_options


@click.command(short_help="List the runs, here or on other machines.")
@click.argument("targets", nargs=-1, metavar="[HOST:]...")
@list_options
@json_option
@ssh_options
def ls(
    targets: tuple[str, ...],
    order: str | None,
    reverse: bool,
    query: str,
    as_json: bool,
    ssh: str,
    remote_command: str,
) -> None:
    """List the runs, live ones first, with the settings in which they differ.

    With hosts, list their runs and GPUs; `:` alone is this machine. A host that does not answer is named on
    standard error, and the exit status is then 1.

    \b
    Examples:
      cgtop ls --sort best
      cgtop ls --filter 'sweep lr=3e-4'
      cgtop ls gpu1: gpu2: --json
    """
    from ...core.runs.sifting import Sieve
    from .lists import print_here, print_hosts

    sieve = Sieve(query, order, reverse)
    sys.exit(
        print_hosts(targets, sieve, as_json, ssh, remote_command) if targets else print_here(sieve, as_json)
    )


@click.command(hidden=True)
@click.argument("targets", nargs=-1, metavar="HOST:...")
@list_options
@json_option
@ssh_options
def hosts(
    targets: tuple[str, ...],
    order: str | None,
    reverse: bool,
    query: str,
    as_json: bool,
    ssh: str,
    remote_command: str,
) -> None:
    """Show every run and GPU of these hosts on one screen. `:` alone is this machine."""
    from ...core.runs.sifting import Sieve
    from .attach import choose
    from .lists import print_hosts

    sieve = Sieve(query, order, reverse)
    if as_json or not has_terminal():
        sys.exit(print_hosts(targets, sieve, as_json, ssh, remote_command))
    sys.exit(choose(targets, sieve, ssh, remote_command))
