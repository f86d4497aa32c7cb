"""One sample of every layer's norms, measured on the device in a few launches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..protocol.events import LAYER_FIGURES
from ._torch import foreach
from .tree import ModuleTree
from .trouble import StepRow
from .values import HALF_MAX, HALF_TINY, Arrival, measurable

_MOST_COUNTED = 1 << 20  # elements of one gradient; of more, evenly spaced ones are counted
_CHUNK = 1 << 23  # elements that are copied at a time
_SECONDS_AN_ELEMENT = 3e-11  # of a GPU's time


def _norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    wider = tensors[0].dtype in (torch.float16, torch.bfloat16)
    return list(foreach("norm")(tensors, order, dtype=torch.float32 if wider else None))


def _alike(pairs: Iterable[tuple[int, Tensor]]) -> Iterator[tuple[list[int], list[Tensor]]]:
    groups: dict[object, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
    for place, tensor in pairs:
        if (plain := measurable(tensor)) is not None:
            places, tensors = groups[plain.device, plain.dtype]
            places.append(place)
            tensors.append(plain)
    return iter(groups.values())


def _thinned(tensor: Tensor) -> Tensor:
    if tensor.numel() <= _MOST_COUNTED:
        return tensor
    return tensor.reshape(-1)[:: (tensor.numel() // _MOST_COUNTED + 1) | 1].contiguous()


def _counts(gradients: list[Tensor], tiny: float) -> tuple[list[Tensor], list[Tensor]]:
    """The elements that are not zero, and those that are above `tiny`."""
    nonzero: list[Tensor] = []
    normal: list[Tensor] = []
    chunk, size = [], 0
    for at, each in enumerate(gradients, 1):
        chunk.append(_thinned(each))
        size += chunk[-1].numel()
        if size >= _CHUNK or at == len(gradients):
            sizes = foreach("abs")(chunk)
            nonzero += _norms(foreach("sign")(sizes), 1)
            foreach("sub_")(sizes, tiny)
            foreach("clamp_min_")(sizes, 0)
            foreach("sign_")(sizes)
            normal += _norms(sizes, 1)
            chunk, size = [], 0
    return nonzero, normal


@dataclass
class NormSample:
    tree: ModuleTree
    step: int = 0
    scaled: bool = False  # the gradients are as backward left them; else as the update did
    scale: float = 1.0  # that was taken to be gone from them
    device_seconds: float = 0.0  # roughly
    _weights: list[tuple[list[int], Arrival]] = field(default_factory=list)
    _gradients: list[tuple[list[int], Arrival]] = field(default_factory=list)

    @property
    def ready(self) -> bool:
        return all(arrival.ready for _, arrival in (*self._weights, *self._gradients))

    @torch.no_grad()
    def measure_weights(self) -> None:
        for places, tensors in _alike(enumerate(self.tree.parameters)):
            self._weights.append((places, Arrival(_norms(tensors, 2))))

    @torch.no_grad()
    def measure_gradients(self, pairs: Iterable[tuple[Tensor, Tensor | None]], scale: float) -> None:
        """Each parameter with its gradient. `scale` is the loss scale that has been taken out of them."""
        self.scale = scale
        placed = ((self.tree.place_of(parameter), gradient) for parameter, gradient in pairs)
        for places, tensors in _alike(
            (at, each) for at, each in placed if at is not None and each is not None
        ):
            nonzero, normal = _counts(tensors, HALF_TINY / scale)
            figures = [*_norms(tensors, 2), *_norms(tensors, torch.inf), *nonzero, *normal]
            self._gradients.append((places, Arrival(figures)))
            self.device_seconds += sum(map(Tensor.numel, tensors)) * _SECONDS_AN_ELEMENT

    def figures(self, row: StepRow) -> NDArray[np.void]:
        """As in LayerSample, with this sample's overflows alone. It waits until it is `ready`."""
        count = len(self.tree.parameters)
        weights, gradients = np.full(count, np.nan), np.full((4, count), np.nan)
        for places, arrival in self._weights:
            weights[places] = np.nan_to_num(arrival.values(), nan=np.inf, posinf=np.inf)
        for places, arrival in self._gradients:
            gradients[:, places] = np.nan_to_num(arrival.values(), nan=np.inf, posinf=np.inf).reshape(4, -1)
        if row.skipped and not self.scaled:  # they may be scaled or not, and clipping spreads one NaN to all
            overflowed = np.isinf(gradients[0])
            telling = np.isfinite(gradients[0]).any()
            gradients[:] = np.where(overflowed & telling, np.inf, np.nan)
        if not self.scaled and not np.nansum(gradients[0]):  # they have been zeroed for the next step
            gradients[:] = np.nan
        norm, peak, nonzero, normal = gradients
        if not self.scaled and not 0.5 <= self.scale / (row.scale or 1) <= 2:
            nonzero[:] = np.nan
        norm, peak = (norm / row.scale, peak) if self.scaled else (norm, peak * row.scale)
        sizes = self.tree.sizes[: max(self.tree.owners) + 1]
        owners = np.flatnonzero(sizes)

        def total(values: NDArray[np.float64], how: np.ufunc = np.add) -> NDArray[np.float64]:
            known, whole = ~np.isnan(values), np.zeros(len(sizes))
            how.at(whole, np.array(self.tree.owners)[known], values[known])
            return np.where(np.bincount(self.tree.owners, known) > 0, whole, np.nan)[owners]

        figures = np.zeros(len(owners), LAYER_FIGURES)
        with np.errstate(all="ignore"):
            figures["weight"], figures["gradient"] = np.sqrt(total(weights**2)), np.sqrt(total(norm**2))
            figures["peak"] = total(peak, np.maximum) / HALF_MAX
            figures["overflows"] = np.isinf(total(norm))
            underflow = np.where(
                (total(nonzero) == 0) & (row.scale != 1), 1, 1 - total(normal) / total(nonzero)
            )
            figures["underflow"] = np.where(figures["overflows"], np.nan, underflow)
        return figures
