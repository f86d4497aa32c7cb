"""Reading a run from its folder, whether it is live, finished or dead."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..protocol import events as ev
from ..protocol.blocks import coalesce, for_viewers
from ..protocol.frames import PREAMBLE, Covers, Decoder, VersionError, after_preamble
from ..protocol.state import RunState
from .errors import RunError
from .folder import JOURNAL, LAST_WORDS, STATE, is_foreign, is_owned
from .summary import Summary, read_summary

_CHUNK = 1 << 20
_LAST_WORDS_BYTES = 15 << 10  # from each end


class JournalReader:
    """Each call of `read` goes on from the last whole frame, so a journal can be followed as it grows."""

    def __init__(self, folder: Path, position: int = 0) -> None:
        self.position = position
        self.damaged = 0  # bytes stepped over, not counting a torn tail
        self._path = folder / JOURNAL

    def read(self, end: int | None = None, *, joined: bool = True) -> Iterator[ev.Event]:
        """Steps that are not `joined` come in the blocks, and with the times, that they were written with."""
        try:
            # Opened each time: NFS shows another host's writes only on open.
            with open(self._path, "rb") as file:
                start = max(self.position, after_preamble(file.read(len(PREAMBLE) + 8)) or 0)
                file.seek(start)
                decoder, damaged = Decoder(), self.damaged
                while chunk := file.read(_CHUNK if end is None else max(0, min(_CHUNK, end - file.tell()))):
                    events = decoder.events(chunk)
                    self.position, self.damaged = start + decoder.intact, damaged + decoder.skipped
                    yield from coalesce(events) if joined else events
        except VersionError as error:
            raise RunError(f"{self._path} was {error}") from None
        except OSError as error:
            raise RunError(f"cannot read {self._path}: {error.strerror}") from None


def fold(state: RunState, event: ev.Event) -> list[ev.Event]:
    """Apply an event at a viewer's level of detail, and return it in that form."""
    parts = for_viewers(event, state.totals) if isinstance(event, ev.Steps) else [event]
    for part in parts:
        state.apply(part)
    return parts


def _stored_state(folder: Path) -> tuple[RunState, int]:
    """The state file only saves time: if anything is wrong with it, the whole journal is read."""
    state, decoder = RunState(), Decoder()
    try:
        data = (folder / STATE).read_bytes()
        journal_size = (folder / JOURNAL).stat().st_size
    except OSError:
        return state, 0
    events = decoder.events(data.removeprefix(PREAMBLE))
    last = events.pop() if events else None
    if decoder.skipped or not isinstance(last, Covers) or not 0 <= last.size <= journal_size:
        return state, 0
    for event in events:
        state.apply(event)
    return state, last.size


def read_state(folder: Path) -> tuple[RunState, JournalReader]:
    """What the journal says, and a reader for whatever is added to it."""
    state, position = _stored_state(folder)
    reader = JournalReader(folder, position)
    for event in reader.read():
        fold(state, event)
    return state, reader


def is_over(folder: Path) -> bool:
    """Whether nothing more will be written, until the run is resumed."""
    return not is_owned(folder) and not is_foreign(read_summary(folder))


def final_state(folder: Path) -> RunState:
    """The state of a run that is over. If its process died, the status is `failed` with the cause."""
    state, _ = read_state(folder)
    if not state.ended:
        state.apply(missing_end(folder, state, read_summary(folder)))
    return state


def missing_end(folder: Path, state: RunState, summary: Summary) -> ev.StatusChanged:
    """The status that a journal which breaks off should have ended with."""
    when = max(state.updated, summary.updated)
    if summary.ended:
        return ev.StatusChanged(summary.status, "the end of the journal is missing", time=when)
    words = _last_words(folder)
    process = f"the run process (pid {state.started.pid})" if state.started else "the run process"
    if fatal := re.search(r"^Fatal Python error: (.+)", words, re.MULTILINE):
        place = re.search(r'^Current thread.*\n\s+File "(.+)", line (\d+)', words, re.MULTILINE)
        cause = f"{process} crashed: {fatal[1]}" + (f" at {place[1]}:{place[2]}" if place else "")
    elif "Traceback (most recent call last)" in words or (words and not state.started):
        cause = f"{process} crashed: {words.splitlines()[-1]}"
    else:
        cause = f"{process} was killed or exited abruptly: kill -9, the out-of-memory killer, or a reboot"
        machine = state.machines.get(0)
        if machine and machine.rss and machine.memory_total and machine.rss > 1e9:
            cause += (
                f". It last held {machine.rss / 1e9:.1f} of the host's {machine.memory_total / 1e9:.1f} GB"
            )
    return ev.StatusChanged("failed", cause, words, time=when)


def _last_words(folder: Path) -> str:
    try:
        with open(folder / LAST_WORDS, "rb") as file:
            # Both ends: a traceback's start says that it is one, however long its message.
            head = file.read(_LAST_WORDS_BYTES)
            left_out = max(0, file.seek(0, 2) - len(head) - _LAST_WORDS_BYTES)
            file.seek(len(head) + left_out)
            gap = f" [shortened: {left_out:,} bytes left out] " if left_out else ""
            text = (head + gap.encode() + file.read()).decode(errors="replace")
    except OSError:
        return ""
    return re.sub(r"\nExtension modules: .*", "", text).strip()
