"""Lines from a stream that has progress bars in it. A bar is one line, in its last form."""

import re

from ....core.protocol.events import Output
from ....core.runs.serving.prints import LineSplitter, StreamName

_LONGEST = 1 << 24  # characters; a script's result on one line stays one JSON object
# tqdm draws an inner bar by going down, writing, and going up again.
_INNER = re.compile(rb"\n{1,20}\r([^\n\x1b]*(?:\x1b\[[0-9;]*m[^\n\x1b]*)*)(?:\x1b\[A)+")
_MAYBE_INNER = re.compile(rb"\n{1,20}(\r[^\n\r]*)?\Z")
_CURSOR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]")


class BarSplitter:
    def __init__(self, name: StreamName) -> None:
        self._lines = LineSplitter(name, _LONGEST)
        self._held = self._inner = b""
        self._in_bar = False

    @property
    def unfinished(self) -> str:
        """A bar or a prompt, and then an inner bar."""
        outer = self._lines.unfinished[-1000:].rstrip("\r").rpartition("\r")[2]
        both = (outer, self._inner.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        return "\n".join(filter(None, (_CURSOR_CODE.sub("", each).rstrip() for each in both)))

    def feed(self, data: bytes) -> list[Output]:
        data = _INNER.sub(self._keep_inner, self._held + data)
        in_bar = self._in_bar or b"\r" in data
        held = _MAYBE_INNER.search(data, max(0, len(data) - 2000)) if in_bar else None
        cut = held.start() if held else len(data)
        self._held = data[cut:]
        return self._split(data[:cut])

    def settle(self, *, last: bool = False) -> list[Output]:
        """Call when nothing has come for a moment."""
        held, self._held = self._held, b""
        return self._split(held, last) if held or last else []

    def _keep_inner(self, match: re.Match[bytes]) -> bytes:
        self._inner = match[1]
        return b""

    def _split(self, data: bytes, last: bool = False) -> list[Output]:
        lines = self._lines.lines(data, last=last)
        self._in_bar = b"\r" in data.rpartition(b"\n")[2] or (self._in_bar and not lines)
        if lines or last:
            self._inner = b""
        return [
            Output(_CURSOR_CODE.sub("", each.text), each.stream) if "\x1b" in each.text else each
            for each in lines
        ]
