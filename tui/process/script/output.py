"""Reads what a script prints, shows it, and makes Output events of it."""

import os
import select
import time
from collections import deque
from contextlib import suppress

import msgspec

from ....core.protocol import events as ev
from ....core.protocol.driver import Publish
from ....core.runs.serving.prints import MAX_LINE
from ...printing.lines import json_line
from ...printing.printer import RunPrinter
from .bars import BarSplitter
from .channels import PIPE_BYTES, Channel, Channels

_CHUNK = 1 << 16
_REDRAW_SECONDS = 0.5
_LINE_SECONDS = 0.2  # for an unbuffered `print` to write the rest of its line
_LAST_LINES = 200
_ERASE_LINE = b"\r\x1b[K"


class ScriptOutput(RunPrinter):
    """Without --json, standard output is the script's alone, and cgtop's lines go to standard error."""

    def __init__(self, channels: Channels, publish: Publish) -> None:
        super().__init__(channels.as_json, past=False)
        self.last_errors: deque[str] = deque(maxlen=_LAST_LINES)
        self._channels, self._publish = channels, publish
        self._open = {each.outlet: each for each in channels.all}
        self._splitters = {each.outlet: BarSplitter(each.name) for each in channels.all}
        self._unfinished = b""  # the script's last line on standard error, so far
        self._line_begun = 0.0
        self._closed = False
        self._redrawn, self._redraw_due = "", 0.0

    def pump(self, seconds: float) -> bool:
        """False if nothing came in that time."""
        self._channels.match_sizes()
        ready = select.select(list(self._open), [], [], seconds)[0]
        for outlet in ready:
            data = _read(outlet)
            self._take(self._open[outlet] if data else self._open.pop(outlet), data)
        for channel in self._channels.all:
            if channel.outlet not in ready and not self._closed:
                self._keep(channel, self._splitters[channel.outlet].settle())
        self._redraw()
        return bool(ready)

    def drain(self) -> None:
        """Take what the script has written. A child that it left behind may print for ever."""
        for _ in range(2 * PIPE_BYTES // _CHUNK):
            if not self.pump(0.02):
                break
        for channel in self._channels.all:
            self._take(channel, b"")
        self._redraw()

    def linger(self) -> None:
        """After the run, for as long as a child of the script can print. It would die of a closed pipe."""
        self._closed = True
        while self._open:
            self.pump(60)

    @property
    def is_mid_line(self) -> bool:
        """A line of cgtop's would cut one of the script's in two."""
        return bool(self._unfinished) and time.monotonic() < self._line_begun + _LINE_SECONDS

    def show_own(self, events: list[ev.Event]) -> None:
        if self._channels.shown:
            self.show(events)

    def _take(self, channel: Channel, data: bytes) -> None:
        if self._channels.raw:
            _write_all(channel.real, data)
            if channel is self._channels.all[-1]:
                if not self._unfinished or b"\n" in data:
                    self._line_begun = time.monotonic()
                self._unfinished = (self._unfinished + data).rpartition(b"\n")[2][-MAX_LINE:]
        if self._closed:
            if self._channels.as_json:
                _write_all(2, data)
            return
        splitter = self._splitters[channel.outlet]
        self._keep(channel, splitter.feed(data) if data else splitter.settle(last=True))

    def _redraw(self) -> None:
        text = "\n".join(filter(None, (each.unfinished for each in self._splitters.values())))
        if text != self._redrawn and not self._closed and (not text or time.monotonic() > self._redraw_due):
            self._redrawn, self._redraw_due = text, time.monotonic() + _REDRAW_SECONDS
            self._publish(ev.Redrawn(text))

    def _keep(self, channel: Channel, lines: list[ev.Output]) -> None:
        for line in lines:
            if self._channels.as_json:
                self._write(self._out, json_line(msgspec.to_builtins(line)))
            if channel is self._channels.all[-1]:
                self.last_errors.append(line.text[:MAX_LINE])
            for start in range(0, len(line.text) or 1, MAX_LINE):
                self._publish(ev.Output(line.text[start : start + MAX_LINE], line.stream))

    def _show_progress(self) -> None:
        if not self._unfinished:  # a prompt, or the script's own progress bar
            super()._show_progress()

    def _write(self, file: int, line: str) -> None:
        if self._channels.as_json:
            super()._write(file, line)
            return
        bar = self._unfinished.rpartition(b"\r")[2] if b"\r" in self._unfinished else None
        if self._unfinished:
            _write_all(2, _ERASE_LINE if bar and os.isatty(2) else b"\n")
        self._unfinished = b"\r" + bar if bar and os.isatty(2) else b""
        _write_all(2, f"{line}\n".encode(errors="backslashreplace") + self._unfinished)


def _read(outlet: int) -> bytes:
    """All that is there, up to about a chunk: a terminal gives it in small pieces."""
    data = b""
    with suppress(OSError):  # a terminal's way to end
        while (
            len(data) < _CHUNK and select.select([outlet], [], [], 0)[0] and (more := os.read(outlet, _CHUNK))
        ):
            data += more
    return data


def _write_all(file: int, data: bytes) -> None:
    """A reader that has gone does not end the training."""
    while data:
        try:
            data = data[os.write(file, data) :]
        except BlockingIOError:
            select.select([], [file], [])
        except OSError:
            return
