"""A JSON Schema for the YAML file, for editors. It describes the plain spelling of each value."""

import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from .keys import DEVICE_PATTERN, IGNORED_PREFIXES, Setting, has_source, settings
from .schema import Config, Key, LossScale, Pad, Ref, Spec

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string"}
_NAME = {"type": "string", "description": "A dotted name, or file.py:Name beside this file."}
_SPEC = {
    "class_path": _NAME,
    "init_args": {
        "type": ["object", "array", "null"],
        "description": "The arguments, by name or position. `class_path` and `ref` nest here.",
    },
}


def json_schema() -> dict[str, Any]:
    root = _section(Config)
    root["properties"]["device"]["anyOf"][0]["pattern"] = f"^({DEVICE_PATTERN})$"
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "cgtop config",
        **root,
        "patternProperties": {f"^{re.escape(prefix)}".replace(r"\-", "-"): {} for prefix in IGNORED_PREFIXES},
    }


def _mapping(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _section(section: type) -> dict[str, Any]:
    known = settings(section)
    properties = {name: _setting(setting) for name, setting in known.items()}
    required = [name for name, setting in known.items() if setting.required]
    if has_source(section):
        return _mapping(_SPEC | properties, ["class_path", *required])
    return _mapping(properties, required)


def _setting(setting: Setting) -> dict[str, Any]:
    forms: list[dict[str, Any]] = []
    for kind in setting.types:
        forms += [form for form in _forms(kind, setting.key) if form not in forms]
    if not setting.required:
        forms.append({"type": "null"})
    default = {"default": setting.default} if isinstance(setting.default, int | float | str) else {}
    return {"description": setting.key.meaning, "anyOf": forms, **default}


def _forms(kind: Any, key: Key) -> list[dict[str, Any]]:
    if kind is Spec:
        return [_mapping(_SPEC, ["class_path"]), _NAME]
    if kind is Ref:
        return [_mapping({"ref": _NAME}, ["ref"]), _NAME]
    if kind is LossScale:
        return [_section(kind), {"type": "boolean"}]
    if kind is Pad:
        return [_section(kind), *_forms(int, settings(Pad)["multiple"].key)]
    if isinstance(kind, type) and is_dataclass(kind):
        return [_section(kind), _NAME] if has_source(kind) else [_section(kind)]
    if get_origin(kind) is Literal:
        return [{"enum": list(get_args(kind))}]
    if get_origin(kind) is dict:
        return [{"type": "object", "additionalProperties": _forms(get_args(kind)[1], key)[0]}]
    limits = {"minimum": key.least, "exclusiveMinimum": key.above, "maximum": key.most}
    return [{"type": _SCALARS[kind], **{name: limit for name, limit in limits.items() if limit is not None}}]
