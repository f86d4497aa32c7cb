"""Makes host generators draw their lowest and highest values, so that a rare branch is taken."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WORDS = 624  # in a Mersenne Twister's state
_RIGGED = 600  # the rest stay random, so that a loop that rejects draws comes to an end
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def extreme_states(state: Any) -> list[Any]:
    """States like `state`, of Python's generator or one of numpy's, whose next draws are extremes."""
    top = 2**32 - 1
    # randint rejects what is out of range, so the third falls until it meets the highest value allowed.
    runs = [0] * _RIGGED, [top] * _RIGGED, [top - index * (2**31 // _RIGGED) for index in range(_RIGGED)]
    if isinstance(state, tuple):
        return [(state[0], (*_twister(outputs), 0), None) for outputs in runs]
    tails = [2**31 + 256] * _RIGGED  # numpy makes its largest normal draws from uniform ones near a half
    if state.get("bit_generator") == "MT19937":
        keys = (np.array(_twister(outputs), np.uint32) for outputs in (*runs[:2], tails))
        spare = {"has_gauss": 0} if "has_gauss" in state else {}
        return [state | spare | {"state": {"key": key, "pos": 0}} for key in keys]
    if state.get("bit_generator") == "PCG64":
        outputs = 0x0000100000001000, 0xFFFFEFFFFFFFEFFF
        return [state | {"state": _pcg(output), "has_uint32": 0} for output in outputs]
    return []


def _twister(outputs: list[int]) -> list[int]:
    rest = random.Random(0)
    words = {output: _untempered(output) for output in set(outputs)}
    return [words[output] for output in outputs] + [rest.getrandbits(32) for _ in range(_WORDS - _RIGGED)]


def _untempered(output: int) -> int:
    """The state word that the twister turns into `output`."""
    for shift, mask in ((-18, 0), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 0)):
        word = output
        for _ in range(5):
            word = output ^ ((word << shift) & mask if shift > 0 else word >> -shift)
        output = word
    return output


def _pcg(output: int) -> dict[str, int]:
    """The generator steps, then gives its halves' XOR. Two states in a row can be chosen."""
    first, second = ((high << 64) | (high ^ output) for high in (2, 3))
    increment = (second - first * _PCG_MULTIPLIER) % 2**128
    return {"state": (first - increment) * pow(_PCG_MULTIPLIER, -1, 2**128) % 2**128, "inc": increment}


def rig(name: str, args: tuple[Any, ...], result: Any, high: bool) -> None:
    """Overwrite what one of torch's random ops drew on the host."""
    if not isinstance(result, Tensor):
        return
    name = name.removesuffix("_").removesuffix("_like")
    numbers = [one for one in args if isinstance(one, (int, float))]
    if name in ("rand", "uniform"):
        low, top = (numbers or [0.0])[0], (numbers[1:] or [1.0])[0]
        result.fill_(top - (top - low) * 2**-20 if high else low)
    elif name in ("randint", "random") and numbers:
        result.fill_(numbers[-1] - 1 if high else (0, *numbers)[-2])
    elif name == "randn":
        result.fill_(6.0 if high else -6.0)
    elif name == "bernoulli":
        chance = torch.as_tensor(args[1] if len(args) > 1 else args[0])
        result.copy_(chance > 0 if high else chance >= 1)
    elif name == "multinomial":
        possible = (args[0] > 0).long()
        last = possible.shape[-1] - 1 - possible.flip(-1).argmax(-1, keepdim=True)
        result.copy_(last if high else possible.argmax(-1, keepdim=True))
