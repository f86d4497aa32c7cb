"""Hosts and their GPUs as rows, in as much detail as there is room for."""

from collections import Counter
from collections.abc import Sequence

from ...core.protocol.events import Gpu
from ...core.runs.watching import HostReport
from ..text import counted, one_line
from .drawing import ink
from .drawing.ink import BLUE, BOLD, DIM, GREEN, RED, YELLOW, Line, line
from .panels import gauges

_STATE_STYLES = {"connecting": BLUE, "live": GREEN, "slow": YELLOW, "down": RED}
_CELL = 24  # a GPU in a grid


def gpu_rows(gpus: Sequence[Gpu], width: int) -> list[Line]:
    table = [gauges.gpu_fields(gpu, 6 if width < 60 else 12) for gpu in gpus]
    widths = [max(map(ink.length, column)) for column in zip(*table, strict=True)]
    rows = []
    for gpu, fields in zip(gpus, table, strict=True):
        cells = [
            line(" " * (room - ink.length(each)), each) for each, room in zip(fields, widths, strict=True)
        ]
        rows.append(
            line((str(gpu.index).ljust(2), BOLD), ink.joined([*cells, (_model(gpu), DIM)], width - 2, "  "))
        )
    return rows


def gpu_grid(gpus: Sequence[Gpu], width: int) -> list[Line]:
    across = max(width // _CELL, 1)
    cells = [ink.fit(_gpu_cell(gpu), _CELL) for gpu in gpus]
    return [line(*cells[start : start + across]) for start in range(0, len(cells), across)]


def host_rows(reports: Sequence[HostReport], width: int, height: int | None) -> list[Line]:
    """The fullest form that fits `height`, or else a row a host. With None, the fullest."""
    names = [one_line(report.host) or "here" for report in reports]
    room = min(max(map(ink.length, names)), width // 3)
    rows: list[Line] = []
    for details in (gpu_rows, gpu_grid, None):
        rows = []
        for name, report in zip(names, reports, strict=True):
            head = line(
                ink.fit((name, BOLD), room), "  ", (report.state.ljust(5), _STATE_STYLES[report.state]), " "
            )
            rest = width - ink.length(head)
            if report.state != "live":  # its GPUs' last readings would pass for today's
                said = one_line(report.detail.replace("\n", " · ")).removeprefix(f"cannot reach {name}: ")
                rows += ink.hanging(head, said, width) if details else [line(head, ink.clip(said, rest))]
            elif details:
                rows.append(line(head, ink.joined(_summary(report), rest)))
                rows += [line("  ", row) for row in details(report.gpus, width - 2)]
            else:
                rows.append(line(head, ink.joined([_loads(report.gpus), *_summary(report)], rest)))
        if height is None or len(rows) <= height:
            break
    return rows


def _summary(report: HostReport) -> list[ink.Part]:
    live = sum(not run.ended for run in report.runs)
    models = ", ".join(f"{count} × {model}" for model, count in Counter(map(_model, report.gpus)).items())
    return [
        counted(len(report.runs), "run") + (f", {live} live" if live else ""),
        ("older cgtop: no val or settings" * report.older, YELLOW),
        (models or one_line(report.gpu_problem), DIM),
    ]


def _model(gpu: Gpu) -> str:
    return one_line(gpu.name).removeprefix("NVIDIA ")


def _load(gpu: Gpu) -> str:
    return "   ?" if gpu.utilization is None else f"{gpu.utilization:3.0f}%"


def _loads(gpus: Sequence[Gpu]) -> Line:
    return ink.joined(((_load(gpu), GREEN if gpu.utilization else DIM) for gpu in gpus), gap=" ")


def _gpu_cell(gpu: Gpu) -> Line:
    known = gpu.memory_used is not None and gpu.memory_total
    memory = f"{(gpu.memory_used or 0) / 2**30:.0f}/{(gpu.memory_total or 0) / 2**30:.0f} GB" if known else ""
    bar = ink.bar((gpu.utilization or 0) / 100, 4, GREEN)
    return line((str(gpu.index).ljust(2), BOLD), bar, f" {_load(gpu)} ", (memory, DIM))
