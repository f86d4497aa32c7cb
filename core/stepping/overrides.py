"""Replace attributes of one object for a while. No class is ever patched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overriding(mapping: dict[str, Any], **values: object) -> Iterator[None]:
    saved = {key: mapping.get(key, _ABSENT) for key in values}
    mapping.update(values)
    try:
        yield
    finally:
        for key, value in saved.items():
            if value is _ABSENT:
                mapping.pop(key, None)
            else:
                mapping[key] = value
