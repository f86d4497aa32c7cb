"""From a config to a claimed run folder and, unless it trains in the foreground, a process of its own."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.config.schema import Config
from ...core.runs.errors import RunError
from ...core.runs.folder import LAST_WORDS, Claim
from ...core.runs.listing import latest_with_identity
from .. import signals
from .resuming import refuse_anothers_run

PARENT_RUN = "CGTOP_PARENT_RUN"  # set for the ranks that a run process starts

# Overrides that change how long, where or how fast a config trains, but not what it trains.
_SAME_RUN = ("steps", "epochs", "device", "mode", "graph", "compile", "checkpoint", "journal", "validate")


def own_command(*arguments: str) -> list[str]:
    # -P: a `random.py` in the working folder must not replace the library's.
    return [sys.executable, "-P", "-m", "cgtop.tui", *arguments]


def _identity(config: Config, overrides: tuple[str, ...]) -> str:
    values = dict(override.partition("=")[::2] for override in overrides)
    kept = sorted(item for item in values.items() if item[0].partition(".")[0] not in _SAME_RUN)
    return hashlib.sha256(ascii((str(config.path.resolve()), kept)).encode()).hexdigest()[:32]


def claim_run(config: Config, overrides: tuple[str, ...], name: str | None, resume: bool) -> Claim:
    identity = _identity(config, overrides)
    if resume and name is None:
        name = latest_with_identity(identity)
    elif resume and name is not None:
        refuse_anothers_run(name, config.path, identity)
    return Claim.new(name, str(config.path), identity, reuse=resume)


@contextmanager
def spawned(
    claim: Claim, config: Config, overrides: tuple[str, ...], resume: bool, on_alert: str | None
) -> Iterator[subprocess.Popen[bytes]]:
    """The run process. Ctrl-C stops it, for until a dashboard has the keyboard, nobody knows of it."""
    flags = ["--resume"] * resume + [f"--on-alert={on_alert}"] * bool(on_alert)
    command = own_command(
        "host", *flags, "--", str(claim.folder), str(claim.lock), str(config.path), *overrides
    )
    process = None
    try:
        # The child inherits the mask, and holds these signals back until it can handle them.
        with signals.held():
            process = _start(command, claim)
        yield process
    except KeyboardInterrupt:
        if process:
            process.terminate()
        raise


def _start(command: list[str], claim: Claim) -> subprocess.Popen[bytes]:
    """The lock passes to the new process, so the run never looks dead in between."""
    try:
        errors = os.open(claim.folder / LAST_WORDS, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
        with open(errors, "wb") as stderr:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[claim.lock],
                start_new_session=True,
            )
    except OSError as error:
        raise RunError(f"cannot start the run process: {error}") from None
    finally:
        claim.release()
