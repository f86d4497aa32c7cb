"""From a look at one step to the module at fault."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .look import CodeLine, GradientStep, Look, ModuleCall
from .values import HALF_MAX, Extent

_NEAR = 4  # times below fp16's limit
_AMPLIFIES, _AMPLIFIES_MUCH = 16, 256


@dataclass(frozen=True)
class Culprit:
    phase: Literal["forward", "backward", "gradient"]
    call: ModuleCall
    given: Extent | None  # the largest of each
    made: Extent
    line: CodeLine | None = None  # in its own code
    op: str = ""
    weight: Tensor | None = None  # whose gradient it is
    bad_state: tuple[str, Extent] | None = None  # a parameter or buffer that is to blame
    handed_to: ModuleCall | None = None  # a part of it, that was the first to get the value
    outside: bool = False  # the value reached it from outside any module
    predicted: bool = False  # this step was finite, but only just, or only at a lower loss scale
    source: ModuleCall | None = None  # where the values that it was given grew so large
    others: int = 0  # further weights whose gradients overflow


def _largest(extents: Iterable[Extent]) -> Extent | None:
    """Masks hold the lowest number there is, so they count only if there is nothing else."""
    return max(
        extents,
        key=lambda each: (each.broken, each.learns, math.isnan(each.largest), each.largest),
        default=None,
    )


class ForwardBlame:
    def __init__(self, look: Look, extents: list[Extent]) -> None:
        self._calls, self._extents = look.calls, extents

    def culprit(self, loss_is_finite: bool) -> Culprit | None:
        first = next(
            (each for each in self._calls if self._broken(each.result) and not self._mended(each)), None
        )
        sunk = next((each for each in self._calls if self._sunk(each.result)), None)
        if sunk is not None and (self._sunk(first.given) if first else not loss_is_finite):
            return self._made_by(sunk)
        if first is None:
            return None
        call, part = first, None
        while self._broken(call.given):
            if call.parent is None:
                return Culprit("forward", call, self._of(call.given), self._of(call.result), outside=True)
            call, part = call.parent, call
        found = self._made_by(call)
        return found if part is None else replace(found, made=self._of(part.given), handed_to=part)

    def hidden_overflow(self, in_backward: Culprit | None) -> Culprit | None:
        """One that a later op has made finite again, which leaves NaN in the gradients."""
        if in_backward is not None and not math.isnan(in_backward.made.largest):
            return None
        made = (each for each in self._calls if self._broken(each.result) and not self._broken(each.given))
        call = next((each for each in made if self._of(each.result).learns), None)
        return None if call is None else self._made_by(call)

    def near_miss(self) -> Culprit | None:
        """The first module that makes the largest fp16 value, if that comes close to the limit."""
        made = (
            (self._extents[at], call, line, op)
            for call in self._calls
            for line, op, result in (*call.ops, (None, "", call.result))
            for at in result
        )
        halves = (each for each in made if each[0].dtype == torch.float16 and each[0].learns)
        near = [each for each in halves if HALF_MAX / _NEAR < each[0].largest < HALF_MAX]
        if not near:
            return None
        extent, call, line, op = max(near, key=lambda each: each[0].largest)
        return replace(self._made_by(call), made=extent, line=line, op=op, predicted=True)

    def _of(self, places: list[int]) -> Extent:
        return _largest(self._extents[at] for at in places) or Extent(
            math.nan, math.nan, torch.float32, False
        )

    def _broken(self, places: list[int]) -> bool:
        return any(self._extents[at].broken for at in places)

    def _mended(self, call: ModuleCall) -> bool:
        """Whether a module around it gives finite results all the same, as after nan_to_num."""
        while (parent := call.parent) is not None:
            if parent.result and all(self._extents[at].finite for at in parent.result):
                return True
            call = parent
        return False

    def _sunk(self, places: list[int]) -> bool:
        """An overflow can be negative too."""
        return any(self._extents[at].low == -math.inf and self._extents[at].learns for at in places)

    def _made_by(self, call: ModuleCall) -> Culprit:
        from_parts = (self._extents[at] for each in self._calls if each.parent is call for at in each.result)
        given = _largest(
            [*(self._extents[at] for at in call.given), *(each for each in from_parts if each.finite)]
        )
        made = self._of(call.result)
        bad = self._broken if made.broken else self._sunk
        line, op, result = next((each for each in call.ops if bad(each[2])), (None, "", call.result))
        made = self._of(result)  # an infinity often ends as NaN
        state = [(name, self._extents[at]) for name, at in call.state.items()]
        spoilt = [each for each in state if each[1].broken]
        spoilt += [each for each in state if each[1].learns and made.limit < each[1].largest < math.inf]
        source = None
        if given is not None and given.largest * _NEAR > made.limit:
            grown = (each for each in self._calls if each.result and each is not call)
            source = next((each for each in grown if self._has_grown(each, given.largest)), None)
        return Culprit(
            "forward", call, given, made, line, op, bad_state=next(iter(spoilt), None), source=source
        )

    def _has_grown(self, call: ModuleCall, size: float) -> bool:
        before = self._of(call.given).largest if call.given else 0.0
        made = self._of(call.result)
        return made.learns and made.finite and made.largest * _NEAR > size > before * _AMPLIFIES


class _Passage(NamedTuple):
    """A gradient, from before to after one node or one tensor's hooks."""

    call: ModuleCall
    step: GradientStep
    given: Extent | None
    made: Extent
    weight: Tensor | None

    @property
    def gain(self) -> float:
        """At least this."""
        if self.given is None:
            return 1.0
        made = self.made.largest if self.made.finite else self.made.limit
        return made / self.given.largest if self.given.largest else math.inf


