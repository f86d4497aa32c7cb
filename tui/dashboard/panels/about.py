"""What a run is: its command, code, config, versions and hardware."""

import shlex
import time
from collections.abc import Iterable, Iterator, Sequence

from ....core.protocol.settings import flattened, value_text
from ...text import counted, one_line, size
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, Line, line
from ..view import View
from .legend import differences, run_mark

_LONGEST = 2000  # characters of one value


def about(view: View, views: Sequence[View], width: int) -> list[Line]:
    """`views` are all the runs on screen."""
    provenance, config = view.state.provenance, view.state.config
    rows = _section("Run", _origin(view), width)
    if len(views) > 1:
        rows += _differences(views, width)
    rows += _section("Versions", provenance.versions.items() if provenance else (), width)
    rows += _section("Hardware", _hardware(view), width)
    if config:
        rows += _section(
            "Config", ((key, value_text(value)) for key, value in flattened(config).items()), width
        )
    if provenance is None:
        rows += ink.wrap("This run has no record of its command, config, commit or versions.", width, DIM)
    elif not config:
        rows += ink.wrap("No config was recorded. A script can give one: watch(config=...).", width, DIM)
    return rows if rows[-1] else rows[:-1]


def _section(title: str, facts: Iterable[tuple[str, str]], width: int) -> list[Line]:
    known = [(one_line(name), one_line(value[:_LONGEST])) for name, value in facts if value]
    if not known:
        return []
    indent = min(max(ink.length(name) for name, _ in known) + 2, width * 3 // 5)
    rows = [line((title, BOLD))]
    for name, value in known:
        if ink.length(name) + 2 > indent:  # a long key is not cut, but gets rows of its own
            rows += [*ink.wrap(name, width, DIM), *ink.hanging(" " * indent, value, width)]
        else:
            rows += ink.hanging(ink.fit((name, DIM), indent), value, width)
    return [*rows, []]


def _differences(views: Sequence[View], width: int) -> list[Line]:
    found, rows = differences(views), [line(("Settings that differ", BOLD))]
    for key, _, values in found:
        marks = map(run_mark, range(len(views)))
        cells = [
            line((mark, style + BOLD), " ", each) for (mark, style), each in zip(marks, values, strict=True)
        ]
        rows += [*ink.wrap(key, width, DIM), *(line("  ", row) for row in ink.flowed(cells, width - 2))]
    return [*rows, *([] if found else [line(("None that the runs recorded.", DIM))]), []]


def _origin(view: View) -> Iterator[tuple[str, str]]:
    started, provenance = view.state.started, view.state.provenance
    if provenance:
        yield "command", shlex.join(provenance.command)
        yield "directory", provenance.directory
        if git := provenance.git:
            state = {True: ", with uncommitted changes", False: ", clean", None: ""}[git.dirty]
            yield "commit", git.commit + state
    if started:
        yield "source", started.source
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(started.time))
        yield "started", f"{when} on {started.host}, pid {started.pid}"


def _hardware(view: View) -> Iterator[tuple[str, str]]:
    setup, provenance = view.state.setup, view.state.provenance
    if setup:
        ranks = counted(setup.ranks, "rank") if setup.ranks > 1 else ""
        parts = f"{setup.device_name} ({setup.device})", setup.precision, ranks
        yield "trained on", ", ".join(filter(None, parts))
    for name, value in provenance.hardware.items() if provenance else ():
        match name, value:
            case "gpus", list(gpus):
                for index, gpu in enumerate(gpus):
                    yield (
                        f"GPU {index}",
                        f"{gpu['name']}" + (f", {size(gpu['memory'])}" if gpu["memory"] else ""),
                    )
            case "memory", int(amount):
                yield name, size(amount)
            case _:
                yield name, value_text(value)
