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


def _arrived(norms: Arrival) -> NDArray[np.float64]:
    """NaN becomes inf, since it stands for a figure that was not measured."""
    return np.fmin(norms.values(), np.inf)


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
            self._weights.append((places, Arrival(_norms(tensors, 2), alike=True)))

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
            self._gradients.append((places, Arrival(figures, alike=True)))
            self.device_seconds += sum(map(Tensor.numel, tensors)) * _SECONDS_AN_ELEMENT

    def figures(self, row: StepRow) -> NDArray[np.void]:
        """As in LayerSample, with this sample's overflows alone. It waits until it is `ready`."""
        count = len(self.tree.parameters)
        weights, gradients = np.full(count, np.nan), np.full((4, count), np.nan)
        for places, arrival in self._weights:
            weights[places] = _arrived(arrival)
        for places, arrival in self._gradients:
            gradients[:, places] = _arrived(arrival).reshape(4, -1)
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
        # A module's own parameters stand together.
        owners = np.array(self.tree.owners)
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        has_elements = np.array(self.tree.sizes)[owners[starts]] > 0
        figures = np.zeros(has_elements.sum(), LAYER_FIGURES)
        with np.errstate(all="ignore"):
            parts = np.array([weights**2, norm**2, nonzero, normal])
            sums = np.add.reduceat(np.fmax(parts, 0), starts, 1)
            sums[np.isnan(np.fmax.reduceat(parts, starts, 1))] = np.nan
            weights, norm, nonzero, normal = sums[:, has_elements]
            figures["weight"], figures["gradient"] = np.sqrt(weights), np.sqrt(norm)
            figures["peak"] = np.fmax.reduceat(peak, starts)[has_elements] / HALF_MAX
            figures["overflows"] = np.isinf(norm)
            underflow = np.where((nonzero == 0) & (row.scale != 1), 1, 1 - normal / nonzero)
            figures["underflow"] = np.where(figures["overflows"], np.nan, underflow)
        return figures
