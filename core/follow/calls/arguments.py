"""A torch call's arguments, as a template with its tensors and numbers taken out."""

import enum
import math
from collections.abc import Iterator
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_CONSTANTS = (
    *(NoneType, bool, str, complex, EllipsisType, enum.Enum, np.bool_),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_NUMBERS = (int, float, np.floating, np.integer)
SEQUENCES = (tuple, list, torch.Size)


class Template(NamedTuple):
    kind: type  # Tensor, a sequence, slice, dict, or the type of a number or a constant
    parts: tuple["Template", ...] | None = None
    value: Any = None  # a constant's; a dict's keys
    is_number: bool = False


TENSOR = Template(Tensor)


class Unrecordable(Exception):
    """An argument that could change unseen, such as an array, or that cannot be compared."""


def template_of(value: Any, tensors: list[Tensor], numbers: list[Any]) -> Template:
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return TENSOR
    if isinstance(value, _CONSTANTS):
        return Template(kind, value=value)
    if isinstance(value, _NUMBERS):
        numbers.append(value)
        return Template(kind, is_number=True)
    if kind in SEQUENCES or kind is slice or kind is dict:
        inner = (
            value.values()
            if kind is dict
            else (value.start, value.stop, value.step)
            if kind is slice
            else value
        )
        parts = tuple([template_of(each, tensors, numbers) for each in inner])
        return Template(kind, parts, tuple(value) if kind is dict else None)
    if isinstance(value, tuple):  # a named one, or what `max` returns
        return Template(kind, tuple([template_of(each, tensors, numbers) for each in value]))
    raise Unrecordable(kind.__name__)


def filled(template: Template, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if template is TENSOR:
        return next(tensors)
    if template.parts is None:
        return next(numbers) if template.is_number else template.value
    values = [filled(part, tensors, numbers) for part in template.parts]
    if template.kind is dict:
        return dict(zip(template.value, values, strict=True))
    return (
        template.kind(*values)
        if template.kind is slice or hasattr(template.kind, "_fields")
        else template.kind(values)
    )


def tensors_of(*values: Any) -> list[Tensor]:
    """In `template_of`'s order, whatever else is among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_of(*value)
        elif isinstance(value, dict):
            found += tensors_of(*value.values())
        elif type(value) is slice:
            found += tensors_of(value.start, value.stop, value.step)
    return found


def same_number(one: Any, other: Any) -> bool:
    """1 is not 1.0, and 0.0 is not -0.0."""
    if type(one) is not type(other):
        return False
    if one == other:
        return bool(one) or math.copysign(1, one) == math.copysign(1, other)
    return bool(one != one and other != other)
