"""Runs and GPUs as the cells of a table, for `ls` and the picker alike."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from ...core.protocol.events import Gpu
from ...core.protocol.ranking import Criterion
from ...core.runs.listing import RunEntry
from .. import text

GAP = 2
_LEAST_SETTINGS = 20  # cells that are kept for them while other columns give way
_GIVING_WAY = ("host", "mode", "updated", "loss", "steps/s", "val", "step", "status", "settings", "best")


def run_cells(run: RunEntry, distinction: str, now: float) -> dict[str, str]:
    """By the column's head. A figure that the run lacks is empty."""
    age, metric = now - run.updated, Criterion.parse(run.criterion).metric
    best = figure(run.best_validation)
    tape = " (cpu tape)" if (run.mode, run.backend) == ("graph", "cpu tape") else ""
    return {
        "name": text.one_line(run.name),
        "status": run.status,
        "step": text.count(run.step) + (f"/{text.count(run.total_steps)}" if run.total_steps else ""),
        "mode": text.with_way(text.one_line(run.mode) + tape, run.way) if run.step else "",
        "loss": figure(run.loss),
        "host": text.one_line(run.remote or run.host),
        "updated": "" if not run.updated else "now" if age < 5 else f"{text.seconds(round(age))} ago",
        "val": figure(run.last_validation),
        "best": f"{best} {clipped(text.one_line(metric), 12)}" if best and metric != "loss" else best,
        "steps/s": "" if run.steps_per_second is None else text.number(run.steps_per_second, 3),
        "settings": text.one_line(distinction),
    }


def figure(value: float | None) -> str:
    return "" if value is None else text.number(value)


def target(run: RunEntry) -> str:
    """As a command takes it."""
    return target_on(run.remote, run.name)


def target_on(host: str, run: str) -> str:
    user, at, address = host.rpartition("@")
    return f"{user}{at}[{address}]:{run}" if ":" in address else f"{host}:{run}" if host else run


def fitted(widths: Mapping[str, int], room: int, keep: Sequence[str] = ()) -> dict[str, int]:
    """The columns that there is room for. The settings take what is left."""
    kept = dict(widths) | {"name": min(widths["name"], max(room // 3, 8))}
    if "settings" in kept:
        kept["settings"] = min(kept["settings"], _LEAST_SETTINGS)

    def spare() -> int:
        return room - sum(kept.values()) - GAP * (len(kept) - 1)

    for head in sorted(_GIVING_WAY, key=lambda head: head in keep):
        if spare() < 0:
            kept.pop(head, None)
    for head in ("settings", "name"):
        if head in kept:
            kept[head] = max(min(widths[head], kept[head] + spare()), 1)
    return kept


def clipped(cell: str, width: int) -> str:
    return cell if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [(" " * GAP).join(map(set_cell_size, row, widths)).rstrip() for row in rows]


def gpu_line(gpu: Gpu) -> str:
    parts = [f"GPU{gpu.index}", text.one_line(gpu.name)]
    if gpu.utilization is not None:
        parts.append(f"{gpu.utilization:.0f}%")
    if gpu.memory_used is not None and gpu.memory_total:
        parts.append(f"{text.size(gpu.memory_used)} of {text.size(gpu.memory_total)}")
    return "  ".join(parts)
