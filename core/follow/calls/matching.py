"""Turns a recorded call into a function that tests a live one and, if it is the same, answers it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ...purity._torch import forms_check
from .._torch import default_device
from .arguments import TENSOR, Template, same_number
from .recording import Outside, RecordedCall

MISS = object()
ALONE = object()  # the call is the same, and is to run at once
PLAIN = frozenset((Tensor, nn.Parameter))


def test_for(
    call: RecordedCall, device: torch.device, alone: bool = False, any_numbers: bool = False
) -> Callable[..., Any]:
    """test(args, kwargs, stretch, context). A loop over the template would take five times as long."""
    writer = _Writer(call, device, any_numbers)
    exec(_compiled(writer.source(alone)), writer.scope)
    return writer.scope["test"]


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, __file__, "exec")


class _Forms:
    """`quick` passes only what is like some tensors that did `fit`. It is not worth making for one use."""

    def __init__(self, likes: Sequence[Outside], device: torch.device) -> None:
        self._likes, self._device, self._fits = likes, device, 0
        self.quick: Callable[..., bool] = lambda *_: False

    def fit(self, *tensors: Any) -> bool:
        for each, like in zip(tensors, self._likes, strict=True):
            if type(each) not in PLAIN or each.layout is not torch.strided or each.is_nested:
                return False
            if each.shape != like.shape or each.stride() != like.stride or each.dtype is not like.dtype:
                return False
            if each.device != self._device or each.requires_grad is not like.requires_grad:
                return False
        self._fits += 1
        if self._fits == 2 and len(set(map(id, tensors))) == len(tensors):
            self.quick = forms_check(tensors)
        return True


class _Writer:
    def __init__(self, call: RecordedCall, device: torch.device, any_numbers: bool) -> None:
        assert call.parent is not None
        self._any_numbers = any_numbers or call.formula is not None
        self._call, self._device, self._known = call, device, call.parent.outside
        self.scope: dict[str, Any] = {"MISS": MISS, "PLAIN": PLAIN, "same_number": same_number, "call": call}
        self._lines: list[str] = []
        self._sources, self._numbers = iter(call.sources), iter(call.numbers)
        self._names: dict[int, str] = {}  # the local that holds each source
        self._actions: list[str] = []

    def source(self, alone: bool) -> str:
        call = self._call
        assert call.template.parts is not None
        self._require(f"context == {self._constant(call.context)} and stretch.clears == {call.clears}")
        if not call.sources:
            self._require(f"{self._constant(default_device)}() == {self._constant(call.default_device)}")
        self._lines.append("handles = stretch.handles")
        args, kwargs = call.template.parts
        self._check("args", args)
        self._check("kwargs", kwargs) if kwargs.parts else self._require("not kwargs")
        if new := [self._names[~index] for index in range(self._known, call.outside)]:
            self._check_forms(new)
            self._lines.append(f"new = {{{', '.join(f'id({name})' for name in new)}}}")
            self._require(f"len(new) == {len(new)} and stretch.known.isdisjoint(new)")
            self._actions += [f"stretch.outside += ({', '.join(new)},)", "stretch.known |= new"]
        if alone:
            self._lines.append(f"return {self._constant(ALONE)}")
        if call.draw:
            self._require("stretch.draws.take(call.draw)")
        for index in range(len(call.layouts)):
            slot = call.made - len(call.layouts) + index
            self._names[slot] = f"made{index}"
            self._actions.append(f"made{index} = handles[{self._constant(slot)}] = call.handles[{index}]")
        results = iter(call.results)
        lines = [
            *self._lines,
            *self._actions,
            "stretch.call = call",
            f"return {self._result(call.returns, results)}",
        ]
        return "def test(args, kwargs, stretch, context):\n" + "".join(f"    {line}\n" for line in lines)

    def _constant(self, value: object) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return MISS")

    def _check(self, name: str, template: Template) -> None:
        if template is TENSOR:
            self._check_tensor(name, next(self._sources))
        elif template.parts is not None:
            self._check_parts(name, template)
        elif not template.is_number:
            value, kind = self._constant(template.value), self._constant(template.kind)
            self._require(f"{name} is {value} or type({name}) is {kind} and {name} == {value}")
        elif self._any_numbers:
            self._require(f"type({name}) is {self._constant(template.kind)}")
            self._actions.append(f"stretch.numbers.append({name})")
        else:
            value = self._constant(next(self._numbers))
            self._require(f"{name} is {value} or same_number({name}, {value})")

    def _check_parts(self, name: str, template: Template) -> None:
        assert template.parts is not None
        self._require(f"type({name}) is {self._constant(template.kind)}")
        if template.kind is slice:
            values = f"{name}.start, {name}.stop, {name}.step"
        elif template.kind is dict:
            self._require(f"tuple({name}) == {self._constant(template.value)}")
            values = f"{name}.values()"
        else:
            self._require(f"len({name}) == {len(template.parts)}")
            values = name
        names = [f"{name}_{index}" for index in range(len(template.parts))]
        if names:
            self._lines.append(f"{', '.join(names)}, = {values}")
        for inner, part in zip(names, template.parts, strict=True):
            self._check(inner, part)

    def _check_tensor(self, name: str, source: int) -> None:
        if source in self._names:
            self._require(f"{name} is {self._names[source]}")
            return
        self._names[source] = name
        if source >= 0:
            self._require(f"{name} is handles.get({self._constant(source)}, MISS)")
        elif ~source < self._known:
            self._require(f"{name} is stretch.outside[{self._constant(~source)}]")

    def _check_forms(self, names: list[str]) -> None:
        """Of the tensors that are new to the stretch."""
        likes, forms = self._call.new_outside, self._constant(_Forms(self._call.new_outside, self._device))
        self._require(f"{forms}.quick({', '.join(names)}) or {forms}.fit({', '.join(names)})")
        for name, like in zip(names, likes, strict=True):
            if like.requires_grad:
                self._require(f"{name}.is_leaf is {like.is_leaf}")
            if self._device.type == "cpu":  # memory that numpy shares can change unseen
                self._require(f"{name}.untyped_storage().resizable()")

    def _result(self, template: Template, results: Any) -> str:
        if template is TENSOR:
            return self._names[next(results)]
        if template.parts is None:
            return "None"
        parts = "".join(f"{self._result(part, results)}, " for part in template.parts)
        return f"{self._constant(template.kind)}({'*' * hasattr(template.kind, '_fields')}({parts}))"
