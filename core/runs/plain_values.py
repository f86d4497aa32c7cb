"""A user's config as a copy of bounded size, made of JSON's types alone."""

import argparse
import dataclasses
import enum
import inspect
import math
import numbers
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from types import SimpleNamespace
from typing import Any

from ..protocol.frames import valid_text

_MOST_VALUES = 5_000
_MOST_CHARACTERS = 200_000
_MOST_KEYS = 1_000  # of one mapping
_LONGEST_LIST = 100
_LONGEST_TEXT = 1_000
_DEEPEST = 12
_LEFT_OUT = "…"


def is_config(value: object) -> bool:
    return _fields(value) is not None


def plain_config(config: object) -> dict[str, Any]:
    """What is left out is named in its place. It does not raise, whatever the values do."""
    copy = _Copier().copy(config, ())
    return copy if isinstance(copy, dict) else {_LEFT_OUT: copy}


def short_text(text: str) -> str:
    """The checksum keeps two texts apart that differ only in what is left out."""
    text = valid_text(text)
    if len(text) <= _LONGEST_TEXT:
        return text
    return (
        f"{text[:_LONGEST_TEXT]}{_LEFT_OUT} [{len(text):,} characters, CRC {zlib.crc32(text.encode()):08x}]"
    )


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


class _Copier:
    def __init__(self) -> None:
        self._values, self._characters = _MOST_VALUES, _MOST_CHARACTERS

    def copy(self, value: Any, parents: tuple[int, ...]) -> Any:
        self._values -= 1
        try:
            return self._convert(value, parents)
        except Exception:  # a user's object may raise anything, and a record is not worth a run
            return self._text(f"<{type(value).__name__}>")

    def _convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, enum.Enum):
            return self._text(str(value.name))
        if isinstance(value, str | os.PathLike):
            return self._text(str(os.fsdecode(value)))
        if isinstance(value, numbers.Integral):
            return int(value) if -(2**63) <= int(value) < 2**64 else self._text(str(value))
        if isinstance(value, float):
            return float(value)
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._text(f"{value.__module__}.{value.__qualname__}")
        if value is os.environ or value is os.environb:
            return "<the environment is not recorded>"
        if id(value) in parents or len(parents) > _DEEPEST:
            return self._text(f"<{type(value).__name__}, nested too deeply>")
        parents = (*parents, id(value))
        if (fields := _fields(value)) is not None:
            return self._mapping(fields, parents)
        if hasattr(value, "shape") and hasattr(value, "tolist"):  # NumPy's and torch's, with neither imported
            if math.prod(value.shape) <= _LONGEST_LIST:
                return self.copy(value.tolist(), parents)
            return self._text(f"<{type(value).__name__} {list(value.shape)} {value.dtype}>")
        if isinstance(value, Set):
            return self._list(sorted(value, key=str), len(value), parents)
        if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | range):
            return self._list(value, len(value), parents)
        # An address would make every run differ from every other.
        return self._text(re.sub(r" at 0x[0-9a-fA-F]+", "", str(value)))

    @property
    def _full(self) -> bool:
        return self._values <= 0 or self._characters <= 0

    def _text(self, text: str) -> str:
        text = short_text(text)
        self._characters -= len(text)
        return text

    def _mapping(self, fields: Mapping[Any, Any], parents: tuple[int, ...]) -> dict[str, Any]:
        copies: dict[str, Any] = {}
        nested = []
        for key, value in islice(fields.items(), _MOST_KEYS):
            if self._full:
                break
            name = self._text(str(key))
            name = f"{name} ({type(key).__name__})" if name in copies else name
            if isinstance(value, Mapping | list | tuple):  # last, so that a vocabulary cannot crowd out `lr`
                nested.append((name, value))
                copies[name], self._values = None, self._values - 1
            else:
                copies[name] = self.copy(value, parents)
        for name, value in sorted(nested, key=lambda item: len(item[1])):
            copies[name] = self.copy(value, parents)
        if len(fields) > len(copies):
            copies[_LEFT_OUT] = f"{len(fields) - len(copies):,} more keys"
        return copies

    def _list(self, items: Iterable[Any], length: int, parents: tuple[int, ...]) -> list[Any]:
        copies = [self.copy(each, parents) for each in islice(items, _LONGEST_LIST) if not self._full]
        return copies if len(copies) == length else [*copies, f"{_LEFT_OUT} {length - len(copies):,} more"]
