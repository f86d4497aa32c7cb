"""A remote run's state, journal, weights and log, from this version's cgtop or from that of 0.1.0."""

import codecs
import json
import shlex
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath

import msgspec

from ...protocol.frames import PREAMBLE, Decoder
from ...protocol.state import Heartbeat, RunState, Standing
from ..errors import BadRequest, RunError
from ..folder import JOURNAL, is_name
from ..summary import SUMMARY, Summary, write_summary
from .answers import MARK, Heading
from .connection import SshProcess, SshRoute

# For commands that print no mark of their own. Any shell can run it.
ECHO, ECHOED = "echo cgtop-output-follows", b"cgtop-output-follows\n"
_LONGEST_HEADING = 1 << 16


class OlderHost(Exception):
    """Its cgtop has no `answer` command."""


def await_answer(process: SshProcess) -> None:
    try:
        process.skip_to(MARK)
    except BadRequest:
        raise OlderHost from None


def _whole(process: SshProcess) -> Iterator[bytes]:
    """Raises at the end if the command failed, so that half an output is never taken for all of it."""
    yield from process.chunks()
    if process.status():
        raise process.failure()


def _first_line(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while b"\n" not in start and len(start) < _LONGEST_HEADING and (data := next(chunks, b"")):
        start += data
    line, _, rest = start.partition(b"\n")
    return line, chain([rest], chunks)


@contextmanager
def _answer(route: SshRoute, question: str, run: str) -> Iterator[tuple[Heading, Iterator[bytes]]]:
    with SshProcess(route, route.cgtop("answer", "--about", question, "--", run)) as process:
        await_answer(process)
        line, rest = _first_line(_whole(process))
        try:
            heading = msgspec.convert(json.loads(line), Heading)
        except ValueError as error:
            raise RunError(f"the answer from {route.host} cannot be read: {error}") from None
        yield heading, rest


def remote_state(route: SshRoute, run: str) -> tuple[str, RunState]:
    """The run's name, and its state without the charts and the log."""
    try:
        with _answer(route, "state", run) as (heading, chunks):
            state = RunState()
            for event in Decoder().events(b"".join(chunks)):
                state.apply(event)
            return heading.name, state
    except OlderHost:
        folder, state = _relayed_state(route, run)
        return folder.name, state


def _relayed_state(route: SshRoute, run: str) -> tuple[PurePosixPath, RunState]:
    state, decoder, folder, whole = RunState(), Decoder(), "", False
    with SshProcess(route, route.cgtop("relay", "--", run)) as process:
        process.skip_to(PREAMBLE)
        for data in process.chunks():
            for event in decoder.events(data):
                if not isinstance(event, Heartbeat):
                    state.apply(event)
                    whole |= isinstance(event, Standing)
                elif event.state in ("stale", "ended") and not whole:
                    raise RunError(f"{route.host}: {event.detail}")
                else:
                    folder = event.folder
                if whole and folder:
                    return PurePosixPath(folder), state
        raise process.failure()


def _file_name(name: str) -> str:
    """The host chose it, and it will name a file here."""
    return name if is_name(name) else "run"


def fetch_run(route: SshRoute, run: str, parent: Path) -> Path:
    """A run folder in `parent`, with a copy of the journal."""
    try:
        with _answer(route, "journal", run) as (heading, chunks):
            return _store_run(parent / _file_name(heading.name), heading.summary, chunks)
    except OlderHost:
        folder, _ = _relayed_state(route, run)
    files = shlex.join([str(folder / SUMMARY), str(folder / JOURNAL)])
    with SshProcess(route, f"{ECHO} && cat -- {files}") as process:
        process.skip_to(ECHOED)
        line, chunks = _first_line(_whole(process))
        try:
            summary = msgspec.json.decode(line, type=Summary)
        except ValueError:
            summary = Summary()
        return _store_run(parent / _file_name(folder.name), summary, chunks)


def _store_run(folder: Path, summary: Summary, journal: Iterator[bytes]) -> Path:
    folder.mkdir()
    write_summary(folder, summary)
    with open(folder / JOURNAL, "wb") as file:
        file.writelines(journal)
    return folder


@contextmanager
def remote_weights(route: SshRoute, run: str, best: bool = False) -> Iterator[tuple[str, Iterator[bytes]]]:
    """The run's name, and the file that `export --format weights` writes on its host."""
    try:
        with _answer(route, "best" if best else "weights", run) as (heading, chunks):
            yield _file_name(heading.name), chunks
            return
    except OlderHost:
        if best:
            raise RunError("that host's cgtop is too old to keep a best checkpoint. Update it.") from None
        folder, _ = _relayed_state(route, run)
    export = (
        f'{route.cgtop("export", "--format", "weights")} --output "$d/w.pt" -- {shlex.quote(str(folder))}'
    )
    script = f'd=$(mktemp -d) || exit; trap \'rm -rf "$d"\' EXIT; {export} >&2 && {ECHO} && cat "$d/w.pt"'
    with SshProcess(route, script) as process:
        process.skip_to(ECHOED)
        yield _file_name(folder.name), _whole(process)


class RemoteLog:
    """What `cgtop logs` prints on the host. The text may hold control characters."""

    def __init__(self, route: SshRoute, run: str, follow: bool) -> None:
        self._route, self._follow = route, follow
        self._command = f"{ECHO} && {route.cgtop('logs', *['--follow'] * follow, '--', run)}"
        self.run_failed = False  # known once `lines` has ended, and only when following

    def lines(self) -> Generator[str, None, None]:
        decode, rest = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode, ""
        with SshProcess(self._route, self._command) as process:
            process.skip_to(ECHOED)
            printed = False
            for data in process.chunks():
                *lines, rest = (rest + decode(data)).split("\n")
                printed = True
                yield from lines
            yield from filter(None, [rest])
            self.run_failed = self._follow and printed and process.status() == 1
            if process.status() and not self.run_failed:
                raise process.failure()
