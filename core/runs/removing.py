"""Deleting a run, or moving it out of the list so that it can be brought back."""

import os
import shutil
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from .errors import BadRequest, RunError
from .folder import JOURNAL, LAST_WORDS, LOCK, SOCKET, STATE, Claim, runs_home
from .summary import SETTINGS, SUMMARY, read_summary

_RUN_FILES = (
    *(JOURNAL, STATE, f"{STATE}.new", LOCK, SOCKET, LAST_WORDS, SUMMARY, SETTINGS),
    *("checkpoints", "ranks", "trace-*.json"),
)


def removed_home() -> Path:
    """Beside the runs, so that moving one copies nothing. No run's name starts with a dot."""
    return runs_home() / ".removed"


def remove_run(folder: Path) -> None:
    try:
        if folder.parent.resolve() not in (runs_home().resolve(), removed_home().resolve()):
            _refuse_if_more_than_a_run(folder)
        _refuse_if_live(folder)
        folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    except OSError as error:
        raise RunError(f"cannot remove {folder}: {error.strerror}") from None


def move_aside(folder: Path) -> Path:
    """Returns where the run now is."""
    names = (folder.name if number == 1 else f"{folder.name}.{number}" for number in count(1))
    try:
        _refuse_if_live(folder)
        removed_home().mkdir(0o700, exist_ok=True)
        return folder.rename(
            next(path for name in names if not os.path.lexists(path := removed_home() / name))
        )
    except OSError as error:
        raise RunError(
            f"cannot move `{folder.name}` to {removed_home()}: {error.strerror}. "
            "Give its whole name to delete it."
        ) from None


def _refuse_if_live(folder: Path) -> None:
    if (folder / LOCK).exists():  # a full disk may have no room to make one
        Claim.existing(folder).release()  # NFS cannot delete a folder that holds an open file


def _refuse_if_more_than_a_run(folder: Path) -> None:
    """Any folder can be given as a run, and all of it would go."""
    if not read_summary(folder).host:
        raise BadRequest(f"{folder} is not a run folder")
    for name in sorted(os.listdir(folder)):
        if not any(fnmatch(name, pattern) for pattern in _RUN_FILES):
            raise BadRequest(
                f"{folder} holds `{name}`, which is no part of a run. Nothing was deleted: "
                "move that out first, or delete the folder yourself."
            )
