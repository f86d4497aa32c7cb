"""Chooses the later steps that are worth a probe."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...purity.inventory import Inventory
from .later_steps import AskedQuestions, first_change

# Arithmetic that a tracked number cannot follow is caught by looking at distant steps, and around a count
# that most periods divide.
DISTANT = (30, 300, 3_000, 30_000)
_ROUND_COUNT = 2**7 * 3**2 * 5**4 * 7
_MOST_EXACT = 24
_FOLLOW_UPS = 3  # for one place in the code
_MOST_KEYS = 32


class Candidate(NamedTuple):
    steps: int  # from now
    exact: bool  # an answer changes at just this step
    questions: AskedQuestions  # for the probe to fill; they lead to further candidates


def candidates(inventory: Inventory, histories: Iterable[Sequence[Any]]) -> Iterator[Candidate]:
    """`histories` are the changing variables' values on consecutive steps."""
    keys = _keys(inventory)
    queue, tried, uses = [0], set[int](), Counter[object]()
    while queue and len(tried) < _MOST_EXACT:
        steps = heapq.heappop(queue)
        tried.add(steps)
        yield Candidate(steps, True, questions := AskedQuestions(keys))
        for place, answer in questions:
            change = first_change(answer) if uses[place] < _FOLLOW_UPS + len(keys) else None
            if change is not None and steps + change not in queue:
                uses[place] += 1
                heapq.heappush(queue, steps + change)
    for steps in sorted({*DISTANT, *_round_steps(histories)} - tried):
        yield Candidate(steps, False, AskedQuestions())


def _round_steps(histories: Iterable[Sequence[Any]]) -> list[int]:
    for values in histories:
        if all(getattr(one, "ndim", 0) == 0 and hasattr(one, "__float__") for one in values[:2]):
            first, step = float(values[0]), float(values[1]) - float(values[0])
            if step >= 1 and step.is_integer() and first < _ROUND_COUNT:
                return [int(_ROUND_COUNT - first / step) + offset for offset in (-1, 0)]
    return [_ROUND_COUNT]


def _keys(inventory: Inventory) -> list[int]:
    """Whole numbers in small dicts and sets, such as a schedule's milestones."""
    containers = (table.container for table in inventory.tables if not table.library)
    small = (one for one in containers if type(one) in (dict, set) and len(one) <= _MOST_KEYS)
    return sorted({key for one in small for key in one if type(key) is int})[:_MOST_KEYS]
