"""The commit that a folder is at, from the system's git."""

import subprocess
import tempfile
from pathlib import Path

_PATIENCE = 60.0  # seconds; a large tree on a shared disk is slow


def _git(folder: Path, *arguments: str) -> bytes | None:
    """None without git, outside a repository, or if it takes too long."""
    try:
        # Not a pipe: a loader worker that was forked meanwhile would hold it open.
        with tempfile.TemporaryFile() as output:
            subprocess.run(
                ["git", "--no-optional-locks", "-C", str(folder), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=_PATIENCE,
                check=True,
            )
            output.seek(0)
            return output.read(1024)
    except (OSError, subprocess.SubprocessError):
        return None


def head_commit(folder: Path) -> str | None:
    return (_git(folder, "rev-parse", "--verify", "HEAD") or b"").decode(errors="replace").strip() or None


def is_dirty(folder: Path) -> bool | None:
    """As `git describe --dirty` has it: untracked files do not count."""
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return None if changes is None else bool(changes)
