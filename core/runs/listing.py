"""The runs on this machine, or on this shared disk."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocol.events import ENDED, Status
from ..protocol.settings import flattened
from .errors import BadRequest, RunError
from .folder import all_folders, runs_home
from .journal_reader import final_state, is_over, read_state
from .summary import SETTINGS, Summary, read_settings, read_summary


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
    criterion: str = ""  # of the best validation, as `checkpoint.best` spells it
    last_validation: float | None = None
    best_validation: float | None = None
    steps_per_second: float | None = None
    source: str = ""
    settings: dict[str, Any] | None = field(default=None, hash=False)  # the config, by dotted key
    remote: str = ""  # the name by which ssh reached it
    way: str = ""  # of the last step: sealed, followed or eager; empty from version 0.1.0

    @property
    def ended(self) -> bool:
        return self.status in ENDED


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


class Lister:
    """Lists again and again, and reads again only what has changed."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[tuple[Summary, bool, int], RunEntry]] = {}

    def runs(self, *, thorough: bool = True) -> list[RunEntry]:
        """Live runs first, by name; then the others, newest first.

        The summary of version 0.1.0 has no validation or speed. `thorough` reads such a run's journal.
        """
        self._known = {folder: self._look(folder, thorough) for folder in all_folders()}
        return in_usual_order([entry for _, entry in self._known.values()])

    def _look(self, folder: Path, thorough: bool) -> tuple[tuple[Summary, bool, int], RunEntry]:
        summary, dead, written = read_summary(folder), False, 0
        if not summary.ended and is_over(folder):
            summary = read_summary(folder)  # a run that ended meanwhile must not look dead
            dead = not summary.ended
        with suppress(OSError):
            written = (folder / SETTINGS).stat().st_mtime_ns
        needs_journal = dead or (thorough and summary.criterion is None and summary.step > 0)
        seen, entry = self._known.get(folder, (None, None))
        mark = (summary, needs_journal, written)
        if entry and seen == mark:
            return mark, entry
        if entry and seen and seen[2] == written:
            source, settings = entry.source, entry.settings
        else:
            source, config = read_settings(folder)
            settings = None if config is None else flattened(config)
        status: Status = "failed" if dead else summary.status
        if needs_journal:
            with suppress(RunError):
                state = final_state(folder) if dead else read_state(folder)[0]
                fuller = summary.showing(state, state.updated)
                summary, status = (fuller, fuller.status) if dead else (summary.with_figures(state), status)
        return mark, RunEntry(
            name=folder.name,
            status=status,
            step=summary.step,
            mode=summary.mode,
            way=summary.way,
            total_steps=summary.total_steps,
            loss=_number(summary.loss),
            host=summary.host,
            updated=summary.updated,
            folder=folder,
            backend=summary.backend,
            criterion=summary.criterion or "",
            last_validation=_number(summary.last_validation),
            best_validation=_number(summary.best_validation),
            steps_per_second=summary.steps_per_second,
            source=source,
            settings=settings,
        )


def in_usual_order(entries: list[RunEntry]) -> list[RunEntry]:
    return sorted(entries, key=lambda e: -e.updated if e.ended else float("-inf"))


def list_runs(*, thorough: bool = True) -> list[RunEntry]:
    return Lister().runs(thorough=thorough)


def default_run() -> Path:
    """The run that is meant when none is named: the only live one or, with none live, the newest."""
    entries = list_runs(thorough=False)
    live = [entry.name for entry in entries if not entry.ended]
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
