"""The list of runs to pick from, beside every GPU's load."""

import asyncio
import time
from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from ...core.protocol.events import Gpu
from ...core.runs.errors import RunError
from ...core.runs.listing import RunEntry
from ..text import count, counted, number, one_line, seconds, share_done
from .drawing import ink
from .drawing.canvas import Canvas
from .drawing.ink import BOLD, DIM, KEY, RED, Line, line
from .panels import gauges
from .terminal import TerminalApp, key
from .view import MODE_STYLES, STATUS_STYLES

ListRuns = Callable[[], list[RunEntry]]
AllGpus = Callable[[], tuple[tuple[Gpu, ...], str]]

_REFRESH_SECONDS = 1.0
_GPU_WIDTH = 44
_WAYS_TO_START = (
    ("cgtop demo", "watch a small model train"),
    ("cgtop CONFIG.yaml", "train your own"),
    ("cgtop attach HOST:", "watch a run on another machine"),
)


class Picker(TerminalApp[RunEntry]):
    TITLE = "cgtop"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("up,k", "move(-1)"),
        key("down,j", "move(1)"),
        key("pageup", "move(-10)"),
        key("pagedown", "move(10)"),
        key("home", "move(-1000000)"),
        key("end", "move(1000000)"),
        key("enter", "pick"),
        key("q,escape,ctrl+c,ctrl+q", "quit"),
    ]

    def __init__(
        self, list_runs: ListRuns, all_gpus: AllGpus, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__()
        self._list_runs, self._all_gpus, self._clock = list_runs, all_gpus, clock
        self.canvas = Canvas(self._draw)
        self._runs: list[RunEntry] | None = None
        self._runs_problem = ""
        self._gpus: tuple[tuple[Gpu, ...], str] = ((), "")
        self._selected = 0

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        """A shared disk or NVML can take seconds to answer, so both are asked from a thread."""
        while True:
            try:
                runs, self._runs_problem = await asyncio.to_thread(self._list_runs), ""
            except (OSError, RunError) as error:
                runs, self._runs_problem = [], str(error)
            # The cursor stays on its run when the order changes.
            folders = [run.folder for run in runs]
            if self._runs and (folder := self._runs[self._selected].folder) in folders:
                self._selected = folders.index(folder)
            self._runs = runs
            self.action_move(0)
            self._gpus = await asyncio.to_thread(self._all_gpus)
            self.canvas.redraw()
            await asyncio.sleep(_REFRESH_SECONDS)

    def action_move(self, by: int) -> None:
        self._selected = max(min(self._selected + by, len(self._runs or ()) - 1), 0)
        self.canvas.redraw()

    def action_pick(self) -> None:
        if self._runs:
            self.exit(self._runs[self._selected])

    def _draw(self, width: int, height: int) -> list[Line]:
        keys = [("↑↓", "select"), ("enter", "open")] if self._runs else []
        footer, room = line(" ", ink.hints([*keys, ("q", "quit")], width - 1)), height - 1
        if ink.is_tiny(width, height):
            return [*ink.block(self._run_rows(width, room), width, room), footer]
        gpus, problem = self._gpus
        if gpus and width >= 76 + _GPU_WIDTH:
            rows = _gpu_rows(gpus, _GPU_WIDTH - 4, named=len(gpus) * 2 <= room - 2)
            side = ink.box(rows, _GPU_WIDTH, room, title=("GPUs", BOLD))
            return [*ink.beside(self._run_box(width - _GPU_WIDTH, room), side), footer]
        rows = _gpu_rows(gpus, width - 4, named=False) or [line((one_line(problem), DIM))]
        below = ink.box(rows[: room - 7], width, title=("GPUs", BOLD))
        return [*self._run_box(width, room - len(below)), *below, footer]

    def _run_box(self, width: int, height: int) -> list[Line]:
        title = ink.joined([("cgtop", BOLD), counted(len(self._runs), "run") if self._runs else ""])
        return ink.box(self._run_rows(width - 4, height - 2), width, height, title=title)

    def _run_rows(self, width: int, height: int) -> list[Line]:
        if self._runs is None:
            return [line(("looking for runs…", DIM))]
        if self._runs_problem:
            return ink.wrap(one_line(self._runs_problem), width, RED)
        if not self._runs:
            ways = [line("  ", (command.ljust(20), KEY), (what, DIM)) for command, what in _WAYS_TO_START]
            return [line("No runs yet. Start one with:"), [], *ways]
        shown = ink.around(self._selected, len(self._runs), max(height - 1, 1))
        heads = [line((head, DIM)) for head in ("name", "status", "step", "mode", "loss", "updated", "host")]
        table = [heads, *(self._cells(index) for index in shown)]
        widths = [max(map(ink.length, column)) for column in zip(*table, strict=True)]
        widths[0] = min(widths[0], max(width // 3, 8))
        marks = ["  ", *("▶ " if index == self._selected else "  " for index in shown)]
        return [
            line((mark, KEY), ink.joined(map(ink.fit, cells, widths), width - 2, gap="  "))
            for mark, cells in zip(marks, table, strict=True)
        ]

    def _cells(self, index: int) -> list[Line]:
        run = (self._runs or [])[index]
        share = f" {share_done(run.step, run.total_steps)}" if run.total_steps else ""
        mode = "cpu tape" if run.mode == "graph" and run.backend == "cpu tape" else run.mode
        age = int(self._clock() - run.updated)
        return [
            line((one_line(run.name), BOLD if index == self._selected else ink.PLAIN)),
            line((run.status, STATUS_STYLES[run.status])),
            line(count(run.step), (share, DIM)),
            line((one_line(mode) if run.step else "", MODE_STYLES.get(run.mode, ink.PLAIN))),
            line("" if run.loss is None else number(run.loss)),
            line(("" if not run.updated else "now" if age < 5 else f"{seconds(age)} ago", DIM)),
            line((one_line(run.host), DIM)),
        ]


def _gpu_rows(gpus: tuple[Gpu, ...], width: int, named: bool) -> list[Line]:
    """`named` gives each name a row of its own."""
    rows = []
    for gpu in gpus:
        index, name = (str(gpu.index).ljust(2), BOLD), one_line(gpu.name).removeprefix("NVIDIA ")
        fields = gauges.gpu_fields(gpu, 6 if width < 60 else 12)
        if named:
            rows += [line(index, name), line("  ", ink.joined(fields, width - 2, gap="  "))]
        else:
            rows.append(line(index, ink.joined([*fields, (name, DIM)], width - 2, gap="  ")))
    return rows


def pick_run(list_runs: ListRuns, all_gpus: AllGpus) -> RunEntry | None:
    """None if the user picked nothing."""
    return Picker(list_runs, all_gpus).take_terminal()
