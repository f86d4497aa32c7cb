"""The far end of the commands that take HOST:, and the form of what it sends.

Every answer starts with MARK, before anything can fail. Version 0.1.0 has no `answer` command, so it
exits with status 2 and no mark.
"""

import json
import os
import select
import shutil
import time
from pathlib import Path
from typing import IO, Any

import msgspec

from ...protocol.frames import encode
from ...system.gpus import all_gpus
from ..description import current_state
from ..folder import JOURNAL
from ..listing import Lister, RunEntry
from ..summary import Summary, read_summary

MARK = b"\0cgtop answer 1\n"
_SURVEY_EVERY = 2.0  # seconds


class Heading(msgspec.Struct, frozen=True):
    """A line that comes before a run's journal or weights."""

    name: str
    summary: Summary = Summary()


def send_surveys(out: IO[bytes]) -> None:
    """A line every two seconds, with the runs that have changed, until the viewer closes standard input."""
    lister = Lister()
    sent: dict[str, RunEntry] = {}
    while True:
        runs, (gpus, problem) = {run.name: run for run in lister.runs()}, all_gpus()
        survey = {
            "time": time.time(),
            "changed": [_fields(run) for name, run in runs.items() if sent.get(name) is not run],
            "removed": [name for name in sent if name not in runs],
            "gpus": msgspec.to_builtins(gpus),
            "gpu_problem": problem,
        }
        out.write(json.dumps(survey).encode() + b"\n")
        out.flush()
        sent = runs
        if select.select([0], [], [], _SURVEY_EVERY)[0] and not os.read(0, 1024):
            return


def _fields(run: RunEntry) -> dict[str, Any]:
    return vars(run) | {"folder": str(run.folder)}


def send_state(folder: Path, out: IO[bytes]) -> None:
    """All but the charts and the log."""
    out.write(_heading(folder) + encode(current_state(folder).replay()[-1]))


def send_file(folder: Path, out: IO[bytes], path: Path | None = None) -> None:
    """The journal, unless `path` is given."""
    out.write(_heading(folder))
    with open(path or folder / JOURNAL, "rb") as file:
        shutil.copyfileobj(file, out)


def _heading(folder: Path) -> bytes:
    return json.dumps(msgspec.to_builtins(Heading(folder.name, read_summary(folder)))).encode() + b"\n"
