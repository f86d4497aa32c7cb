"""Times a graph as one chain and with its branches, on real launches, and keeps the faster."""

import torch

from .wiring import Edges, Wiring, one_chain

LAUNCHES = 4  # of each; the quickest counts, since the first also uploads the graph


class Race:
    """Make it before the graph is instantiated. It never waits for the device."""

    def __init__(self, graph: torch.cuda.CUDAGraph, wiring: Wiring) -> None:
        self._graph, self._wiring = graph, wiring
        self._branches, self._chain = wiring.edges, one_chain(wiring.nodes, wiring.edges)
        self._laps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self.milliseconds: tuple[float, float] | None = None  # of the chain and the branches, once it is over
        wiring.connect(self._chain)

    def launch(self) -> None:
        laps = self._laps
        if len(laps) == LAUNCHES:
            self._switch(self._branches)
        if len(laps) < 2 * LAUNCHES:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            self._graph.replay()
            end.record()
            laps.append((start, end))
            return
        if all(end.query() for _, end in laps):
            times = [start.elapsed_time(end) for start, end in laps]
            self.milliseconds = chain, branches = min(times[:LAUNCHES]), min(times[LAUNCHES:])
            if chain < branches:
                self._switch(self._chain)
        self._graph.replay()

    def _switch(self, edges: Edges) -> None:
        self._wiring.connect(edges)
        self._graph.instantiate()
