"""`cgtop export`."""

import codecs
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO, cast

import click

from ...core.runs.errors import BadRequest, RunError
from . import stdout
from .options import run_argument, ssh_options

_BY_SUFFIX = {".jsonl": "jsonl", ".pt": "weights", ".pth": "weights"}
_DEFAULT_ENDINGS = {"weights": ".pt", "tensorboard": "-tensorboard"}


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
@click.option("--all", "everything", is_flag=True, help="Add the columns `time` and `val/NAME`.")
@click.option("--best", is_flag=True, help="Write the weights that `checkpoint.best` kept.")
@ssh_options
def export(
    run: str,
    kind: str | None,
    output: Path | None,
    everything: bool,
    best: bool,
    ssh: str,
    remote_command: str,
) -> None:
    """Write one row for each step of RUN, or the weights of its latest checkpoint. RUN may be HOST:RUN.

    \b
    Examples:
      cgtop export linear --format csv > linear.csv
      cgtop export linear --format tensorboard --output logs/linear
      cgtop export linear --format weights --output linear.pt
      cgtop export linear --best --output best.pt
    """
    from ...core.runs.folder import find_run
    from ...core.runs.ssh.asking import fetch_run, remote_weights
    from .targets import route_of

    kind = kind or _BY_SUFFIX.get(output.suffix if output else "", "weights" if best else "csv")
    if best and kind != "weights":
        raise BadRequest(f"--best chooses among weights, and cannot go with the format {kind}.")
    if everything and kind == "weights":
        raise BadRequest("--all adds columns to the steps, and cannot go with weights.")
    if output == Path("-"):
        if kind not in ("csv", "jsonl"):
            raise BadRequest(f"--format {kind} cannot go to standard output. Give --output a path.")
        output = None
    route, run = route_of(run, ssh, remote_command)
    if route and kind == "weights":
        with remote_weights(route, run, best) as (name, chunks), _writing(name, kind, output) as path:
            _save_weights(chunks, cast(Path, path))
        return
    with ExitStack() as stack:
        folder = (
            fetch_run(route, run, Path(stack.enter_context(TemporaryDirectory()))) if route else find_run(run)
        )
        path = stack.enter_context(_writing(folder.name, kind, output, folder))
        if path and kind == "weights":
            _say(f"wrote the weights of step {write_weights(folder, path, best):,} to {path}")
        else:
            _export_steps(folder, kind, path, everything)


@contextmanager
def _writing(name: str, kind: str, output: Path | None, folder: Path | None = None) -> Iterator[Path | None]:
    """Where the export goes; None is standard output."""
    if not output and kind in _DEFAULT_ENDINGS:
        output = Path(name + _DEFAULT_ENDINGS[kind])
    try:
        if output:
            _refuse_a_runs_file(output, folder)
        if output and kind == "weights" and (output.is_dir() or not output.parent.is_dir()):
            raise RunError(f"cannot write {output}: give the path of a file in a folder that exists")
        yield output
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write {output or 'the export'}: {error.strerror or error}") from None


def _refuse_a_runs_file(output: Path, exported: Path | None) -> None:
    from ...core.runs.folder import is_run, runs_home
    from ...core.runs.removing import removed_home

    target = Path(os.path.realpath(output))
    homes = (runs_home().resolve(), removed_home().resolve())
    for folder in target.parents:
        if (exported and folder == exported.resolve()) or (folder.parent in homes and is_run(folder)):
            if target.is_file():
                raise BadRequest(
                    f"{output} is a file of the run `{folder.name}` itself. Export to another path."
                )
            if target.is_relative_to(folder / "checkpoints"):
                raise BadRequest(f"{output} could be taken for a checkpoint. Export to another path.")


def _export_steps(folder: Path, kind: str, output: Path | None, everything: bool) -> None:
    from ...core.runs.export import Record, write_csv, write_jsonl, write_tensorboard
    from ...core.runs.replacing import replacing

    record, write = Record(folder, everything=everything), write_csv if kind == "csv" else write_jsonl
    if output and kind == "tensorboard":
        write_tensorboard(record, output)
        _say(f"wrote TensorBoard events to {output}")
    elif output:
        with replacing(output) as file:
            write(record, cast(TextIO, codecs.getwriter("utf-8")(file)))
    else:
        with stdout.writing() as out:
            write(record, out)
    if record.gaps:
        _say(f"warning: {record.gaps}")


def _save_weights(chunks: Iterator[bytes], output: Path) -> None:
    from ...core.runs.replacing import replacing

    with replacing(output) as file:
        file.writelines(chunks)
    _say(f"wrote the weights to {output}")


def write_weights(folder: Path, output: Path, best: bool) -> int:
    """Returns their step."""
    from ...core.engine.checkpoints import export_weights

    try:
        return export_weights(folder, output, best=best)
    except OSError as error:
        if error.errno:  # the system's refusal; without a number, it says why there are no weights
            raise
        raise RunError(f"{error}{_whose_saving(folder)}") from None
    except RuntimeError as error:
        raise RunError(f"cannot export the weights to {output}: {error}") from None


def _whose_saving(folder: Path) -> str:
    from ...core.runs.journal_reader import read_state

    started = read_state(folder)[0].started
    is_config = started is None or Path(started.source).suffix.lower() in ("", ".yaml", ".yml", ".json")
    return "" if is_config else " What its script saves is where the script has put it."


def _say(line: str) -> None:
    from ..text import plain

    click.echo(plain(line), err=True)
