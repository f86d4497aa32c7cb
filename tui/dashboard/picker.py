"""The runs to pick from and every GPU's load, for this machine or for several hosts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from textual import events
from textual.app import ComposeResult

from ...core.runs.listing import RunEntry
from ...core.runs.sifting import ORDERS, Sieve
from ...core.runs.watching import HostReport, HostWatcher
from ..text import count, counted, one_line
from .drawing import ink
from .drawing.canvas import Canvas
from .drawing.ink import BOLD, DIM, KEY, RED, REVERSE, Line, line
from .machines import gpu_grid, gpu_rows, host_rows
from .run_list import RunList
from .terminal import TerminalApp

_LOOK_EVERY = 0.1  # seconds
_MOVES = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10, "home": -(10**6), "end": 10**6}
_LETTER_MOVES = {"k": -1, "j": 1}
_WAYS_TO_START = (
    ("cgtop demo", "watch a small model train"),
    ("cgtop CONFIG.yaml", "train your own"),
    ("cgtop HOST: HOST:", "see the runs of other machines"),
)


class Picker(TerminalApp[list[RunEntry]]):
    TITLE = "cgtop"

    def __init__(
        self, watchers: Sequence[HostWatcher], sieve: Sieve, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__()
        self._watchers, self._clock = watchers, clock
        self._reports = [watcher.report for watcher in watchers]
        self._by_host = any(report.host for report in self._reports)
        self._list = RunList(sieve, self._by_host)
        self._list.update(self._reports)
        self._typing = False  # keys go to the filter
        self._machines_from: int | None = None  # the first row shown, while the GPUs have the whole screen
        self._refusal = ""  # of the last key
        self._drawn_at = 0.0
        self.canvas = Canvas(self._draw)

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self.set_interval(_LOOK_EVERY, self.tick)

    def tick(self) -> None:
        reports = [watcher.report for watcher in self._watchers]
        if changed := reports != self._reports:
            self._list.update(reports)
        self._reports = reports
        if changed or self._clock() - self._drawn_at >= 1:
            self.canvas.redraw()

    def on_key(self, event: events.Key) -> None:
        self._refusal = ""
        if event.key in ("ctrl+c", "ctrl+q"):
            self.exit()
        elif self._typing:
            self._type(event)
        elif self._machines_from is not None:
            self._browse_machines(event.key, self._machines_from)
        else:
            self._browse_runs(event.key)
        self.canvas.redraw()

    def on_paste(self, event: events.Paste) -> None:
        if self._typing:
            self._filter(self._list.sieve.query + one_line(event.text))
            self.canvas.redraw()

    def _filter(self, query: str) -> None:
        self._list.use(replace(self._list.sieve, query=query))

    def _type(self, event: events.Key) -> None:
        query = self._list.sieve.query
        self._typing = event.key not in ("enter", "escape")
        if event.key in ("escape", "ctrl+u"):
            self._filter("")
        elif event.key == "backspace":
            self._filter(query[:-1])
        elif event.key in _MOVES:
            self._list.move(_MOVES[event.key])
        elif event.is_printable and event.character:
            self._filter(query + event.character)

    def _browse_machines(self, key: str, first: int) -> None:
        if key == "q":
            self.exit()
        self._machines_from = None if key in ("g", "escape") else first + (_MOVES | _LETTER_MOVES).get(key, 0)

    def _browse_runs(self, key: str) -> None:
        runs, sieve = self._list, self._list.sieve
        match key:
            case "space":
                runs.toggle_mark()
            case "a":
                runs.toggle_all_marks()
            case "s":
                orders = (None, *ORDERS, None)
                runs.use(Sieve(sieve.query, orders[orders.index(sieve.order) + 1]))
            case "r":
                runs.use(replace(sieve, reverse=not sieve.reverse))
            case "slash":
                self._typing = True
            case "g":
                self._machines_from = 0
            case "enter" if picked := runs.marked or [run for run in [runs.selected] if run]:
                self._open(picked)
            case "escape" if sieve.query:
                self._filter("")
            case "escape" if runs.marked:
                runs.clear_marks()
            case "q" | "escape":
                self.exit()
            case _:
                runs.move((_MOVES | _LETTER_MOVES).get(key, 0))

    def _open(self, picked: list[RunEntry]) -> None:
        if silent := [run.remote for run in picked if run.remote in self._list.silent]:
            self._refusal = f"{one_line(silent[0])} does not answer, so its runs cannot be opened now"
        else:
            self.exit(picked)

    def _draw(self, width: int, height: int) -> list[Line]:
        self._drawn_at, room = self._clock(), height - 1
        if self._machines_from is not None:
            body = self._all_machines(width, room, self._machines_from)
        elif ink.is_tiny(width, height):
            body = self._run_rows(width, room)[0]
        else:
            machines = self._machine_box(width, room // 2 if self._by_host else room // 3)
            runs = self._run_box(width, room - len(machines))
            body = [*machines, *runs] if self._by_host else [*runs, *machines]
        return [*ink.block(body, width, room), line(" ", self._footer(width - 1))]

    def _footer(self, width: int) -> Line:
        runs = self._list
        if self._refusal:
            return line((self._refusal, RED))
        if self._typing:
            hints = ink.hints([("enter", "keep"), ("esc", "clear")])
            typed = line(("/", KEY), one_line(runs.sieve.query)[-max(width - 26, 8) :], (" ", REVERSE))
            example = ("" if runs.sieve.query else " a name, a status, or a setting such as lr=0.1", DIM)
            return ink.spread(line(typed, example), hints, width - 1) if width > 40 else typed
        if self._machines_from is not None:
            return ink.hints([("g", "runs"), ("↑↓", "scroll"), ("q", "quit")], width)
        marked = len(runs.marked)
        keys = [
            ("enter", f"overlay {marked}" if marked > 1 else "open"),
            ("space", "mark"),
            ("/", "filter"),
            ("s", "sort"),
            ("r", "reverse"),
            ("g", "GPUs"),
            ("a", "mark all"),
            ("↑↓", "select"),
        ]
        leave = ink.hints([("q", "quit")])
        return ink.joined([ink.hints(keys if runs.runs else [], width - 9), leave], width, gap="  ")

    def _machine_rows(self, width: int, height: int | None) -> list[Line]:
        if self._by_host:
            return host_rows(self._reports, width, height)
        report = self._reports[0]
        rows = gpu_rows(report.gpus, width) or [line((one_line(report.gpu_problem), DIM))]
        return rows if height is None or len(rows) <= height else gpu_grid(report.gpus, width)

    def _machine_title(self) -> Line:
        if not self._by_host:
            return line(("GPUs", BOLD))
        states = [report.state for report in self._reports]
        troubles = [f"{states.count(each)} {each}" for each in ("slow", "down") if each in states]
        return ink.joined(
            [("cgtop", BOLD), counted(len(states), "host"), *((each, RED) for each in troubles)]
        )

    def _machine_box(self, width: int, most: int) -> list[Line]:
        rows = self._machine_rows(width - 4, most - 2)
        more = len(rows) - (most - 2)
        foot = f" {counted(more, 'more row')}: g shows all " if more > 0 else ""
        return ink.box(rows[: most - 2], width, title=self._machine_title(), foot=(foot, DIM))

    def _all_machines(self, width: int, height: int, first: int) -> list[Line]:
        rows = self._machine_rows(width - 4, None)
        self._machines_from = first = max(min(first, len(rows) - (height - 2)), 0)
        more = len(rows) - first - (height - 2)
        foot = f" {counted(more, 'more row')} " if more > 0 else ""
        return ink.box(rows[first:], width, height, title=self._machine_title(), foot=(foot, DIM))

    def _run_box(self, width: int, height: int) -> list[Line]:
        runs, query = self._list, one_line(self._list.sieve.query.strip())
        tally = (f"{count(len(runs.shown))} of " if query else "") + counted(len(runs.runs), "run")
        title: list[ink.Part] = [
            ("" if self._by_host else "cgtop", BOLD),
            tally if runs.runs or self._by_host else "",
            (query and f"/{query}", KEY),
            f"{len(runs.marked)} marked" if runs.marked else "",
        ]
        rows, note = self._run_rows(width - 4, height - 2)
        return ink.box(rows, width, height, title=ink.joined(title), foot=(note and f" {note} ", DIM))

    def _run_rows(self, width: int, height: int) -> tuple[list[Line], str]:
        if self._list.shown:
            return self._list.rows(width, height, self._clock())
        if self._list.runs:
            return [line("No run matches the filter. ", ("esc", KEY), " clears it.")], ""
        return _without_runs(self._reports, width), ""


def _without_runs(reports: Sequence[HostReport], width: int) -> list[Line]:
    states = {report.state for report in reports}
    if states & {"connecting", "slow"}:
        return [line(("looking for runs…", DIM))]
    if any(report.host for report in reports):
        return [
            line("These hosts have no runs." if states == {"live"} else "No runs on a host that answers.")
        ]
    if states == {"down"}:
        return ink.wrap(one_line(reports[0].detail), width, RED)
    ways = [line("  ", (command.ljust(20), KEY), (what, DIM)) for command, what in _WAYS_TO_START]
    return [line("No runs yet. Start one with:"), [], *ways]


def pick_runs(watchers: Sequence[HostWatcher], sieve: Sieve) -> list[RunEntry]:
    """Empty if the user picked nothing."""
    return Picker(watchers, sieve).take_terminal() or []
