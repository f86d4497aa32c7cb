"""A Config as the mapping that would load as it: overrides applied, and every default written out."""

from dataclasses import is_dataclass
from typing import Any

from .keys import has_source, settings
from .schema import Config, Ref, Spec


def resolved(config: Config) -> dict[str, Any]:
    written = _section(config)
    return written | {"loss_scale": written["loss_scale"] or False}  # null would be on, for fp16


def _section(section: Any) -> dict[str, Any]:
    kind: type = type(section)
    written = _value(section.source) if has_source(kind) else {}
    for name, setting in settings(kind).items():
        value = getattr(section, name)
        written[name] = value.ref if value and setting.types == (Ref,) else _value(value)
    return written


def _value(value: Any) -> Any:
    match value:
        case Spec():
            return {"class_path": value.class_path, "init_args": _value(value.args or value.init_args)}
        case Ref():
            return {"ref": value.ref}
        case dict():
            return {key: _value(each) for key, each in value.items()}
        case list() | tuple():
            return [_value(each) for each in value]
    return _section(value) if is_dataclass(value) else value
