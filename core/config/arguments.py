"""Fit a Spec's arguments to its callable's signature."""

import re
from inspect import Parameter
from typing import Any

from .errors import ConfigError, did_you_mean, listed, quote
from .factories import Wanted
from .hydra import interpolation_hint
from .parameters import parameters_of
from .scalars import number_hint, read_scalar
from .schema import Place, Spec

_NUMBERS = {"int", "float", "bool"}
_WRAPPERS = {
    "typing",
    "collections",
    "abc",
    "class",
    "torch",
    "Tensor",
    "Optional",
    "Union",
    "None",
    "NoneType",
}
_SEQUENCES = {"tuple", "Tuple", "list", "List", "Sequence"}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class CheckedArguments:
    """The arguments of one call, checked as far as the signature tells."""

    def __init__(self, spec: Spec, target: Any, args: tuple[Any, ...]) -> None:
        self.args = list(args)
        self.kwargs: dict[str, Any] = {}
        # Annotations are often too narrow, so this is only raised if the call then fails on a type.
        self.suspect: ConfigError | None = None
        self._spec = spec
        self._name = quote(spec.class_path)
        try:
            self._parameters = dict(parameters_of(target))
        except (TypeError, ValueError):  # built-in functions have none
            self._parameters = {"kwargs": Parameter("kwargs", Parameter.VAR_KEYWORD)}
        positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._filled = [name for name, p in self._parameters.items() if p.kind in positional][: len(args)]

    def wanted(self, name: str) -> Wanted:
        return Wanted(self._parameters.get(name, Parameter("kwargs", Parameter.VAR_KEYWORD)))

    def add(self, name: str, value: Any) -> None:
        place = self._spec.arg_places.get(name, self._spec.place)
        parameter = self._parameters.get(name)
        if name in self._filled:
            raise ConfigError(place, f"cgtop passes {quote(name)} to {self._name} itself. Remove it.")
        if parameter is None and all(p.kind != Parameter.VAR_KEYWORD for p in self._parameters.values()):
            known = self._open()
            hint = did_you_mean(name, known) or f" It takes {listed(known) if known else 'none'}."
            raise ConfigError(place, f"{self._name} has no argument {quote(name)}.{hint}")
        if parameter is None or parameter.kind == Parameter.VAR_KEYWORD:
            self.kwargs[name] = value
        elif parameter.kind == Parameter.VAR_POSITIONAL:
            self.args += value if isinstance(value, list) else [value]
        else:
            self.kwargs[name] = self._fit(parameter, value, place)

    def _fit(self, parameter: Parameter, value: Any, place: Place) -> Any:
        """The type settles what was meant: `no` is text to a `str`, `"3"` a number to an `int`."""
        words = _type_words(parameter)
        annotated = parameter.annotation is not Parameter.empty
        if annotated and words == {"str"}:
            return self._spec.arg_texts.get(parameter.name, value)
        if not _is_numeric(words):
            return value
        value = _coerce(value, words)
        must_be = f"{quote(parameter.name)} of {self._name} must be {_wanted(words)}"
        for item in value if isinstance(value, list | tuple) else [value]:
            if annotated and isinstance(item, str):
                hint = interpolation_hint(item) or number_hint(item)
                raise ConfigError(place, f"{must_be}, not {quote(item)}.{hint}")
        if isinstance(value, float) and "float" not in words:
            self.suspect = ConfigError(place, f"{must_be}, not {quote(value)}.")
        elif isinstance(value, list) and not words & _SEQUENCES:
            self.suspect = ConfigError(place, f"{must_be}, not a list.")
        return value

    def offer(self, name: str, value: Any) -> None:
        if name in self._open() and name not in self.kwargs:
            self.kwargs[name] = value

    def missing(self) -> list[str]:
        required = (name for name in self._open() if self._parameters[name].default is Parameter.empty)
        return [name for name in required if name not in self.kwargs]

    def _open(self) -> list[str]:
        return [n for n, p in self._parameters.items() if p.kind not in _VARIADIC and n not in self._filled]


def _type_words(parameter: Parameter) -> set[str]:
    """Annotations may be strings that name what only a type checker imports, so go by their words."""
    annotated = parameter.annotation is not Parameter.empty
    words = set(re.findall(r"\w+", str(parameter.annotation))) if annotated else set()
    if (default := parameter.default) is not Parameter.empty:
        words |= {type(item).__name__ for item in (default, *(default if type(default) is tuple else ()))}
    return words - _WRAPPERS


def _is_numeric(words: set[str]) -> bool:
    return bool(words & _NUMBERS) and words <= _NUMBERS | _SEQUENCES


def _coerce(value: Any, words: set[str]) -> Any:
    """`"0.1"` for a float, `1e3` for an int, a list for a tuple."""
    if isinstance(value, list):
        items = [_coerce(item, words) for item in value]
        return tuple(items) if words & {"tuple", "Tuple"} and not words & {"list", "List"} else items
    if isinstance(value, str) and isinstance(read := read_scalar(value.strip()), int | float):
        value = read
    if isinstance(value, float) and "float" not in words and value.is_integer():
        return int(value)
    return value


def _wanted(words: set[str]) -> str:
    return "a number" if "float" in words else "a whole number" if "int" in words else "true or false"
