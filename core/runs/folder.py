"""Run folders: where they are, what they are called, and which process owns one."""

import difflib
import fcntl
import os
import re
import shutil
import socket
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from .errors import BadRequest, RunError
from .summary import Summary, read_summary, write_summary

JOURNAL, STATE, LOCK, SOCKET, LAST_WORDS = "journal", "state", "lock", "socket", "last-words"
MAX_NAME_BYTES = 100
_SILENCE = 10.0  # seconds without a heartbeat after which another host's run may be taken over


def runs_home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.environ.get("CGTOP_HOME") or f"{state}/cgtop").expanduser().absolute() / "runs"


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / JOURNAL)


def all_folders() -> list[Path]:
    try:
        return sorted(folder for folder in runs_home().iterdir() if is_run(folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RunError(f"cannot list {runs_home()}: {error.strerror}") from None


def is_name(name: str) -> bool:
    sound = name.isprintable() and name == name.strip() and not re.search(r"^[-.]|[/:]", name)
    return sound and 0 < len(name.encode()) <= MAX_NAME_BYTES


def find_run(run: str) -> Path:
    """The folder for a name, a unique prefix of one, or a path."""
    if is_name(run) and is_run(runs_home() / run):
        return runs_home() / run
    if run and is_run(path := Path(os.path.expanduser(run))):
        return path.resolve()
    names = [folder.name for folder in all_folders()]
    matches = [name for name in names if run and name.startswith(run)]
    if len(matches) == 1:
        return runs_home() / matches[0]
    if matches:
        raise BadRequest(f"`{run}` could be any of {', '.join(matches)}")
    if remote := re.fullmatch(r"([^/:]+):(.+)", run):
        raise BadRequest(f"this command does not take HOST:RUN. Run it on {remote[1]}.")
    close = difflib.get_close_matches(run, names, 1)
    advice = f"Did you mean `{close[0]}`?" if close else "`cgtop ls` lists the runs."
    raise BadRequest(f"there is no run `{run}` in {runs_home()}. {advice}")


def is_foreign(summary: Summary) -> bool:
    """Unfinished on another host, where neither its lock nor its pid says whether it lives."""
    return not summary.ended and summary.host not in ("", socket.gethostname())


def is_owned(folder: Path) -> bool:
    """Whether a process holds the run."""
    try:
        lock = os.open(folder / LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # some cluster file systems have no locks; the heartbeat stands in
        summary = read_summary(folder)
        return not summary.ended and time.time() - summary.updated < _SILENCE
    finally:
        os.close(lock)
    return False


class Claim:
    """The right to write a run folder. It lasts while `lock` is open, in this process or one it passed to."""

    def __init__(self, folder: Path, lock: int) -> None:
        os.set_inheritable(lock, False)
        self.folder, self.lock = folder, lock

    @classmethod
    def new(cls, name: str | None, source: str = "", identity: str = "", *, reuse: bool = False) -> "Claim":
        """A fresh run, named after `source` if `name` is None. With `reuse`, one that may exist."""
        if name is not None and not is_name(name):
            raise BadRequest(
                f"{name!r} cannot name a run. A name is 1 to {MAX_NAME_BYTES} bytes of printable text "
                "with no `/` or `:`, and does not start with `.` or `-`."
            )
        try:
            for parent in (runs_home().parent, runs_home()):
                parent.mkdir(0o700, parents=True, exist_ok=True)
            folder, made = (_make_numbered(source), True) if name is None else _make_named(name, reuse)
            with ExitStack() as undo:
                undo.callback(_remove_if_empty, folder)
                claim = cls.existing(folder)
                if made:  # half a run would hold the name, and be in no list
                    undo.callback(shutil.rmtree, folder, ignore_errors=True)
                undo.callback(claim.release)
                write_summary(folder, read_summary(folder).starting(identity))
                os.close(os.open(folder / JOURNAL, os.O_CREAT | os.O_WRONLY, 0o600))
                undo.pop_all()
        except OSError as error:
            raise RunError(
                f"cannot make a run in {runs_home()}: {error.strerror}. "
                "Set CGTOP_HOME to a writable folder on a disk with room."
            ) from None
        return claim

    @classmethod
    def existing(cls, folder: Path) -> "Claim":
        _wait_for_other_host(folder)
        lock = os.open(folder / LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        for _ in range(50):  # a viewer's probe holds it for a moment, and so does a run that is closing
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
                continue
            except OSError:
                if is_owned(folder):
                    break
            return cls(folder, lock)
        os.close(lock)
        raise BadRequest(f"`{folder.name}` is still running. Stop it first: cgtop ctl {folder.name} stop")

    def release(self) -> None:
        lock, self.lock = self.lock, -1
        if lock >= 0:
            os.close(lock)


def _wait_for_other_host(folder: Path) -> None:
    seen = read_summary(folder)
    if not is_foreign(seen) or time.time() - seen.updated > 30 * _SILENCE:  # clocks differ
        return
    deadline = time.monotonic() + _SILENCE
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if read_summary(folder).updated != seen.updated:
            raise BadRequest(f"`{folder.name}` is still running on {seen.host}. Stop it there first.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _make_named(name: str, reuse: bool) -> tuple[Path, bool]:
    """The folder, and whether it is new."""
    folder = runs_home() / name
    # A typo in the config must not cost the name. The journal is added to, so nothing is lost.
    before = read_summary(folder)
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        if folder.is_dir() and (reuse or (before.status, before.step) == ("failed", 0)):
            return folder, False
        raise BadRequest(
            f"a run named `{name}` exists. Choose another name, go on with --resume, or `cgtop rm` it."
        ) from None
    return folder, True


def _make_numbered(source: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", Path(source).stem)[: MAX_NAME_BYTES // 4 - 2].strip("-.") or "run"
    numbers = count(1)
    while True:
        number = next(numbers)
        folder = runs_home() / (stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            return folder
