"""The YAML keys of a schema class, read from its annotations."""

from dataclasses import MISSING, dataclass, fields
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from .schema import Key

SPEC_KEYS = ("class_path", "init_args")
DEVICE_PATTERN = "auto|cpu|cuda(:(0|[1-9][0-9]?))?"
IGNORED_PREFIXES = ("x-", "_", ".", "$")  # top-level keys that only hold anchors, or speak to an editor


@dataclass(frozen=True)
class Setting:
    key: Key
    types: tuple[Any, ...]  # the alternatives, without None
    default: Any

    @property
    def required(self) -> bool:
        return self.default is MISSING


@cache
def settings(section: type) -> dict[str, Setting]:
    found = {}
    for field in fields(section):
        if get_origin(field.type) is Annotated:
            kind, key = get_args(field.type)
            types = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
            found[field.name] = Setting(key, tuple(t for t in types if t is not NoneType), field.default)
    return found


def has_source(section: type) -> bool:
    """Whether `class_path` and `init_args` stand beside the section's own keys."""
    return any(field.name == "source" for field in fields(section))
