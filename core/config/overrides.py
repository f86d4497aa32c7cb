"""`KEY=VALUE` from the command line, applied to the tree by dotted path."""

import re
from dataclasses import replace

from .document import MAX_DEPTH, YamlNode, parse
from .errors import ConfigError, quote
from .scalars import read_scalar
from .schema import Place


def apply_override(root: YamlNode, override: str) -> YamlNode:
    place = Place(f"override {quote(override)}")
    key, equals, text = override.partition("=")
    path = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(path):
        raise ConfigError(place, "expected KEY=VALUE, such as `optimizer.init_args.lr=0.01`.")
    if len(path) > MAX_DEPTH:
        raise ConfigError(place, f"the key is more than {MAX_DEPTH} deep, the limit for a config.")
    return _with(root, path, _value(text.strip(), place))


def _value(text: str, place: Place) -> YamlNode:
    if not text:
        raise ConfigError(place, "the value is missing. `null` unsets a key, and `''` is empty text.")
    if text[0] in "[{\"'":
        return parse(text, lambda _: place) or YamlNode(None, place)
    # The shell has taken the quotes off, so `#`, `*` and `: ` are not syntax here.
    return YamlNode(read_scalar(text), place, text)


def _with(node: YamlNode, path: list[str], new: YamlNode) -> YamlNode:
    """A copy of `node` with `new` at `path`. Aliases share nodes, so nothing changes in place."""
    if not path:
        return new
    name, *rest = path
    index = read_scalar(name)
    if isinstance(node.value, list):
        if type(index) is not int or not 0 <= index < len(node.value):
            raise ConfigError(
                new.place, f"{quote(name)} is not a position in a list of {len(node.value)}, counted from 0."
            )
        items = list(node.value)
        items[index] = _with(items[index], rest, new)
        return replace(node, value=items)
    if isinstance(node.value, str) and name == "init_args":
        node = YamlNode({"class_path": node}, node.place)  # `model: file.py:Net` is short for this
    elif not isinstance(node.value, dict):
        node = YamlNode({}, new.place)
    key = index if type(index) is int and name not in node.value else name
    child = _with(node.value.get(key, YamlNode(None, new.place)), rest, new)
    return replace(node, value=node.value | {key: child})
