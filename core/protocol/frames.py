"""The bytes of a socket, an ssh stream and a journal: a preamble with the version, then checked frames."""

import os
import re
import struct
import zlib
from typing import Any, Union

import msgspec

from . import events as ev
from .commands import Command
from .excerpts import Excerpt, Query
from .history import Buckets, Series
from .shortening import MAX_TEXT, with_short_text
from .state import Heartbeat, Reset, Standing, Totals

VERSION = 1
PREAMBLE = b"\0cgtop frames %d\n" % VERSION
MAX_FRAME = 16 << 20

_ANY_PREAMBLE = re.compile(rb"\0cgtop frames (\d{1,9})\n")
_MARK = b"\xf9\xc6"  # never valid UTF-8, so no printed text can pass for a frame
_HEADER = struct.Struct("<2sIHI")  # mark, length, check of the length, CRC-32 of the payload
_MAX_STEP = 1 << 62
_TEXT_LIMITS = (MAX_TEXT, 2_000, 200)  # the first at which the frame fits


class Joined(ev.Event, frozen=True):
    """A rank greets the run process that started it."""

    rank: int
    pid: int


class Flush(ev.Event, frozen=True):
    """A rank asks for the journal to reach the disk; the same frame comes back once it has."""


class Covers(ev.Event, frozen=True):
    """Ends a stored state: it equals the journal's first `size` bytes."""

    size: int


Frame = ev.Event | Command | Query
_KINDS = (
    *(kind for kind in vars(ev).values() if isinstance(kind, type) and ev.Event in kind.__bases__),
    *(Buckets, Totals, Reset, Standing, Heartbeat, Joined, Flush, Covers, Command, Query, Excerpt),
)


class VersionError(Exception):
    def __init__(self, found: int) -> None:
        side = "a newer" if found > VERSION else "an older"
        super().__init__(f"written by {side} cgtop (format {found}; this one reads format {VERSION})")


def after_preamble(data: bytes) -> int | None:
    """Where the frames begin, past any text before the preamble; None if there is no preamble yet."""
    match = _ANY_PREAMBLE.search(data)
    if match and int(match[1]) != VERSION:
        raise VersionError(int(match[1]))
    return match.end() if match else None


def _builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else str(value)


def valid_text(text: str) -> str:
    """Lone surrogates, as from a file name that is not UTF-8, cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()


def _with_valid_text(value: Any) -> Any:
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, msgspec.Struct):
        return type(value)(**_with_valid_text(msgspec.structs.asdict(value)))
    if isinstance(value, dict):
        return {_with_valid_text(key): _with_valid_text(each) for key, each in value.items()}
    return [_with_valid_text(each) for each in value] if isinstance(value, list | tuple) else value


_encode = msgspec.msgpack.Encoder(enc_hook=_builtin).encode
_decode = msgspec.msgpack.Decoder(Union[_KINDS]).decode  # noqa: UP007 (a tuple of types)


def _length_check(length: int) -> int:
    return zlib.crc32(length.to_bytes(4, "little")) & 0xFFFF


def _packed(frame: Frame) -> bytes:
    try:
        return _encode(frame)
    except UnicodeEncodeError:
        return _encode(_with_valid_text(frame))


def _payload(frame: Frame) -> bytes:
    """Never more than MAX_FRAME, which a reader would take for damage."""
    if len(payload := _packed(frame)) <= MAX_TEXT:
        return payload
    for limit in _TEXT_LIMITS:
        if len(payload := _packed(with_short_text(frame, limit))) <= MAX_FRAME:
            return payload
    what = f"a {type(frame).__name__} event of {len(payload) >> 20} MiB"
    return _encode(ev.Message(f"{what} is left out: it has too many items for one frame", "warning"))


def as_received(event: ev.Event) -> ev.Event:
    """The event as a viewer would decode it. Raises msgspec.ValidationError if a viewer could not."""
    return _decode(_payload(event))


def encode(frame: Frame) -> bytes:
    payload = _payload(frame)
    return _HEADER.pack(_MARK, len(payload), _length_check(len(payload)), zlib.crc32(payload)) + payload


def _is_sound(frame: Frame) -> bool:
    """Whether the arrays inside a frame have the shape that it claims."""
    if isinstance(frame, ev.Steps):
        sized = len(frame.values) == 4 * len(frame.names) * len(frame.modes) and len(frame.followed) in (
            0,
            len(frame.modes),
        )
        known_modes = bool(frame.modes) and not frame.modes.translate(None, b"\0\1\2")
        return sized and known_modes and 0 < frame.first < _MAX_STEP
    if isinstance(frame, Buckets):
        try:
            return len(Series.of(frame)) > 0
        except ValueError:
            return False
    if isinstance(frame, ev.Layers):
        sized = len(frame.names) == len(frame.parents) == len(frame.kinds) == len(frame.parameters)
        return sized and all(-1 <= parent < at for at, parent in enumerate(frame.parents))
    if isinstance(frame, ev.LayerSample):
        return len(frame.values) % ev.LAYER_FIGURES.itemsize == 0
    if isinstance(frame, Query):
        return 0 < frame.first <= frame.last < _MAX_STEP and 0 < frame.width < _MAX_STEP
    if isinstance(frame, Excerpt):
        return len(frame.clock) % 16 == 0 and (frame.buckets is None or _is_sound(frame.buckets))
    return True


class Decoder:
    """Turns bytes into frames, in pieces of any size. It steps over damage and over unknown kinds."""

    def __init__(self) -> None:
        self.intact = 0  # bytes up to the end of the last whole frame
        self.skipped = 0  # damaged bytes before that point
        self._buffer = b""
        self._start = 0  # the buffer's place in the stream

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._buffer + data
        view, frames, at = memoryview(buffer), [], 0
        while (found := buffer.find(_MARK, at)) >= 0:
            at = found
            if len(buffer) - at < _HEADER.size:
                break
            _, length, length_check, check = _HEADER.unpack_from(buffer, at)
            end = at + _HEADER.size + length
            plausible = length <= MAX_FRAME and length_check == _length_check(length)
            if plausible and end > len(buffer):
                break
            if not plausible or zlib.crc32(payload := view[end - length : end]) != check:
                at += 1
                continue
            self.skipped += self._start + at - self.intact
            at, self.intact = end, self._start + end
            try:
                frame = _decode(payload)
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue
            if _is_sound(frame):
                frames.append(frame)
        else:
            at = max(at, len(buffer) - 1)  # the last byte may be half a mark
        self._buffer, self._start = buffer[at:], self._start + at
        return frames

    def events(self, data: bytes) -> list[ev.Event]:
        return [frame for frame in self.feed(data) if isinstance(frame, ev.Event)]