class BackwardBlame:
    """Backward is linear in the loss scale, so a step that fits at a lower one tells what did not before."""

    def __init__(self, look: Look, extents: list[Extent], fall: float) -> None:
        """`fall` is how many times higher the loss scale was when the trouble began."""
        self._extents, self._fall = extents, fall
        self._passages = [each for each in self._all(look) if each.given is None or each.given.finite]

    def culprit(self) -> Culprit | None:
        flowing = [each for each in self._passages if each.weight is None]
        over = [each for each in flowing if self._exceeds(each.made, each.made.limit)]
        weights = [each for each in self._passages if each.weight is not None]
        weights = [each for each in weights if self._exceeds(each.made, each.made.limit)]
        if over:
            # A gradient that grows in fp32 overflows only at the next cast.
            limit = min(each.made.limit for each in over)
            over += [each for each in flowing if each.gain >= _AMPLIFIES and self._exceeds(each.made, limit)]
            worst = max(over, key=lambda each: each.gain)
            if not (weights and worst.made.finite and worst.gain < _AMPLIFIES):
                return self._culprit("backward", worst)
        if not weights:
            return None
        worst = max(
            weights, key=lambda each: (each.made.largest if each.made.finite else math.inf, each.gain)
        )
        amplifier = max(
            flowing, key=lambda each: each.gain if each.given and each.given.largest else 0, default=None
        )
        explains = amplifier and worst.given and amplifier.made.largest * _AMPLIFIES > worst.given.largest
        return replace(
            self._culprit("gradient", worst),
            others=len({id(each.weight) for each in weights}) - 1,
            source=amplifier.call if amplifier and explains and amplifier.gain >= _AMPLIFIES_MUCH else None,
        )

    def _exceeds(self, extent: Extent, limit: float) -> bool:
        return not extent.largest * self._fall <= limit

    def _culprit(self, phase: Literal["backward", "gradient"], passage: _Passage) -> Culprit:
        call, step, given, made, weight = passage
        line, op = (step.line, step.name) if call is step.call and step.leaf is None else (None, "")
        outside = given is None and weight is None
        return Culprit(phase, call, given, made, line, op, weight, outside=outside, predicted=made.finite)

    def _all(self, look: Look) -> Iterator[_Passage]:
        fed: dict[GradientStep, list[tuple[GradientStep, Extent]]] = defaultdict(list)
        for step, given_at, passed in look.passes:
            if (given := self._top(self._extents[at] for at in given_at)) is None:
                continue
            yield self._arrival(step, given, fed.pop(step, []))
            for onward, at in zip(step.onward, passed, strict=False):
                if onward is not None and at is not None:
                    fed[onward].append((step, self._extents[at]))
                    yield _Passage(
                        step.call, step, given, self._extents[at], _weight_behind(onward, step.call)
                    )

    def _arrival(
        self, step: GradientStep, made: Extent, feeders: list[tuple[GradientStep, Extent]]
    ) -> _Passage:
        """What the sum over a tensor's uses, and its hooks, make of its gradient."""
        given = self._top(extent for _, extent in feeders)
        call = step.hooked_by or step.call
        weight: Tensor | None = step.leaf if isinstance(step.leaf, nn.Parameter) else None
        if given is not None and len(feeders) > 1 and step.hooked_by is None and weight is None:
            step = next(feeder for feeder, extent in feeders if extent is given)
            call = step.call
        elif feeders and step.hooked_by is None:
            weight = _weight_behind(step, feeders[0][0].call)
        return _Passage(call, step, given, made, weight)

    @staticmethod
    def _top(extents: Iterable[Extent]) -> Extent | None:
        return max(extents, key=lambda each: each.largest if each.finite else math.inf, default=None)


def _weight_behind(step: GradientStep, call: ModuleCall) -> Tensor | None:
    """The parameter, if a gradient that enters `step` can reach nothing else, and stays inside `call`."""
    while step.leaf is None:
        onward = [each for each in step.onward if each is not None]
        shared_cast = step.name == "ToCopyBackward0" and len(onward) == 1 and onward[0].leaf is not None
        if len(onward) != 1 or not (step.call is call or shared_cast):
            return None
        step = onward[0]
    return step.leaf if isinstance(step.leaf, nn.Parameter) else None
