"""Recorded configs as dotted keys, and the keys in which several runs differ."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_PLUMBING = ("init_args", "class_path", "ref")


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, as an override spells it. A list of plain values stays one value."""
    flat: dict[str, Any] = {}

    def walk(prefix: str, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            if isinstance(value, dict) and value:
                walk(f"{prefix}{key}.", value.items())
            elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
                walk(f"{prefix}{key}.", enumerate(value))
            else:
                flat[f"{prefix}{key}"] = value

    walk("", config.items())
    return flat


def differing_settings(configs: Sequence[Mapping[str, Any] | None]) -> dict[str, list[Any]]:
    """Each config's value, or None, for the keys on which they disagree; the most varied key first.

    A run that recorded no config is None here, and disagrees with nobody.
    """
    return differing_flat([None if config is None else flattened(config) for config in configs])


def differing_flat(flats: Sequence[Mapping[str, Any] | None]) -> dict[str, list[Any]]:
    """The same, for configs that are `flattened` already."""
    known = [flat for flat in flats if flat is not None]
    keys = dict.fromkeys(key for flat in known for key in flat)
    variety = {key: len({_comparable(flat.get(key)) for flat in known}) for key in keys}
    varied = sorted((key for key in keys if variety[key] > 1), key=lambda key: -variety[key])
    return {key: [flat.get(key) if flat else None for flat in flats] for key in varied}


def _comparable(value: Any) -> Any:
    """1 is 1.0 but not True, and NaN is NaN."""
    if (kind := type(value)) is list:
        return tuple(map(_comparable, value))
    return (None, repr(value)) if kind is bool or kind is dict or value != value else value


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """`lr` for `optimizer.init_args.lr`: the shortest ending that tells each key from the others."""
    parts = {key: [part for part in key.split(".") if part not in _PLUMBING] or [key] for key in keys}
    endings = {key: [".".join(each[-n:]) for n in range(1, len(each) + 1)] for key, each in parts.items()}
    uses = Counter(ending for each in endings.values() for ending in each)

    def shortest(key: str) -> str:
        unique = (each for each in endings[key] if uses[each] == 1 and not each[:1].isdigit())
        return next(unique, endings[key][-1] if uses[endings[key][-1]] == 1 or "." not in key else key)

    return {key: shortest(key) for key in endings}


def value_text(value: Any) -> str:
    """As it would be typed in an override. It may hold control characters."""
    if isinstance(value, float):
        return re.sub(r"e([-+])0", r"e\1", repr(value))
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    return value if isinstance(value, str) and value else json.dumps(value)


def setting_text(key: str, value: Any) -> str:
    """`value_text`, with a class named without its module."""
    named = isinstance(value, str) and key.endswith(".class_path")
    return re.split("[.:]", value)[-1] if named else value_text(value)


def labels(configs: Sequence[Mapping[str, Any] | None]) -> list[str]:
    """`lr=0.1 seed=2` for each config: only what differs. They may hold control characters."""
    differing = differing_settings(configs)
    names = short_keys(differing)
    return [
        " ".join(
            f"{names[key]}={setting_text(key, values[index])}"
            for key, values in differing.items()
            if values[index] is not None
        )
        for index in range(len(configs))
    ]
