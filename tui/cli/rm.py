"""`cgtop rm`."""

import os
import re
import shlex
from pathlib import Path

import click

from ...core.runs.errors import BadRequest
from .options import complete_run


@click.command(short_help="Delete runs, with their checkpoints.")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=complete_run)
def rm(runs: tuple[str, ...]) -> None:
    """Delete each RUN with its journal and checkpoints. A live run is refused.

    A run that is given by only the start of its name is moved to $CGTOP_HOME/runs/.removed instead, and
    stays there until you delete it.
    """
    from ...core.runs.removing import move_aside, remove_run
    from ..text import one_line, plain

    found = [_find(run) for run in runs]
    named_in_full = {folder for folder, in_full in found if in_full}
    for folder in dict.fromkeys(folder for folder, _ in found):
        if folder in named_in_full:
            remove_run(folder)
            click.echo(f"removed {one_line(folder.name)}")
        else:
            kept = shlex.quote(str(move_aside(folder)))
            said = (
                f"removed {folder.name} from the list, but kept its files: that was not its whole name\n"
                f"  Get it back:    mv -T {kept} {shlex.quote(str(folder))}\n"
                f"  Free its space: rm -r {kept}"
            )
            click.echo(plain(said))


def _find(run: str) -> tuple[Path, bool]:
    """The folder, and whether `run` is its whole name or its path."""
    from ...core.runs.folder import find_run, is_name, is_run, runs_home

    if is_name(run) and (runs_home() / run).is_dir():  # even with no journal, it holds the name
        return runs_home() / run, True
    folder, path = find_run(run), Path(os.path.expanduser(run))
    if run and is_run(path):
        return path.absolute() if path.is_symlink() else folder, True
    # Most likely a second `cgtop rm linear`, which does not mean linear-2.
    if re.fullmatch(rf"{re.escape(run)}-\d+", folder.name):
        raise BadRequest(f"there is no run `{run}`. Did you mean `{folder.name}`?")
    return folder, False
