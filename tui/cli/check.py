"""`cgtop check`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import click
import msgspec

from ...core.config.hydra import all_remarks
from ...core.config.loader import load_config
from ...core.launch.script.target import BootPlan, Script
from ...core.protocol.findings import Finding, dearest_first, errors_first
from ...core.runs.errors import RunError
from .. import text
from ..process.invocation import own_rank
from ..signals import unwind_on_signals
from . import stdout
from .options import overrides_argument
from .scripts import TakesScript

_STEPS = 60


@click.command(cls=TakesScript, short_help="Name the lines that keep a step from being one graph.")
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@overrides_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--steps", type=click.IntRange(1), help=f"Steps of a script to run. Default: {_STEPS}.")
def check(
    config: Path, overrides: tuple[str, ...], as_json: bool, steps: int | None, script: Script | None = None
) -> None:
    """Run a few steps, and name each line that keeps the step from being captured or replayed faithfully.

    A script really runs, with all its side effects, and the lines are listed by the time that they cost.
    For a config nothing is saved, and if no line is found, the next batches run both ways and are compared.
    It needs no GPU. Exit status 1 means that it found an error.

    \b
    Examples:
      cgtop check train.py --batch-size 64
      cgtop check model.yaml
      cgtop check model.yaml device=cpu --json
    """
    if script is not None:
        sys.exit(_check_script(script, steps or _STEPS, as_json))
    if steps is not None:
        raise click.UsageError("--steps is for a script.")
    loaded = load_config(config, overrides)
    for remark in all_remarks(loaded):
        click.echo(text.plain(f"warning: {remark.place}: {remark.cause}"), err=True)

    from ...core.launch import checking
    from ...core.protocol.codes import as_written
    from ...core.stepping.failure import TrainingError

    try:
        with redirect_stdout(sys.stderr):  # what the model prints
            found, verified = checking.check(loaded)
    except TrainingError as error:
        raise RunError(str(error)) from None
    findings = errors_first(map(as_written, found))
    if as_json:
        verdict = verified and {"same": verified.same, "message": verified.message}
        click.echo(json.dumps({"findings": msgspec.to_builtins(findings), "verified": verdict}))
    else:
        lines = [*_lines(findings), *([verified.message] if verified and verified.same else [])]
        click.echo(text.plain("\n".join([*lines, f"{text.tally(findings) or 'No findings'}."])))
    sys.exit(1 if any(one.severity == "error" for one in findings) else 0)


def _check_script(script: Script, steps: int, as_json: bool) -> int:
    from ...core.launch.script.trial import NO_STEP, SIDE_EFFECTS, run_trial

    if not own_rank():
        said = f"Running {script.source} for {text.counted(steps, 'step')}. {SIDE_EFFECTS}"
        click.echo(text.plain(said), err=True)
    unwind_on_signals()
    plan = BootPlan(all_ranks=own_rank() is not None, most_steps=steps)
    state = run_trial(script, plan, 2, has_input=True)
    for warning in text.warnings_in(state.log):
        click.echo(warning, err=True)
    totals, status = state.totals, state.status
    if status.status != "finished" or not totals.step:
        raise RunError(NO_STEP if status.status == "finished" else status.cause or "The script was stopped.")
    if own_rank():
        return 0
    findings = dearest_first(state.findings)
    if as_json:
        counts = {
            "steps": totals.step,
            "graph_steps": totals.graph_steps,
            "followed_steps": totals.followed_steps,
        }
        found = {"findings": msgspec.to_builtins(findings), "verified": None, "note": SIDE_EFFECTS}
        stdout.echo(json.dumps(found | counts | {"way": totals.way, "fallback": state.mode.fallback or None}))
    else:
        tape = " (on the cpu tape, so the times say little of a GPU's)" * state.on_tape
        lines = [
            *_lines(findings),
            f"{totals.graph_steps:,} of {text.counted(totals.step, 'step')} ran as graphs{tape}.",
        ]
        lines += filter(None, [state.mode.fallback, f"{text.tally(findings) or 'No findings'}."])
        stdout.echo(text.plain("\n".join(lines)))
    return int(any(one.severity == "error" and not one.effect for one in findings))


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    for one in findings:
        place = f"{_short(one.place)}: " if one.place else ""
        module = f" in {one.module}" if one.module else ""
        yield f"{place}{text.verdict(one)}{module}: {one.message}"
        source = one.source.splitlines()[one.line - one.source_start :][:1]
        yield from (f"  {one.line} | {line.strip()}" for line in source)
        if one.fix and (one.severity == "error" or one.effect):
            yield f"  {one.fix}"
        yield ""


def _short(place: str) -> str:
    return place.removeprefix(f"{Path.cwd()}/")
