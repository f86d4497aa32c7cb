"""Fit a Spec's arguments to its callable's signature."""

import inspect
import re
from inspect import Parameter
from typing import Any

from .errors import ConfigError, did_you_mean, listed, quote
from .scalars import number_hint, read_scalar
from .schema import Spec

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


class Call:
    """The arguments of one call, checked as far as the signature tells."""

    def __init__(self, spec: Spec, target: Any, args: tuple[Any, ...]) -> None:
        self.args = list(args)
        self.kwargs: dict[str, Any] = {}
        self._spec = spec
        self._name = quote(spec.class_path)
        try:
            self._parameters = dict(inspect.signature(target).parameters)
        except (TypeError, ValueError):  # built-in functions have none
            self._parameters = {"kwargs": Parameter("kwargs", Parameter.VAR_KEYWORD)}
        positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._filled = [name for name, p in self._parameters.items() if p.kind in positional][: len(args)]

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
            try:
                self.kwargs[name] = _coerce(value, parameter, self._spec.arg_texts.get(name))
            except TypeError as wanted:
                raise ConfigError(place, f"{quote(name)} of {self._name} must be {wanted}") from None

    def offer(self, name: str, value: Any) -> None:
        if name in self._open() and name not in self.kwargs:
            self.kwargs[name] = value

    def missing(self) -> list[str]:
        required = (name for name in self._open() if self._parameters[name].default is Parameter.empty)
        return [name for name in required if name not in self.kwargs]

    def _open(self) -> list[str]:
        return [n for n, p in self._parameters.items() if p.kind not in _VARIADIC and n not in self._filled]


def _coerce(value: Any, parameter: Parameter, text: str | None) -> Any:
    """`"0.1"` for a float, `1e3` for an int, `no` for a str: the parameter's type settles what was meant."""
    annotated = parameter.annotation is not Parameter.empty
    # Annotations may be strings that name what only a type checker imports, so go by their words.
    words = set(re.findall(r"\w+", str(parameter.annotation))) if annotated else set()
    default = parameter.default
    if default is not Parameter.empty:
        words |= {type(item).__name__ for item in (default, *(default if type(default) is tuple else ()))}
    words -= _WRAPPERS
    if annotated and words == {"str"} and text is not None:
        return text
    if not words & _NUMBERS or words - _NUMBERS - _SEQUENCES:
        return value
    if not isinstance(value, list):
        return _number(value, words, strict=annotated)
    if annotated and not words & _SEQUENCES and "Tensor" not in str(parameter.annotation):
        raise TypeError(f"{_wanted(words)}, not a list.")
    items = [_number(item, words, strict=annotated) for item in value]
    return tuple(items) if words & {"tuple", "Tuple"} and not words & {"list", "List"} else items


def _number(value: Any, words: set[str], strict: bool) -> Any:
    if isinstance(value, str):
        read = read_scalar(value.strip())
        if isinstance(read, int | float):
            value = read
        elif strict:
            raise TypeError(f"{_wanted(words)}, not {quote(value)}.{number_hint(value)}")
    if isinstance(value, float) and "float" not in words and value.is_integer():
        return int(value)
    return value


def _wanted(words: set[str]) -> str:
    return "a number" if "float" in words else "a whole number" if "int" in words else "true or false"
