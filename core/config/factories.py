"""Parameters that want something to call later, as LightningCLI's `OptimizerCallable` does."""

import re
from collections.abc import Callable
from inspect import Parameter, isroutine
from typing import Any

# Annotations may be strings that name what only a type checker imports, so go by their text.
_CALLABLE = re.compile(r"Callable\b|\b[tT]ype\[|\bpartial\b")
_RESULT = re.compile(r"Callable\[(?:\[.*\]|\.\.\.), (?:\w+\.)*(\w+)\]|\b[tT]ype\[(?:\w+\.)*(\w+)\]")
_OBJECT = re.compile(r"\b(Module|Optimizer|LRScheduler)\b")
_MAPPING = re.compile(r"(?i)dict|mapping|config")
_SUPPLIED_LATER = ("params", "optimizer")


class Wanted:
    """What a parameter's annotation, or else its default, says of its value."""

    def __init__(self, parameter: Parameter | None = None) -> None:
        """Without `parameter`, the value is for cgtop itself or for a position."""
        self._parameter, self._text = parameter, ""
        default = None if parameter is None or parameter.default is Parameter.empty else parameter.default
        if parameter is not None and parameter.annotation not in (Parameter.empty, Any, "Any"):
            self._text = str(parameter.annotation)
        self._class_by_default = not self._text and isinstance(default, type)
        self._callable = bool(_CALLABLE.search(self._text)) or isinstance(default, type) or isroutine(default)

    @property
    def takes_names(self) -> bool:
        """Whether a dotted name must stand for the object, since text would not do."""
        return bool(_CALLABLE.search(self._text)) and not re.search(r"\bstr\b", self._text)

    @property
    def refuses_mappings(self) -> bool:
        return (self._callable or bool(_OBJECT.search(self._text))) and not _MAPPING.search(self._text)

    def is_factory(self, target: Callable[..., Any], missing: list[str]) -> bool:
        """Whether to bind `target`'s arguments and leave the call, and those `missing`, to the receiver."""
        if not self._callable:
            undeclared = self._parameter is not None and not self._text
            return undeclared and bool(missing) and missing[0] in _SUPPLIED_LATER
        if not isinstance(target, type):
            return bool(missing)
        if self._class_by_default or not any("__call__" in vars(kind) for kind in target.__mro__):
            return True
        # A module, for one, is callable itself. What the call is to give says which of the two is meant.
        results = {"".join(names) for names in _RESULT.findall(self._text)} - {"Any"}
        return any(kind.__name__ in results for kind in target.__mro__) if results else bool(missing)
