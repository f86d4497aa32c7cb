"""`cgtop show` and `cgtop compare`."""

import click

from . import stdout
from .options import complete_run, json_option, run_argument, ssh_options


@click.command(short_help="Print a run's command, config, commit, versions and results.")
@run_argument
@json_option
@ssh_options
def show(run: str, as_json: bool, ssh: str, remote_command: str) -> None:
    """Print what RUN is, what it ran on, and how it did. RUN may be HOST:RUN.

    \b
    Examples:
      cgtop show linear
      cgtop show gpu17:linear --json
    """
    from ...core.runs.description import description
    from ..printing.descriptions import one_run
    from ..printing.lines import json_line
    from .targets import state_of

    run_object = description(*state_of(run, ssh, remote_command))
    stdout.echo(json_line(run_object) if as_json else "\n".join(one_run(run_object)))


@click.command(short_help="Print the settings in which runs differ, beside their results.")
@click.argument("runs", nargs=-1, required=True, metavar="RUN RUN...", shell_complete=complete_run)
@json_option
@ssh_options
def compare(runs: tuple[str, ...], as_json: bool, ssh: str, remote_command: str) -> None:
    """Print the settings in which the runs differ, their last and best validation, and their speed.

    A RUN may be HOST:RUN. The best validation is by `checkpoint.best`, or else the lowest loss. With
    --json, each line is what `show --json` prints for one run.

    \b
    Examples:
      cgtop compare linear linear-2 linear-3
      cgtop compare base gpu17:wide --json
    """
    import shutil
    import sys

    from ...core.runs.description import description
    from ..printing.descriptions import several_runs
    from ..printing.lines import json_line
    from .targets import state_of

    if len(runs) < 2:
        raise click.UsageError("`compare` needs two runs or more. `cgtop show RUN` describes one.")
    objects = [description(*state_of(run, ssh, remote_command)) for run in runs]
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    stdout.echo("\n".join(map(json_line, objects) if as_json else several_runs(objects, width)))
