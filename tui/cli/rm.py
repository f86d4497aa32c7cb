"""`cgtop rm`."""

import re

import click

from ...core.runs.errors import BadRequest
from .options import complete_run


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
