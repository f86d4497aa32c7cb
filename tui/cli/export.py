"""`cgtop export`."""

import sys
from pathlib import Path

import click

from ...core.runs.errors import BadRequest, RunError
from .options import run_argument

_BY_SUFFIX = {".jsonl": "jsonl", ".pt": "weights", ".pth": "weights"}


@click.command(short_help="Write out a run's steps or its weights.")
@run_argument
@click.option(
    "--format",
    "kind",
    type=click.Choice(["csv", "jsonl", "tensorboard", "weights"]),
    help="Default: by the suffix of --output, else csv.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    help="Default: standard output; RUN-tensorboard/ for tensorboard; RUN.pt for weights.",
)
def export(run: str, kind: str | None, output: Path | None) -> None:
    """Write one row for each step of RUN, or the weights of its latest checkpoint.

    \b
    Examples:
      cgtop export linear --format csv > linear.csv
      cgtop export linear --format tensorboard --output logs/linear
      cgtop export linear --format weights --output linear.pt
    """
    from ...core.runs.folder import find_run

    folder = find_run(run)
    kind = kind or _BY_SUFFIX.get(output.suffix if output else "", "csv")
    if output == Path("-"):
        if kind not in ("csv", "jsonl"):
            raise BadRequest(f"--format {kind} cannot go to standard output. Give --output a path.")
        output = None
    if output and output.exists() and output.resolve().is_relative_to(folder.resolve()) and output.is_file():
        raise BadRequest(f"{output} is a file of the run itself. Export to another path.")
    try:
        if kind == "weights":
            _export_weights(folder, output or Path(f"{folder.name}.pt"))
        else:
            _export_steps(folder, kind, output)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write {error.filename or output or 'the export'}: {error.strerror}") from None


def _export_steps(folder: Path, kind: str, output: Path | None) -> None:
    from ...core.runs.export import Record, write_csv, write_jsonl, write_tensorboard

    record, write = Record(folder), write_csv if kind == "csv" else write_jsonl
    if kind == "tensorboard":
        output = output or Path(f"{folder.name}-tensorboard")
        write_tensorboard(record, output)
        _say(f"wrote TensorBoard events to {output}")
    elif output:
        with open(output, "w", encoding="utf-8", newline="") as file:
            write(record, file)
    else:
        write(record, sys.stdout)
        sys.stdout.flush()
    if record.gaps:
        _say(f"warning: {record.gaps}")


def _export_weights(folder: Path, output: Path) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise RunError(f"cannot write {output}: give the path of a file in a folder that exists")

    from ...core.training.checkpoints import export_weights

    try:
        step = export_weights(folder, output)
    except FileNotFoundError as error:
        raise RunError(str(error)) from None
    _say(f"wrote the weights of step {step:,} to {output}")


def _say(line: str) -> None:
    from ..text import plain

    click.echo(plain(line), err=True)
