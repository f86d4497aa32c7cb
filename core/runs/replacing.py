"""Writing a file so that a failed write leaves the old one as it was."""

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO


def replacing(path: Path) -> AbstractContextManager[IO[bytes]]:
    """A file whose content reaches `path` only if the block ends well. A stream is written as it goes."""
    try:
        old = path.stat()
    except FileNotFoundError:
        return _by_renaming(path.resolve(), None)
    if not stat.S_ISREG(old.st_mode) or _names_a_descriptor(path):
        return open(path, "ab")
    os.close(os.open(path, os.O_WRONLY))  # renaming would not heed a file's being read-only
    target = path.resolve()
    # A new file would not have the old one's other names, or its owners.
    ours = old.st_nlink == 1 and (old.st_uid, old.st_gid) == (os.geteuid(), os.getegid())
    if ours and os.access(target.parent, os.W_OK) and target.parent.stat().st_dev == old.st_dev:
        return _by_renaming(target, stat.S_IMODE(old.st_mode))
    return _in_place(target)


def _names_a_descriptor(path: Path) -> bool:
    """As /dev/stdout does. Whoever opened that file would not see one that took its name."""
    while path.is_symlink():
        if path.parent.resolve().is_relative_to("/proc"):
            return True
        path = path.parent / path.readlink()
    return False


@contextmanager
def _by_renaming(target: Path, mode: int | None) -> Iterator[IO[bytes]]:
    draft = target.with_name(f".cgtop-{secrets.token_hex(4)}.new")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _in_place(target: Path) -> Iterator[IO[bytes]]:
    """The old content is touched only once the new one is whole, and the disk has given room for it."""
    with tempfile.TemporaryFile() as draft, open(os.open(target, os.O_WRONLY), "wb") as file:
        yield draft
        size, old_size = draft.tell(), os.fstat(file.fileno()).st_size
        draft.seek(0)
        if size > old_size:
            try:
                os.posix_fallocate(file.fileno(), old_size, size - old_size)
            except OSError:
                file.truncate(old_size)
                raise
        shutil.copyfileobj(draft, file)
        file.truncate()
