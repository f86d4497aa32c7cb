"""Sound weights, kept on the host, for when the run's own steps can no longer tell where a trouble began.

With no loss scale, the first NaN reaches every weight in one update. With one, the scale may have fallen
so far that all gradients are 0, or that the huge ones fit and have wrecked the weights.
"""

import time
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from ..graphs._torch import copy_all
from .values import Arrival, measurable

MOST_BYTES = (512 << 20, 128 << 20)  # with no loss scale, and with one: a slow step is looked at in time
_SECONDS, _SECONDS_A_BYTE = 5.0, 1e-7  # between two copies, which then take under 0.1% of the time
_SMALL_BYTES, _ALIGNMENT = 32 << 20, 64


class WeightsCopy(NamedTuple):
    step: int
    weights: list[Tensor]
    copies: list[Tensor]


class SpareWeights:
    """Two copies take turns, since a copy is made before its step is known to be sound."""

    def __init__(self) -> None:
        self._copies: deque[WeightsCopy] = deque()
        self._unused: list[Tensor] = []  # room for the second
        self.due, self.step = 0.0, -1  # when the next may be made, and the last one's step

    def keep(self, parameters: list[Tensor], step: int, scaled: bool) -> None:
        weights = [each for each in parameters if each.requires_grad and measurable(each) is each]
        size = sum(each.nbytes for each in weights)
        self.due = time.monotonic() + max(_SECONDS, size * _SECONDS_A_BYTE)
        self.step = step
        if not 0 < size <= MOST_BYTES[scaled]:
            self.drop()
            return
        old = self._copies.popleft().copies if len(self._copies) == 2 else self._unused
        if list(map(_form, old)) == list(map(_form, weights)):
            copies, self._unused = old, []
        elif size <= _SMALL_BYTES and not self._copies:  # pinning stalls the steps, so it is done once
            both = _on_host(weights * 2)
            copies, self._unused = both[: len(weights)], both[len(weights) :]
        else:
            copies = _on_host(weights)
        with torch.no_grad():
            copy_all(copies, weights)
        self._copies.append(WeightsCopy(step, weights, copies))

    def expect(self, parameters: list[Tensor]) -> None:
        """If some of them are new, a copy is due."""
        kept = {id(each) for each in self._copies[-1].weights} if self._copies else set()
        if any(each.requires_grad and id(each) not in kept for each in parameters):
            self.due, self.step = 0.0, -1

    def drop(self) -> None:
        self._copies.clear()
        self._unused = []

    @staticmethod
    def are_ruined(parameters: list[Tensor]) -> bool:
        """Whether NaN is in more than one module's weights. This waits for the device."""
        weights = [
            plain for each in parameters if each.requires_grad and (plain := measurable(each)) is not None
        ]
        spoilt = Arrival([each.isnan().any() for each in weights]).values().sum()
        return bool(spoilt > 2 or spoilt == len(weights) > 0)

    def before(self, step: int) -> WeightsCopy | None:
        """The last sound copy from before that step, or else the first. This waits for the device."""
        if self._copies:
            Arrival([self._copies[-1].weights[0].new_zeros(())]).values()
        earlier = [each for each in self._copies if each.step < step]
        sound = [each for each in earlier if not any(copy.isnan().any() for copy in each.copies)]
        return sound[-1] if sound else next(iter(earlier), None)


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype


def _on_host(weights: list[Tensor]) -> list[Tensor]:
    """Room for each, in one block: every pinning is a slow call of the driver."""
    sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in weights]
    pinned = any(each.is_cuda for each in weights)
    block = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return [
        part.view(each.dtype).as_strided(each.shape, torch.empty_like(each, device="cpu").stride())
        for part, each in zip(block.split(sizes), weights, strict=True)
    ]
