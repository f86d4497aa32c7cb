"""The runs on this machine, or on this shared disk."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..protocol.events import ENDED, Status
from .errors import BadRequest, RunError
from .folder import all_folders, runs_home
from .journal_reader import final_state, is_over
from .summary import read_summary


@dataclass(frozen=True)
class RunEntry:
    name: str
    status: Status
    step: int
    mode: str  # in which the last step ran: graph or eager
    total_steps: int | None
    loss: float | None
    host: str
    updated: float
    folder: Path
    backend: str  # cuda or cpu tape; empty until the run is built


def _entry(folder: Path) -> RunEntry:
    over = is_over(folder)  # asked first: a run that ends meanwhile must not look dead
    summary = read_summary(folder)
    status = summary.status
    if over and not summary.ended:
        status = "failed"
        with suppress(RunError):
            state = final_state(folder)
            summary, status = summary.showing(state, state.updated), state.status.status
    loss = None
    with suppress(ValueError):
        loss = float(summary.loss)
    return RunEntry(
        name=folder.name,
        status=status,
        step=summary.step,
        mode=summary.mode,
        total_steps=summary.total_steps,
        loss=loss,
        host=summary.host,
        updated=summary.updated,
        folder=folder,
        backend=summary.backend,
    )


def list_runs() -> list[RunEntry]:
    """Live runs first, by name; then the others, newest first."""
    entries = [_entry(folder) for folder in all_folders()]
    return sorted(entries, key=lambda e: -e.updated if e.status in ENDED else float("-inf"))


def default_run() -> Path:
    """The run that is meant when none is named: the only live one or, with none live, the newest."""
    entries = list_runs()
    live = [entry.name for entry in entries if entry.status not in ENDED]
    if len(live) > 1:
        raise BadRequest(f"several runs are live. Name one of {', '.join(live)}")
    if not entries:
        raise BadRequest(f"there are no runs in {runs_home()}. Start one with `cgtop CONFIG`.")
    return entries[0].folder


def latest_with_identity(identity: str) -> str | None:
    """The name of the newest run that was started from the same config."""
    summaries = {folder.name: read_summary(folder) for folder in all_folders()}
    names = [name for name, summary in summaries.items() if summary.identity == identity]
    return max(names, key=lambda name: summaries[name].updated, default=None)
