"""Standard output that may be a file on a full disk."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import click

from ...core.runs.errors import RunError


@contextmanager
def writing() -> Iterator[TextIO]:
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:  # click leaves quietly
        raise
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try the rest again as it leaves, and exit with 120
        raise RunError(f"cannot write to standard output: {error.strerror}") from None


def echo(line: str) -> None:
    with writing():
        click.echo(line)
