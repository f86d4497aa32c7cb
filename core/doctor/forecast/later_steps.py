"""Works out at which later steps a changing host value might make the step do something else.

A changing number is swapped for one that knows its value at every later step, and passes that on through
arithmetic. Wherever the code compares or rounds it, a question is logged, whose answer can be computed
for any step without running the model. The steps at which answers change are the ones worth a probe.
"""

import copy
import math
import operator
import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...purity.places import author_of_file

HORIZON = 10**9  # steps
MOST_GROWTH = 100_000  # items that are really added to a growing list
_DENSE = 128  # the first steps are all tried; later ones are bisected
_MOST_QUESTIONS = 500

Trend = Callable[[int], Any]  # the value that many steps from now


class AskedQuestion(NamedTuple):
    place: tuple[CodeType, int]
    answer: Trend


class AskedQuestions(list[AskedQuestion]):
    def __init__(self, keys: Sequence[int] = ()) -> None:
        super().__init__()
        self.keys = keys  # whole numbers that the step's dicts and sets hold


class Tracked:
    at: Trend
    questions: AskedQuestions

    def ask(self, answer: Trend, frame: FrameType) -> None:
        if len(self.questions) < _MOST_QUESTIONS and author_of_file(frame.f_code.co_filename) != "cgtop":
            self.questions.append(AskedQuestion((frame.f_code, frame.f_lasti), answer))

    def __bool__(self) -> bool:
        self.ask(lambda steps: _side(self.at(steps), 0), sys._getframe(1))
        return bool(plain(self))

    def __hash__(self) -> int:
        frame = sys._getframe(1)
        groups = [c if isinstance(c, (tuple, frozenset)) else (c,) for c in frame.f_code.co_consts]
        keys = [*self.questions.keys, *(key for group in groups for key in group if type(key) is int)]
        self.ask(lambda steps: sum(_side(self.at(steps), key) for key in keys), frame)
        return hash(plain(self))


class _Int(Tracked, int):
    pass


class _Float(Tracked, float):
    pass


def track(value: Any, at: Trend, questions: AskedQuestions) -> Any:
    if type(value) not in (int, float):
        return value
    tracked = _Int(value) if type(value) is int else _Float(value)
    tracked.at, tracked.questions = at, questions
    return tracked


def plain(value: Any) -> Any:
    if type(value) is _Int:
        return int.__add__(value, 0)
    return float.__add__(value, 0.0) if type(value) is _Float else value


def _side(one: Any, other: Any) -> int:
    return int(one > other) - int(one < other)


def _trend_of(value: Any) -> Trend:
    return value.at if isinstance(value, Tracked) else lambda steps: value


def _arithmetic(compute: Callable[[Any, Any], Any], swapped: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        first, second = _trend_of(left), _trend_of(right)
        if compute in (operator.floordiv, operator.mod, divmod):
            self.ask(lambda steps: first(steps) // second(steps), sys._getframe(1))

        def at(steps: int) -> Any:
            base = first(steps)  # a whole power could take for ever, where a float overflows at once
            return compute(float(base) if compute is operator.pow else base, second(steps))

        return track(compute(plain(left), plain(right)), at, self.questions)

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        second = _trend_of(other)
        self.ask(lambda steps: _side(self.at(steps), second(steps)), sys._getframe(1))
        return compare(plain(self), plain(other))

    return method


def _unary(compute: Callable[..., Any], rounds: bool) -> Callable[..., Any]:
    def method(self: Any, *digits: Any) -> Any:
        def at(steps: int) -> Any:
            return compute(self.at(steps), *digits)

        if rounds:
            self.ask(at, sys._getframe(1))
        value = compute(plain(self), *digits)
        return value if compute is int else track(value, at, self.questions)  # int() must give a true int

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod", "and_", "rshift"):
    setattr(Tracked, f"__{_name.rstrip('_')}__", _arithmetic(getattr(operator, _name, divmod), swapped=False))
    setattr(Tracked, f"__r{_name.rstrip('_')}__", _arithmetic(getattr(operator, _name, divmod), swapped=True))
for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Tracked, f"__{_name}__", _comparison(getattr(operator, _name)))
for _compute in (operator.neg, abs, int, round, math.floor, math.ceil, math.trunc):
    setattr(Tracked, f"__{_compute.__name__}__", _unary(_compute, rounds=_compute not in (operator.neg, abs)))


def first_change(answer: Trend) -> int | None:
    """The first step found at which the answer is not today's."""

    def ask(steps: int) -> Any:
        try:
            return answer(steps)
        except Exception:  # an overflow, or an iterator's end, is an answer of its own
            return None

    now, same, steps = ask(0), 0, 1
    while ask(steps) == now:
        same, steps = steps, steps + 1 if steps < _DENSE else steps * 5 // 4
        if steps > HORIZON:
            return None
    while steps - same > 1:
        middle = (same + steps) // 2
        same, steps = (middle, steps) if ask(middle) == now else (same, middle)
    return steps


def trend(values: Sequence[Any]) -> Trend | None:
    """Continues the values of consecutive steps: numbers, arrays, records of them, and growing sequences."""
    first, second = values[:2]
    if type(first) is not type(second) and {type(first), type(second)} != {int, float}:
        return None
    if isinstance(first, (list, deque, tuple, str)) and len(first) != len(second):
        items = _list_trend(list(first), list(second))
        rebuild: Any = "".join if isinstance(first, str) else tuple if isinstance(first, tuple) else list
        return lambda steps: rebuild(items(steps))
    if isinstance(first, (list, tuple, dict)):
        return _record_trend(first, second)
    if isinstance(first, (Tensor, np.ndarray)):
        if first.shape != second.shape or "bool" in str(first.dtype) or first.dtype == object:
            return None
    elif isinstance(first, bool) or not isinstance(first, (int, float, np.number)):
        return None
    step = second - first
    if isinstance(second, float) and step and len(values) > 2 and isinstance(values[2], float):
        ratio = (values[2] - second) / step
        if ratio > 0 and abs(ratio - 1) > 1e-9:  # a decay, or a moving average
            return lambda steps: first + step * (ratio**steps - 1) / (ratio - 1)
    return lambda steps: first + step * steps


def _record_trend(first: Any, second: Any) -> Trend | None:
    keys = first.keys() if isinstance(first, dict) else range(len(first))
    if isinstance(first, dict) and keys != second.keys():
        return None
    numbers = (key for key in keys if type(first[key]) in (int, float) and first[key] != second[key])
    fields = {key: future for key in numbers if (future := trend((first[key], second[key]))) is not None}

    def at(steps: int) -> Any:
        record = copy.copy(first) if isinstance(first, dict) else list(first)
        for key, future in fields.items():
            record[key] = future(steps)
        return getattr(type(first), "_make", tuple)(record) if isinstance(first, tuple) else record

    return at if fields else None


def _list_trend(first: list[Any], second: list[Any]) -> Trend:
    if added := second[len(first) :]:
        return lambda steps: first + added * min(steps, MOST_GROWTH // len(added))
    taken = len(first) - len(second)
    if all(map(operator.is_, first, second)) and not all(map(operator.is_, first[taken:], second)):
        return lambda steps: first[: max(len(first) - taken * steps, 0)]
    return lambda steps: first[taken * steps :]
