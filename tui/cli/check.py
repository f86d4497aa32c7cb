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
from ...core.protocol.findings import Finding, errors_first
from ...core.runs.errors import RunError
from .. import text
from .options import overrides_argument


@click.command(short_help="Say why a step will not capture, or would replay wrongly.")
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@overrides_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(config: Path, overrides: tuple[str, ...], as_json: bool) -> None:
    """Run a few steps, and name each line that keeps the step from being captured or replayed faithfully.

    If there is none, the next batches run both ways and are compared. It needs no GPU, and saves nothing.
    Exit status 1 means that it found an error.

    \b
    Examples:
      cgtop check model.yaml
      cgtop check model.yaml device=cpu --json
    """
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


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    for one in findings:
        place = f"{_short(one.place)}: " if one.place else ""
        module = f" in {one.module}" if one.module else ""
        yield f"{place}{text.verdict(one)}{module}: {one.message}"
        source = one.source.splitlines()[one.line - one.source_start :][:1]
        yield from (f"  {one.line} | {line.strip()}" for line in source)
        if one.fix and one.severity == "error":
            yield f"  {one.fix}"
        yield ""


def _short(place: str) -> str:
    return place.removeprefix(f"{Path.cwd()}/")
