"""A follower's graphs, within a budget, and the count of the work that they have done."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from time import perf_counter
from typing import TypeVar

import torch

from ...graphs._torch import current_stream_of
from ...graphs.backend import Backend, Replayable
from ...graphs.features import Feature
from ...graphs.tape import TapeBackend
from ...graphs.trials import TriedBackend
from ...stepping.memory import free_cached_memory

T = TypeVar("T")

MOST_GRAPHS = 256


class GraphStore:
    """Each graph has a memory pool of its own, since they are launched in whatever order the Python asks."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.device = device
        self._backends: list[Backend] = []
        self._stream, self.current_stream = stream, current_stream_of(device)
        self.around_launch: AbstractContextManager[None] = nullcontext()
        self.generation = 0  # counts the releases
        self.unused = 0  # graphs that nothing will launch again
        self.nodes, self._lacked_room = 0, False
        self.seconds = 0.0  # spent on captures, since this was reset
        self.lent: set[int] = set()  # storages of gradients that a graph hands out as they are
        self.replayed_ops = self.eager_ops = 0
        self.events = 0  # counts whatever may have changed a tensor since the last launch
        self.reading_events = 0  # those of them that are known to have written to no older tensor

    @cached_property
    def one(self) -> torch.Tensor:
        """For a backward to start from. Nothing but a launch's node may be given it."""
        with torch.inference_mode(False):
            return torch.ones((), dtype=torch.float32, device=self.device)

    @property
    def graphs(self) -> int:
        return len(self._backends)

    @property
    def memory(self) -> int:
        return sum(backend.memory for backend in self._backends)

    def has_room(self) -> bool:
        """A step that leaves its path runs eagerly beside the graphs, so there must be memory for both."""
        self._lacked_room = not self._fits_another()
        return not self._lacked_room

    def _fits_another(self) -> bool:
        if self.graphs >= MOST_GRAPHS or self.device.type != "cuda":
            return self.graphs < MOST_GRAPHS
        held, reserved = torch.cuda.memory_allocated(self.device), torch.cuda.memory_reserved(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + max(0, reserved - held - self.memory)
        return free > 2 * (torch.cuda.max_memory_allocated(self.device) - held)

    def is_clogged(self) -> bool:
        """Whether unused graphs take room that a new one has needed."""
        return self.unused > 0 and self._lacked_room

    def capture(self, fn: Callable[[], T], draws: bool = False) -> tuple[Replayable, T]:
        start = perf_counter()
        with self._on_stream():
            backend = self._new_backend(draws)
        graph, result = backend.capture(fn)
        self.seconds += perf_counter() - start
        self._backends.append(backend)
        self.nodes += graph.nodes
        return graph, result

    def on_own_stream(self) -> AbstractContextManager[None]:
        """Autograd runs a captured node on the stream that it was captured on."""
        return self._backends[0].on_own_stream() if self._backends else nullcontext()

    def release(self) -> None:
        for backend in self._backends:
            backend.release()
        if self._backends:
            free_cached_memory(self.device)
        self._backends, self.unused, self.nodes, self.lent = [], 0, 0, set()
        self.generation, self._lacked_room, self.seconds = self.generation + 1, False, 0.0

    def _new_backend(self, draws: bool) -> Backend:
        if self.device.type != "cuda":
            return TapeBackend(runs_user_code=False)
        return TriedBackend(self.device, {Feature.RANDOM} if draws else set())

    def _on_stream(self) -> AbstractContextManager[object]:
        """One stream for all, since cuBLAS keeps a workspace for each."""
        if self.device.type != "cuda":
            return nullcontext()
        if self._stream is None:
            current = torch.cuda.current_stream(self.device)
            is_default = current == torch.cuda.default_stream(self.device)
            self._stream = torch.cuda.Stream(self.device) if is_default else current
        return torch.cuda.stream(self._stream)
