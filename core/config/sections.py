"""The tree to the schema's classes, checking each key, type and range."""

import math
import os
from collections.abc import Iterator
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from .document import YamlNode
from .errors import ConfigError, closest, did_you_mean, listed, quote
from .hydra import interpolation_hint
from .keys import SPEC_KEYS, Setting, has_source, settings
from .scalars import number_hint, read_scalar
from .schema import Config, Key, Pad, Place, Ref, Spec
from .specs import describe, read_ref, read_spec, spelling_hint

Section = TypeVar("Section")

LARGEST_INTEGER = 2**63 - 1

# Spellings from torch and Lightning that mean exactly one of ours.
_SAME_CHOICE = {
    **dict.fromkeys(("32", "32-true", "float32"), "fp32"),
    **dict.fromkeys(("16", "16-mixed", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16-mixed", "bfloat16"), "bf16"),
    "fsdp2": "fsdp",
}
_SAME_KEY = {
    **dict.fromkeys(("lr", "learning_rate"), "optimizer.init_args.lr"),
    **dict.fromkeys(("dataset", "dataloader", "train_data"), "data"),
    **dict.fromkeys(("validation", "val", "eval"), "validate"),
    **dict.fromkeys(("gradient_clip_val", "max_grad_norm", "grad_clip"), "clip_grad_norm"),
    **dict.fromkeys(("accumulate_grad_batches", "gradient_accumulation_steps"), "accumulate"),
    "max_steps": "steps",
    "max_epochs": "epochs",
    "criterion": "loss",
    "seed_everything": "seed",
    "accelerator": "device",
    "strategy": "parallel",
    "dtype": "precision",
}
_NO_MATCH = object()


class SectionReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.places: dict[str, Place] = {}

    def read(self, section: type[Section], node: YamlNode, name: str = "", **values: Any) -> Section:
        known = settings(section)  # type: ignore[arg-type]
        entries = self._entries(section, node, name)
        prefix = f"{name}." if name else ""
        others = {key: child for key, child in entries.items() if key not in known}
        for key, other in others.items():
            if not has_source(section) or key in settings(Config) or closest(key, known):
                raise _unknown_key(key, other.place, section, name)
        if has_source(section):
            values["source"] = read_spec(YamlNode(others, node.place), name, self._folder)
        for key, setting in known.items():
            child = entries.get(key)
            if child is not None and child.value is not None:
                self.places[prefix + key] = child.place
                values[key] = self._value(setting, child, prefix + key)
            elif setting.required:
                place = child.place if child else node.place
                raise ConfigError(place, f"`{prefix}{key}` is missing. {setting.key.meaning}")
        return section(**values)

    def _entries(self, section: type, node: YamlNode, name: str) -> dict[Any, YamlNode]:
        if isinstance(node.value, dict):
            return node.value
        if has_source(section) and isinstance(node.value, str):
            return {"class_path": node}
        if section is Pad and type(_scalar(node)) in (int, float):
            return {"multiple": node}
        hint = interpolation_hint(node.text)
        keys = listed((*SPEC_KEYS,) if has_source(section) else settings(section), "or")
        raise ConfigError(node.place, f"`{name}` must be a mapping with {keys}, not {describe(node)}.{hint}")

    def _value(self, setting: Setting, node: YamlNode, name: str) -> Any:
        types = setting.types
        if Ref in types:
            is_spec = Spec in types and isinstance(node.value, dict) and "ref" not in node.value
            named = read_spec(node, name, self._folder) if is_spec else read_ref(node, name, self._folder)
            return replace(named, gives_function=True)
        if Spec in types:
            return read_spec(node, name, self._folder)
        if isinstance(types[0], type) and is_dataclass(types[0]):
            return self.read(types[0], node, name)
        for kind in types:
            if (value := self._convert(kind, setting.key, node, name)) is not _NO_MATCH:
                return value
        choices = [choice for kind in types if get_origin(kind) is Literal for choice in get_args(kind)]
        hint = interpolation_hint(node.text) or did_you_mean(node.text, choices) or number_hint(node.text)
        wanted = " or ".join(map(_wanted, types))
        raise ConfigError(node.place, f"`{name}` must be {wanted}, not {describe(node)}.{hint}")

    def _convert(self, kind: Any, key: Key, node: YamlNode, name: str) -> Any:
        if get_origin(kind) is dict:
            if not isinstance(node.value, dict):
                return _NO_MATCH
            each = Setting(key, get_args(kind)[1:], None)
            return {str(k): self._value(each, child, f"{name}.{k}") for k, child in node.value.items()}
        if isinstance(node.value, list | dict):
            return _NO_MATCH
        if get_origin(kind) is Literal:
            word = node.text.strip().lower()
            word = _SAME_CHOICE.get(word, word)
            return word if word in get_args(kind) else _NO_MATCH
        if kind is str:
            return node.text.strip()
        if kind is Path:
            is_path = node.text and "\0" not in node.text and not interpolation_hint(node.text)
            return self._path(node) if is_path else _NO_MATCH
        value = _scalar(node)
        if kind is bool:
            return bool(value) if value in (0, 1) else _NO_MATCH
        if type(value) not in (int, float) or not math.isfinite(value) or (kind is int and value % 1):
            return _NO_MATCH
        if kind is int and key.most is None:
            key = replace(key, most=LARGEST_INTEGER)
        _check_range(value, key, node, name)
        return kind(value)

    def _path(self, node: YamlNode) -> Path:
        """Beside the config, but where the shell stands for an override or when only that exists."""
        path = Path(os.path.expanduser(node.text))
        beside = self._folder / path
        typed_here = not node.place.line or (not os.path.exists(beside) and os.path.exists(path))
        return path.absolute() if typed_here else beside


def _scalar(node: YamlNode) -> Any:
    """The value, with quotes round a number or a boolean ignored."""
    return read_scalar(node.value.strip()) if isinstance(node.value, str) else node.value


def _wanted(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return listed(get_args(kind), "or")
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
    return names.get(kind, "a mapping")


def _check_range(value: float, key: Key, node: YamlNode, name: str) -> None:
    if key.least is not None and value < key.least:
        wanted, limit = "at least", key.least
    elif key.above is not None and value <= key.above:
        wanted, limit = "above", key.above
    elif key.most is not None and value > key.most:
        wanted, limit = "at most", key.most
    else:
        return
    shown = f"{limit:,}" if isinstance(limit, int) else f"{limit:.3g}"
    raise ConfigError(node.place, f"`{name}` must be {wanted} {shown}, not {describe(node)}. {key.meaning}")


def _dotted_keys(section: type = Config, prefix: str = "") -> Iterator[str]:
    for name, setting in settings(section).items():
        yield prefix + name
        if is_dataclass(inner := setting.types[0]):
            yield from _dotted_keys(inner, f"{prefix}{name}.")  # type: ignore[arg-type]


def _unknown_key(key: object, place: Place, section: type, name: str) -> ConfigError:
    elsewhere = [dotted for dotted in _dotted_keys() if dotted.rpartition(".")[2] == key]
    if section is Config and key in _SAME_KEY:
        hint = f" Did you mean `{_SAME_KEY[str(key)]}`?"
    elif elsewhere:
        home = min(elsewhere, key=len).rpartition(".")[0]
        hint = f" It belongs under `{home}`." if home else " It belongs at the top level, not indented."
    elif key in SPEC_KEYS and section is Config:
        hint = " Indent it under `model`, `data` or another section."
    elif str(key) in _dotted_keys():
        hint = " Dotted keys are for the command line; in the file, nest them."
    else:
        known = settings(section)
        hint = spelling_hint(key) or did_you_mean(key, known) or f" The keys are {listed(known)}."
    return ConfigError(place, f"unknown key {quote(key)}{f' in `{name}`' if name else ''}.{hint}")
