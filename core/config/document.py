"""YAML text to a tree that remembers where each value stands, within limits on depth and size."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from .errors import ConfigError, did_you_mean, quote
from .scalars import read_scalar
from .schema import Place

MAX_DEPTH = 64
MAX_VALUES = 20_000  # an alias counts as all that it stands for

_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")}
# YAML allows tabs between tokens, but the parser does not.
_SEPARATING_TABS = re.compile(r"(?m)(?<![ \t]) *\t[ \t]*(?=#|$)|(?<=[:,]) *\t[ \t]*")


@dataclass(frozen=True)
class YamlNode:
    value: Any  # a scalar, a list of Nodes or a dict of Nodes
    place: Place  # in a mapping, the key's line
    text: str = ""  # a scalar as it was typed
    anchored: bool = False


def parse(text: str, place_of: Callable[[int], Place]) -> YamlNode | None:
    """The text's one document, or None if it has none. `place_of` names a line, counted from 1."""
    try:
        return _Composer(YAML(typ="safe", pure=True).parse(text), place_of).document()
    except MarkedYAMLError as error:
        if _stopped_at_tab(error, text) and (spaced := _SEPARATING_TABS.sub(" ", text)) != text:
            return parse(spaced, place_of)
        line, cause = _explain(error, text.split("\n"))
        raise ConfigError(place_of(line), cause) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        # Unprintable characters, escapes beyond Unicode and unknown %YAML versions carry no mark.
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise ConfigError(place_of(line), f"not valid YAML: {str(error).splitlines()[0]}.") from None


def _stopped_at_tab(error: MarkedYAMLError, text: str) -> bool:
    return error.problem_mark is not None and text.startswith("\t", error.problem_mark.index)


def _explain(error: MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    problem, context = error.problem or "", error.context or ""
    found = (error.problem_mark or error.context_mark).line + 1
    begun = error.context_mark.line + 1 if error.context_mark else found
    line = lines[min(found, len(lines)) - 1]
    if "'\\t'" in problem or "\t" in line[: len(line) - len(line.lstrip())]:
        return found, "YAML does not allow a tab here. Use spaces."
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")) or lines[begun - 1].startswith("<<<<<<<"):
        return begun, "the file has an unresolved merge conflict."
    if line.startswith("```"):
        return found, "a Markdown code fence is not YAML. Remove the ``` lines."
    if "escape" in problem or "hexdecimal" in problem:
        return found, "a backslash starts an escape inside double quotes. Use single quotes."
    if "quoted scalar" in context:
        return begun, "the quote that opens here is never closed."
    if "flow" in context:
        return begun, f"not valid YAML: {problem}. Check the commas, and that each bracket is closed."
    if "simple key" in context:
        return begun, "expected `key: value`, with a space after the colon."
    if "mapping values" in problem:
        return found, (
            "unexpected `:`. Check the indentation, and the colon and space on the line above; "
            "quote a value that contains `: `."
        )
    if "block" in context:
        return found, "this line does not fit under the lines above. Check its indentation and its quotes."
    return found, f"not valid YAML: {problem}."


class _Composer:
    """Builds the tree from parser events, so that a limit stops the parser too."""

    def __init__(self, stream: Iterator[Any], place_of: Callable[[int], Place]) -> None:
        self._stream = stream
        self._place_of = place_of
        self._anchors: dict[str, tuple[YamlNode, int, int]] = {}  # the node, its values and its height
        self._values = 0
        self._deepest = 0

    def document(self) -> YamlNode | None:
        root = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, 0)
                if node.value is not None and root is not None:
                    raise ConfigError(node.place, "a second YAML document starts here. Remove the `---`.")
                root = root if node.value is None else node
        return root

    def _node(self, event: Any, depth: int) -> YamlNode:
        place = self._place_of(event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, place, depth)
        values_before, deepest_before = self._values, self._deepest
        self._deepest = depth
        self._count(1, depth, place)
        tag = event.tag
        if tag is not None and tag not in _TAGS:
            raise ConfigError(
                place,
                f"the tag {quote(tag.replace(_STANDARD, '!!'))} is not supported. "
                "Name an object with `class_path` or `ref`.",
            )
        if isinstance(event, events.ScalarEvent):
            is_text = tag == _STANDARD + "str" if tag else bool(event.style)
            node = YamlNode(event.value if is_text else read_scalar(event.value), place, event.value)
        elif isinstance(event, events.SequenceStartEvent):
            node = YamlNode([self._node(item, depth + 1) for item in self._children()], place)
        else:
            node = YamlNode(self._mapping(depth + 1), place)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values_before, self._deepest - depth
            node = replace(node, anchored=True)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _alias(self, name: str, place: Place, depth: int) -> YamlNode:
        if name not in self._anchors:
            raise ConfigError(
                place,
                f"{quote('*' + name)} needs a finished {quote('&' + name)} above it."
                + (did_you_mean(name, self._anchors) or " If it is text, quote it."),
            )
        node, values, height = self._anchors[name]
        self._count(values, depth + height, place)
        return node

    def _count(self, values: int, depth: int, place: Place) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise ConfigError(place, f"values nest more than {MAX_DEPTH} deep, the limit for a config.")
        if self._values > MAX_VALUES:
            raise ConfigError(
                place, f"more than {MAX_VALUES:,} values with aliases expanded, the limit for a config."
            )

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[Any, YamlNode]:
        own: dict[Any, YamlNode] = {}
        merged: dict[Any, YamlNode] = {}
        for event in self._children():
            key = self._node(event, depth)
            if isinstance(key.value, list | dict):
                raise ConfigError(
                    key.place, "a key must be a word or a number. Is `{{ }}` left from a template?"
                )
            value = replace(self._node(next(self._stream), depth), place=key.place)
            # `on`, `no` and `null` are ordinary names for a key.
            name = key.value if type(key.value) in (int, float) else key.text
            if name == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise ConfigError(key.place, "`<<` merges a mapping, such as `<<: *defaults`.")
                    merged = source.value | merged
            elif name in own:
                first = f" (first on line {own[name].place.line})" if key.place.line else ""
                raise ConfigError(key.place, f"duplicate key {quote(name)}{first}. Remove one.")
            else:
                own[name] = value
        return merged | own
