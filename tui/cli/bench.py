"""`cgtop bench`."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ...core.bench.advice import advise
from ...core.bench.results import CHECKED_STEPS, BenchReport, Result
from ...core.bench.rounds import Progress, run_bench
from ...core.bench.rows import DEFAULT_ROWS, ROWS
from ...core.config.errors import did_you_mean
from ...core.config.loader import load_config
from ...core.launch.script.target import Script
from .. import text
from ..process.invocation import own_rank
from ..process.spawning import own_command
from ..signals import unwind_on_signals
from . import stdout
from .options import overrides_argument
from .scripts import TakesScript

_TICKS = 100
_STEPS = 300


def _rows(ctx: click.Context, param: click.Parameter, value: str) -> list[str]:
    names = [name.strip().lower() for name in value.split(",")]
    for name in names:
        if name not in ROWS:
            hint = did_you_mean(name, ROWS) or f" The rows are {', '.join(ROWS)}."
            raise click.BadParameter(f"there is no row `{text.one_line(name)}`.{hint}")
    return names


def _seconds(ctx: click.Context, param: click.Parameter, value: float) -> float:
    if not 0 < value <= 3600:
        raise click.BadParameter("give more than 0 seconds, and 3600 at most.")
    return value


@click.command(cls=TakesScript, short_help="Time a script or a config against plain PyTorch.")
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@overrides_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--rows",
    default=",".join(DEFAULT_ROWS),
    callback=_rows,
    metavar="ROW,...",
    help=f"Rows to time. Default: {', '.join(DEFAULT_ROWS)}. There is also cgtop-eager.",
)
@click.option(
    "--seconds",
    default=20.0,
    callback=_seconds,
    show_default=True,
    help="Time to spend on timing, shared among the rows. Starting and compiling come on top.",
)
@click.option("--dashboard", is_flag=True, help="Time cgtop with a dashboard attached, and without.")
@click.option("--steps", type=click.IntRange(4), help=f"Steps of a script to run. Default: {_STEPS}.")
@click.pass_context
def bench(
    ctx: click.Context,
    config: Path,
    overrides: tuple[str, ...],
    as_json: bool,
    rows: list[str],
    seconds: float,
    dashboard: bool,
    steps: int | None,
    script: Script | None = None,
) -> None:
    """Time one training step in plain PyTorch and in cgtop, side by side.

    A script really runs, twice, with all its side effects, and the two runs' losses are compared. A config's
    rows take turns on one device, after a check that their first losses agree. Exit status 1 means that the
    losses differ, or that nothing could be timed.

    \b
    Examples:
      cgtop bench train.py --batch-size 64
      cgtop bench model.yaml
      cgtop bench model.yaml precision=bf16 --rows eager,cgtop --seconds 5
      cgtop bench model.yaml --dashboard --json
    """
    if script is not None:
        for name in ("rows", "seconds", "dashboard"):
            if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT:
                raise click.UsageError(f"--{name} is for a config. A script takes --steps.")
        if own_rank() is not None:
            raise click.UsageError("bench times one process. Start it without torchrun.")
        from . import script_bench

        unwind_on_signals()
        sys.exit(script_bench.run(script, steps or _STEPS, as_json))
    if steps is not None:
        raise click.UsageError("--steps is for a script.")
    loaded = load_config(config, overrides)
    viewer = own_command("attach") if dashboard else None
    unwind_on_signals()
    with _progress_bar() as progress:
        report = run_bench(loaded, rows, seconds, viewer, progress)
    stdout.echo(json.dumps(to_json(report), allow_nan=False) if as_json else "\n".join(to_lines(report)))
    sys.exit(0 if report.timed and report.losses_agree is not False else 1)


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    with click.progressbar(
        iterable=[""] * _TICKS,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        show_eta=False,
        width=24,
        item_show_func=lambda doing: doing,
    ) as bar:

        def show(done: float, doing: str) -> None:
            bar.pos, bar.current_item = round(done * _TICKS), doing
            bar.render_progress()

        yield show


def _label(report: BenchReport, result: Result) -> str:
    if report.card and not report.card.is_cuda and result.name in ("cgtop", "cgtop-unwatched"):
        return f"{result.label} (cpu tape)"
    return result.label


def to_json(report: BenchReport) -> dict[str, Any]:
    card = report.card
    return {
        "type": "bench",
        "config": report.config,
        "device": card and card.device,
        "card": card and card.name,
        "torch": card and card.torch,
        "precision": report.precision,
        "dashboard": report.dashboard,
        "rows": [_row_json(report, result) for result in report.results.values()],
        "losses_agree": report.losses_agree,
        "loss_reference": report.reference or None,
        "notes": report.notes,
        "advice": advise(report),
    }


def _row_json(report: BenchReport, result: Result) -> dict[str, Any]:
    head = {"name": result.name, "label": _label(report, result), "problem": result.problem or None}
    if not result.samples:
        return head
    totals, difference = result.totals, result.loss_difference
    return head | {
        "us_per_step": result.seconds * 1e6,
        "spread": result.spread,
        "rounds_us": [sample * 1e6 for sample in result.samples],
        "speedup_over_eager": report.speedup(result.name),
        "speedup_over_reduce_overhead": report.ratio("reduce-overhead", result.name),
        "time_over_bare": report.ratio(result.name, "bare"),
        "kernels_per_step": result.kernels,
        "peak_memory_bytes": totals.peak_memory,
        "capture_seconds": totals.capture_seconds,
        "compile_seconds": totals.compile_seconds,
        "replayed": totals.replayed,
        "loss_difference": difference if difference is None or math.isfinite(difference) else "inf",
        "losses_agree": result.losses_agree,
        "note": totals.note or None,
    }


def to_lines(report: BenchReport) -> list[str]:
    card = report.card
    title = [
        Path(report.config).name,
        *([card.name, f"torch {card.torch}"] if card else []),
        report.precision,
    ]
    lines = [", ".join([*title, *(["dashboard attached"] if report.dashboard else [])]), "", *_table(report)]
    for result in report.results.values():
        if result.problem:
            lines.append(f"{result.label}: not run: {result.problem}")
        elif result.totals.note:
            lines.append(f"{result.label}: {result.totals.note}")
    if cost := report.ratio("cgtop", "cgtop-unwatched") if report.dashboard else None:
        lines.append(f"The dashboard changes cgtop's step time by {cost - 1:+.1%}.")
    if report.losses_agree:
        worst = max(result.loss_difference or 0 for result in report.timed.values())
        reference = report.results[report.reference].label
        lines.append(
            f"The first {CHECKED_STEPS} losses agree with {reference}: mean gap {worst:.2%} at most."
        )
    elif report.timed and report.losses_agree is None:
        lines.append("The losses were not compared: that takes two rows.")
    return [text.plain(line) for line in (*lines, *report.notes, advise(report))]


def _table(report: BenchReport) -> list[str]:
    def times(ratio: float | None, digits: int) -> str:
        return "" if ratio is None else f"{ratio:.{digits}f}x"

    work = "kernels" if report.card and report.card.is_cuda else "ops"
    cells = []
    for name, result in report.timed.items():
        totals, micros = result.totals, result.seconds * 1e6
        cells.append(
            {
                "": _label(report, result),
                "µs/step": f"{micros:,.1f}" if micros < 1000 else text.count(micros),
                "spread": f"±{result.spread:.1%}",
                "speed/eager": times(report.speedup(name), 2),
                "time/bare": times(report.ratio(name, "bare"), 3),
                work: text.count(result.kernels) if result.kernels else "",
                "peak": text.size(totals.peak_memory) if totals.peak_memory else "",
                "capture": text.seconds(totals.capture_seconds) if totals.capture_seconds else "",
                "compile": text.seconds(totals.compile_seconds) if totals.compile_seconds else "",
                "losses": "differ" if result.losses_agree is False else "",
            }
        )
    if not cells:
        return []
    columns = [
        [title, *(row[title] for row in cells)] for title in cells[0] if any(row[title] for row in cells)
    ]
    widths = [max(map(len, column)) for column in columns]
    rows = zip(*columns, strict=True)
    return [
        *(
            "  ".join([label.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
            for label, *rest in rows
        ),
        "",
    ]
