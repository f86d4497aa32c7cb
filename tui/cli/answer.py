"""The far end of `ls`, `show`, `compare` and `export` for a remote run."""

import os
import tempfile
from pathlib import Path

import click


@click.command(hidden=True)
@click.option("--about", type=click.Choice(["runs", "state", "journal", "weights", "best"]), required=True)
@click.argument("run", default="")
def answer(about: str, run: str) -> None:
    """Write the runs of this machine, or a part of RUN, to standard output for another cgtop to read."""
    from ...core.runs.ssh import answers
    from .export import write_weights
    from .targets import folder_of

    with open(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # nothing that a library prints may land in the answer
        out.write(answers.MARK)
        out.flush()
        if about == "runs":
            answers.send_surveys(out)
        elif about == "state":
            answers.send_state(folder_of(run), out)
        elif about == "journal":
            answers.send_file(folder_of(run), out)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                folder, path = folder_of(run), Path(scratch, "weights.pt")
                write_weights(folder, path, about == "best")
                answers.send_file(folder, out, path)
