"""Each module's figures, with those of its parts summed in, and the rows that the user has unfolded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ....core.protocol.events import Layers, LayerSample, Profiled

Floats = NDArray[np.float64]

_FIRST_ROWS = 40  # the tree starts as deep as stays within these


class LayerTable:
    def __init__(self, layers: Layers) -> None:
        self.layers, count = layers, len(layers.names)
        self.paths: list[str] = []
        self.depths: list[int] = []
        self.parts: list[list[int]] = [[] for _ in range(count + 1)]  # the models come last, at -1
        for at, (name, parent) in enumerate(zip(layers.names, layers.parents, strict=True)):
            above = self.paths[parent] if parent >= 0 else ""
            self.paths.append(f"{above}.{name}" if above else name)
            self.depths.append(self.depths[parent] + 1 if parent >= 0 else 0)
            self.parts[parent].append(at)
        depths, self._parents = np.array(self.depths, int), np.array(layers.parents, int)
        self._levels = [np.flatnonzero(depths == depth) for depth in range(depths.max(initial=0), 0, -1)]
        self._sizes = np.array(layers.parameters, float)
        self._owners = np.flatnonzero(self._sizes)
        self.parameters = self._summed(self._sizes)
        self._figures: dict[int, tuple[LayerSample, dict[str, Floats]]] = {}  # by the sample's id
        self._times: tuple[Profiled, dict[str, Floats]] | None = None
        self.folded: set[int] = set()
        self.unfold_to(max(int((np.bincount(depths).cumsum() <= _FIRST_ROWS).sum()) - 1, 1))

    def unfold_to(self, depth: int) -> None:
        self.folded = {at for at, own in enumerate(self.depths) if own >= depth and self.parts[at]}

    def reveal(self, at: int) -> None:
        while (at := self.layers.parents[at]) >= 0:
            self.folded.discard(at)

    def tree_rows(self) -> list[int]:
        rows, waiting = [], self.parts[-1][::-1]
        while waiting:
            rows.append(at := waiting.pop())
            waiting += () if at in self.folded else self.parts[at][::-1]
        return rows

    def ranked_rows(self, values: Floats, rising: bool) -> list[int]:
        """A sum always beats its parts, so only modules with weights of their own, or no parts, count."""
        own = np.flatnonzero((self._sizes > 0) | np.array([not parts for parts in self.parts[:-1]], bool))
        keys = np.where(np.isnan(values[own]), np.inf, values[own] if rising else -values[own])
        return own[np.argsort(keys, kind="stable")].tolist()

    def course(self, samples: Sequence[LayerSample]) -> list[dict[str, Floats]]:
        """Each sample's figures, by the names in LAYER_FIGURES."""
        fitting = (each for each in samples if len(each.figures) == len(self._owners))
        self._figures = {id(each): self._figures.get(id(each)) or (each, self._of(each)) for each in fitting}
        return [figures for _, figures in self._figures.values()]

    def times(self, profile: Profiled) -> dict[str, Floats]:
        if self._times is None or self._times[0] is not profile:
            places = {path: at for at, path in enumerate(self.paths)}
            own = np.zeros((2, len(self.paths)))
            for each in profile.modules:
                if each.path in places:
                    own[:, places[each.path]] = each.forward, each.backward
            self._times = profile, {"forward": self._summed(own[0]), "backward": self._summed(own[1])}
        return self._times[1]

    def _of(self, sample: LayerSample) -> dict[str, Floats]:
        own = {name: np.full(len(self.paths), np.nan) for name in sample.figures.dtype.names or ()}
        for name, values in own.items():
            values[self._owners] = sample.figures[name]
        counted = np.where(np.isnan(own["underflow"]), np.nan, self._sizes)
        with np.errstate(all="ignore"):
            return {
                "weight": np.sqrt(self._summed(own["weight"] ** 2)),
                "gradient": np.sqrt(self._summed(own["gradient"] ** 2)),
                "peak": self._summed(own["peak"], np.maximum),
                "overflows": self._summed(own["overflows"], np.maximum),
                "underflow": self._summed(own["underflow"] * counted) / self._summed(counted),
            }

    def _summed(self, own: Floats, how: np.ufunc = np.add) -> Floats:
        """NaN where nothing in the module has a value."""
        known = ~np.isnan(own)
        whole = np.where(known, own, 0)
        for level in self._levels:
            how.at(whole, self._parents[level], whole[level])
            np.logical_or.at(known, self._parents[level], known[level])
        return np.where(known, whole, np.nan)
