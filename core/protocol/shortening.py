"""Text of any size made fit for a frame: both ends are kept, and the gap says what it replaces."""

import zlib
from typing import Any

import msgspec

MAX_TEXT = 32_000  # characters
_MAX_LINE = 2_000  # of a text that is too long
_GAP = 80  # room for the words that stand in the gap


def with_short_text(value: Any, limit: int = MAX_TEXT) -> Any:
    """`value`, with no text of more than `limit` characters at any depth."""
    if isinstance(value, str):
        return _short_text(value, limit)
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        names = {"names": [_short_name(each, limit) for each in fields["names"]]} if "names" in fields else {}
        return type(value)(**with_short_text(fields | names, limit))
    if isinstance(value, dict):
        return {_short_name(key, limit): with_short_text(each, limit) for key, each in value.items()}
    return [with_short_text(each, limit) for each in value] if isinstance(value, list | tuple) else value


def _short_text(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    # Lines first: a traceback then keeps every frame, however long its message.
    if text.count("\n") < limit:
        by_line = "\n".join(_ends(line, min(limit, _MAX_LINE)) for line in text.split("\n"))
        if len(by_line) <= limit:
            return by_line
    return _ends(text, limit)


def _short_name(name: Any, limit: int) -> Any:
    """The checksum keeps two metrics apart that differ only in the gap."""
    if not isinstance(name, str) or len(name) <= limit:
        return name
    return _ends(name, min(limit, _MAX_LINE), f", CRC {zlib.crc32(name.encode(errors='replace')):08x}")


def _ends(text: str, limit: int, note: str = "") -> str:
    if len(text) <= limit:
        return text
    end = (limit - _GAP) // 2
    return f"{text[:end]} [shortened: {len(text) - 2 * end:,} characters left out{note}] {text[-end:]}"
