"""Replace attributes of one object for a while. No class is ever patched."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

_ABSENT = object()


def override(mapping: dict[str, Any], values: dict[str, object]) -> dict[str, object]:
    """Gives what `put_back` takes."""
    saved = dict(zip(values, map(mapping.get, values, repeat(_ABSENT)), strict=True))
    mapping.update(values)
    return saved


def put_back(mapping: dict[str, Any], saved: dict[str, object]) -> None:
    for key, value in saved.items():
        if value is _ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = value


@contextmanager
def overriding(mapping: dict[str, Any], **values: object) -> Iterator[None]:
    saved = override(mapping, values)
    try:
        yield
    finally:
        put_back(mapping, saved)
