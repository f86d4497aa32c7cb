"""The picker's table: the runs that pass the filter, in order, with a cursor and marks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.cells import cell_len

from ...core.runs.listing import RunEntry, in_usual_order
from ...core.runs.sifting import Sieve, distinction_texts, distinctions
from ...core.runs.watching import HostReport
from ..printing.tables import GAP, fitted, run_cells
from ..text import count, share_done, with_way
from .drawing import ink
from .drawing.ink import BOLD, DIM, KEY, PLAIN, Line, line
from .view import MODE_STYLES, STATUS_STYLES

_HEADS = ("name", "status", "step", "mode", "loss", "val", "best", "steps/s", "updated", "host", "settings")


def _identity(run: RunEntry) -> tuple[str, Path]:
    return run.remote, run.folder


class RunList:
    def __init__(self, sieve: Sieve, by_host: bool) -> None:
        self.sieve, self._by_host = sieve, by_host
        self.runs: list[RunEntry] = []
        self.shown: list[int] = []  # indices into `runs`
        self._cursor = 0  # into `shown`
        self._marks: list[tuple[str, Path]] = []
        self._texts: dict[tuple[str, Path], str] = {}
        self._settings: Mapping[tuple[str, Path], object] = {}
        self.silent: set[str] = set()  # hosts whose runs are as they were last heard of

    @property
    def selected(self) -> RunEntry | None:
        return self.runs[self.shown[self._cursor]] if self.shown else None

    @property
    def marked(self) -> list[RunEntry]:
        """In the order of marking, and whether or not the filter shows them."""
        runs = {_identity(run): run for run in self.runs} if self._marks else {}
        return [runs[mark] for mark in self._marks if mark in runs]

    def update(self, reports: Sequence[HostReport]) -> None:
        """The cursor stays on its run."""
        selected = self.selected
        self.runs = in_usual_order([run for report in reports for run in report.runs])
        self.silent = {report.host for report in reports if report.state != "live"}
        if (settings := {_identity(run): run.settings for run in self.runs}) != self._settings:
            self._settings = settings
            self._texts = dict(zip(settings, distinction_texts(distinctions(self.runs)), strict=False))
        self._sift()
        identities = [_identity(self.runs[index]) for index in self.shown]
        if selected and _identity(selected) in identities:
            self._cursor = identities.index(_identity(selected))
        self.move(0)

    def use(self, sieve: Sieve) -> None:
        self.sieve, self._cursor = sieve, 0
        self._sift()

    def move(self, by: int) -> None:
        self._cursor = max(min(self._cursor + by, len(self.shown) - 1), 0)

    def toggle_mark(self) -> None:
        if run := self.selected:
            mark = _identity(run)
            self._marks.remove(mark) if mark in self._marks else self._marks.append(mark)
            self.move(1)

    def toggle_all_marks(self) -> None:
        unmarked = [mark for i in self.shown if (mark := _identity(self.runs[i])) not in self._marks]
        self._marks = self._marks + unmarked if unmarked else []

    def clear_marks(self) -> None:
        self._marks = []

    def _sift(self) -> None:
        self.shown = self.sieve.sift(self.runs, [self._texts[_identity(run)] for run in self.runs])

    def rows(self, width: int, height: int, now: float) -> tuple[list[Line], str]:
        """The heads and the rows round the cursor, and a note of what is out of sight."""
        places = ink.around(self._cursor, len(self.shown), max(height - 1, 1))
        runs = [self.runs[self.shown[place]] for place in places]
        table = [self._cells(run, now) for run in runs]
        order = ("host", *_HEADS) if self._by_host else _HEADS
        heads = {head: head for head in order if any(row[head] for row in table) or head == self.sieve.column}
        if not self._by_host and len({run.host for run in self.runs}) < 2:
            heads.pop("host", None)
        if self.sieve.column in heads:
            heads[self.sieve.column] += "↑" if self.sieve.reverse else "↓"
        wanted = {
            head: max(len(said), *(cell_len(row[head]) for row in table)) for head, said in heads.items()
        }
        widths = fitted(wanted, width - 3, [self.sieve.column, "host" if self._by_host else ""])
        gap = " " * GAP
        titles = [ink.fit((heads[h], KEY if h == self.sieve.column else DIM), w) for h, w in widths.items()]
        lines = [line("   ", ink.joined(titles, gap=gap))]
        for place, run, row in zip(places, runs, table, strict=True):
            styles = {
                "name": BOLD if place == self._cursor else PLAIN,
                "status": DIM if run.remote in self.silent else STATUS_STYLES[run.status],
                "mode": MODE_STYLES.get(run.mode, PLAIN),
                "updated": DIM,
            }
            cells = [ink.fit((row[head], styles.get(head, PLAIN)), room) for head, room in widths.items()]
            marks = ("▶" if place == self._cursor else " ") + ("*" if _identity(run) in self._marks else " ")
            lines.append(line((marks, KEY), " ", ink.joined(cells, gap=gap)))
        scrolled = f"{places.start + 1}-{places.stop} of {count(len(self.shown))}"
        hidden = ", ".join(head for head in heads if head not in widths)
        notes = [scrolled * (len(places) < len(self.shown)), hidden and f"no room for {hidden}"]
        return lines, " · ".join(filter(None, notes))

    def _cells(self, run: RunEntry, now: float) -> dict[str, str]:
        cells = run_cells(run, self._texts[_identity(run)], now)
        cells["step"] = count(run.step)
        if run.total_steps and run.step < run.total_steps:
            cells["step"] += f" ({share_done(run.step, run.total_steps)})"
        if run.step and (run.mode, run.backend) == ("graph", "cpu tape"):
            cells["mode"] = with_way("cpu tape", run.way)
        if run.remote in self.silent and not run.ended:
            cells["status"] += "?"
        return cells
