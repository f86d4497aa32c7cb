"""Stand-ins for the numbers that a loop changes between calls. They note what a step asks of them."""

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from ..graphs._torch import tree_map_only
from ..purity.places import Site, frames_inside, site_of

Formula = Callable[[], Any]  # a value, from the loop's numbers as they are when it is called


def unforeseeable() -> NoReturn:
    """The formula of a number that cannot be worked out before the call."""
    raise ArithmeticError


class Question(NamedTuple):
    formula: Formula
    answer: Any
    label: str
    site: Site
    whole: bool  # the step took the value itself, and did not only test it


class Questions(list[Question]):
    """Code in files under `trusted` may ask anything: its driver has allowed for that."""

    def __init__(self, trusted: tuple[str, ...]) -> None:
        super().__init__()
        self._trusted = trusted

    def note(self, formula: Formula, answer: Any, label: str, whole: bool) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename == __file__:
            frame = frame.f_back
        if frame is None or not frame.f_code.co_filename.startswith(self._trusted):
            site = site_of([(one, one.f_lineno) for one in frames_inside(frame)], {})
            self.append(Question(formula, answer, label, site, whole))


class Spy:
    """No subclass of int or float, since compiled code would read those without a sign."""

    __slots__ = ("formula", "label", "questions", "value")

    def __init__(self, value: Any, formula: Formula, label: str, questions: Questions) -> None:
        self.value, self.formula, self.label, self.questions = value, formula, label, questions

    def reveal(self) -> Any:
        self.questions.note(self.formula, self.value, self.label, whole=True)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.reveal(), name)

    def __bool__(self) -> bool:
        self.questions.note(lambda: bool(self.formula()), bool(self.value), self.label, whole=False)
        return bool(self.value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Spy, Spy.reveal, (args, kwargs or {}))
        return func(*args, **kwargs)


def _binary(compute: Callable[[Any, Any], Any], *, swapped: bool = False, tests: bool = False) -> Any:
    apply = (lambda one, other: compute(other, one)) if swapped else compute

    def method(self: Spy, other: Any) -> Any:
        if type(other) is Spy:
            value, second = apply(self.value, other.value), other.formula
        elif other is None or isinstance(other, int | float):
            value, second = apply(self.value, other), lambda: other
        else:
            return apply(self.reveal(), other)

        def formula() -> Any:
            return apply(self.formula(), second())

        if not tests:
            return Spy(value, formula, self.label, self.questions)
        self.questions.note(formula, value, self.label, whole=False)
        return value

    return method


def _derived(compute: Callable[..., Any]) -> Any:
    def method(self: Spy, *rest: Any) -> Spy:
        value = compute(self.value, *rest)
        return Spy(value, lambda: compute(self.formula(), *rest), self.label, self.questions)

    return method


def _revealing(compute: Callable[..., Any]) -> Any:
    return lambda self, *rest: compute(self.reveal(), *rest)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    setattr(Spy, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Spy, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), swapped=True))
for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Spy, f"__{_name}__", _binary(getattr(operator, _name), tests=True))
for _compute in (operator.neg, operator.pos, abs, round, math.floor, math.ceil):
    setattr(Spy, f"__{_compute.__name__}__", _derived(_compute))
for _convert in (int, float, operator.index, math.trunc, divmod, hash, format, str, repr):
    setattr(Spy, f"__{_convert.__name__}__", _revealing(_convert))
