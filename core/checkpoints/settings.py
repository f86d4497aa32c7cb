"""The settings that decide what a run learns, as text, so that a resumed run can name those that changed."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..config.schema import Config, Ref, Spec

Settings = dict[str, str]  # by dotted key

_KEYS = ("model", "loss", "step", "seed", "precision", "loss_scale", "accumulate", "clip_grad_norm", "float8")
_DATA_KEYS = ("batch_size", "shuffle", "collate_fn", "drop_last", "pad")
_ARGUMENTS = ".init_args"


def of_config(config: Config) -> Settings:
    values = {key: getattr(config, key) for key in _KEYS} | {"data": config.data.source}
    return described(values | {f"data.{key}": getattr(config.data, key) for key in _DATA_KEYS})


def described(values: Mapping[str, Any]) -> Settings:
    return dict(each for key, value in values.items() for each in _flat(key, value))


def name_of(thing: object) -> str | None:
    """Of a function or an object's class. Its `repr` may hold an address, which differs in each process."""
    return None if thing is None else getattr(thing, "__name__", type(thing).__name__)


def changes(old: Settings, new: Settings) -> list[str]:
    found: dict[str, str] = {}
    for key in sorted(old.keys() | new.keys()):
        if not (key in old and key in new) and _ARGUMENTS not in key:
            continue  # another version of cgtop records other keys
        before, now = old.get(key, "unset"), new.get(key, "unset")
        if before != now and not any(key.startswith(owner + _ARGUMENTS) for owner in found):
            found[key] = f"`{key}` changed from {before} to {now}"
    return list(found.values())


def _flat(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Spec):
        yield key, value.class_path
        yield from _flat(key + _ARGUMENTS, dict(enumerate(value.args)) | value.init_args)
    elif isinstance(value, dict | list | tuple):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{key}.{name}", each)
    elif isinstance(value, Ref):
        yield key, value.ref
    elif isinstance(value, set):
        yield key, str(sorted(map(str, value)))
    else:
        yield key, "unset" if value is None else str(value)
