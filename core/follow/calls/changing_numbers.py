"""A Python number that changes, as a graph's input: the same arithmetic with the number in a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...graphs.opaque import opaque
from .kinds import name_of

Formula = Callable[..., Any]  # takes the number's tensor, then the call's arguments

_WIDE = (torch.float32, torch.float64)


def _divide(k: Tensor, x: Tensor) -> Tensor:
    return x * k.reciprocal() if x.is_cuda else x / k  # as each device's own kernel rounds


# By the call's name, for a number that is its second argument. Kernels work in float32 on narrower types.
_SECOND: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), lambda k, x: x * k),
    **dict.fromkeys(("div", "divide", "true_divide", "__truediv__"), _divide),
    **dict.fromkeys(("add", "__add__", "__radd__"), lambda k, x: x + k),
    **dict.fromkeys(("sub", "subtract", "__sub__"), lambda k, x: x - k),
    **dict.fromkeys(("__rsub__", "rsub"), lambda k, x: k - x),
    **dict.fromkeys(("__rdiv__", "__rtruediv__"), lambda k, x: x.reciprocal() * k),
}
_NARROW_TOO = frozenset(
    ("mul", "multiply", "__mul__", "__rmul__", "div", "divide", "true_divide", "__truediv__")
)
_SECOND_IN_PLACE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("mul_", "__imul__"), lambda k, x: x.mul_(k)),
    **dict.fromkeys(
        ("div_", "__itruediv__", "__idiv__"), lambda k, x: x.mul_(k.reciprocal()) if x.is_cuda else x.div_(k)
    ),
    **dict.fromkeys(("add_", "__iadd__"), lambda k, x: x.add_(k)),
    **dict.fromkeys(("sub_", "__isub__"), lambda k, x: x.sub_(k)),
    "fill_": lambda k, x: x.copy_(k),
}
# By the call's name and the keyword. These are the updates of optimizers and of moving averages.
_KEYWORD: dict[tuple[str, str], Formula] = {
    ("add_", "alpha"): lambda k, x, y: x.addcmul_(y, k),
    ("sub_", "alpha"): lambda k, x, y: x.addcmul_(y, -k),
    ("addcmul_", "value"): lambda k, x, y, z: x.addcmul_(y * z, k),
    ("addcdiv_", "value"): lambda k, x, y, z: x.addcmul_(y / z, k),
}


def formula_for(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Formula | None:
    """For a call with one number. None if a tensor in its place would give another result."""
    name, tensors = name_of(func), [each for each in args if isinstance(each, Tensor)]
    if not tensors or not tensors[0].is_floating_point():
        return None
    dtype = tensors[0].dtype
    if (
        len(args) == 2
        and len(tensors) == 1
        and not kwargs
        and (args[0] is tensors[0] or name in ("mul", "add"))
    ):
        at = int(args[0] is not tensors[0])
        if dtype in _WIDE and (plain := _SECOND.get(name) or _SECOND_IN_PLACE.get(name)):
            return lambda k, *given: plain(k, given[at])
        if name in _NARROW_TOO and not at:  # a number that comes first may be rounded to the narrow type
            return lambda k, *given: _SECOND[name](k, given[at].float()).to(dtype)
    if dtype not in _WIDE or any(each.dtype != dtype for each in tensors):
        return None
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if name in ("lerp", "lerp_") and len(args) == 3 and len(tensors) == 2 and not kwargs:
        # Its backward takes a Python number from 1 in double precision.
        return None if learns else lambda k, x, y, _: func(x, y, k)
    if len(kwargs) != 1 or len(tensors) != len(args) or learns or (name, *kwargs) not in _KEYWORD:
        return None
    if tensors[0].is_cuda:
        return _KEYWORD[name, next(iter(kwargs))]
    return _on_the_tape(func, next(iter(kwargs)))


def _on_the_tape(func: Any, keyword: str) -> Formula:
    """The CPU's kernels fuse the multiplication, so only the op itself rounds as plain PyTorch does."""

    def formula(k: Tensor, *given: Tensor) -> Tensor:
        plain = [each.data for each in given]
        opaque(lambda: func(*plain, **{keyword: k.item()}))
        return given[0]

    return formula


def dtype_for(first_tensor: torch.dtype) -> torch.dtype:
    return torch.float64 if first_tensor == torch.float64 else torch.float32
