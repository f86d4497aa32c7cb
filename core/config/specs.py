"""The tree's `class_path` and `ref` mappings, as Specs and Refs."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from .document import YamlNode
from .errors import ConfigError, closest, quote
from .hydra import interpolation_hint, remarks_on
from .keys import SPEC_KEYS
from .scalars import number_hint
from .schema import Ref, Spec

_OTHER_TOOLS = {
    **dict.fromkeys(("_target_", "target", "class", "type", "name"), "class_path"),
    **dict.fromkeys(("args", "kwargs", "params", "dict_kwargs"), "init_args"),
}


def describe(node: YamlNode) -> str:
    if isinstance(node.value, dict):
        return "a mapping"
    if isinstance(node.value, list):
        return "a list"
    return quote(node.text) if node.text else "empty"


def spelling_hint(key: object) -> str:
    """A sentence to append when a key is really a slip in YAML's punctuation."""
    if not isinstance(key, str):
        return " Inside `{ }` a comma ends a value." + number_hint("0,5")
    if ":" in key or "=" in key:
        return " Write `key: value`, with a space after the colon."
    return ""


def read_spec(node: YamlNode, name: str, folder: Path) -> Spec:
    if isinstance(node.value, str):
        return Spec(_import_path(node, name), folder=folder, place=node.place)
    if not isinstance(node.value, dict):
        raise ConfigError(node.place, f"`{name}` must be a mapping with `class_path`, not {describe(node)}.")
    for key, child in node.value.items():
        if key not in SPEC_KEYS:
            meant = closest(key, SPEC_KEYS) or _OTHER_TOOLS.get(key)
            if meant and meant not in node.value:
                hint = f" Did you mean `{meant}`?"
            else:
                hint = spelling_hint(key) or f" Arguments go under `{name}.init_args`."
            raise ConfigError(child.place, f"unknown key {quote(key)} in `{name}`.{hint}")
    if "class_path" not in node.value:
        raise ConfigError(node.place, f"`{name}` needs `class_path`: a dotted name, or file.py:Name.")
    path = node.value["class_path"]
    spec = Spec(_import_path(path, f"{name}.class_path"), folder=folder, place=path.place)
    given = node.value.get("init_args")
    if given is None or given.value is None:
        return spec
    name = f"{name}.init_args"
    if isinstance(given.value, list):
        remarks = tuple(remarks_on(given, name, ""))
        return replace(spec, args=tuple(_argument(given, name, folder)), remarks=remarks)
    if not isinstance(given.value, dict):
        raise ConfigError(
            given.place,
            f"`{name}` must be a mapping or a list, not {describe(given)}."
            + (interpolation_hint(given.text) or spelling_hint(given.text)),
        )
    for key, child in given.value.items():
        if hint := spelling_hint(key):
            raise ConfigError(child.place, f"{quote(key)} is not the name of an argument.{hint}")
    children = given.value.items()
    return replace(
        spec,
        init_args={key: _argument(child, f"{name}.{key}", folder) for key, child in children},
        arg_places={key: child.place for key, child in children},
        arg_texts={key: child.text for key, child in children if isinstance(child.value, int | float)},
        remarks=tuple(each for key, child in children for each in remarks_on(child, f"{name}.{key}", key)),
    )


def read_ref(node: YamlNode, name: str, folder: Path) -> Ref:
    if isinstance(node.value, dict):
        for key, child in node.value.items():
            if key != "ref":
                raise ConfigError(
                    child.place, f"unknown key {quote(key)} in `{name}`. Write `{{ref: file.py:name}}` alone."
                )
        node = node.value.get("ref", node)
    return Ref(_import_path(node, name), folder, node.place)


def _import_path(node: YamlNode, name: str) -> str:
    text = node.value.strip() if isinstance(node.value, str) else ""
    module, colon, attribute = text.rpartition(":")
    dotted = attribute if module.endswith(".py") or not colon else f"{module}.{attribute}"
    if text.endswith(".py"):
        raise ConfigError(
            node.place, f"`{name}` names a file but nothing in it. Write {quote(text + ':Name')}."
        )
    if not all(part.isidentifier() for part in dotted.split(".")):
        hint = " Arguments go under `init_args`." if "(" in text else interpolation_hint(text)
        raise ConfigError(
            node.place, f"`{name}` must be a dotted name or file.py:Name, not {describe(node)}.{hint}"
        )
    return text


def _argument(node: YamlNode, name: str, folder: Path) -> Any:
    value = node.value
    if isinstance(value, list):
        return [_argument(item, f"{name}.{index}", folder) for index, item in enumerate(value)]
    if isinstance(value, dict):
        if any(key in value for key in SPEC_KEYS):
            return read_spec(node, name, folder)
        if value.keys() == {"ref"}:
            return read_ref(node, name, folder)
        return {key: _argument(item, f"{name}.{key}", folder) for key, item in value.items()}
    if isinstance(value, str) and value.startswith("~/"):
        return os.path.expanduser(value)
    return value
