"""Capture and replay on CUDA, such that a failed capture leaves nothing broken and nothing leaked."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch

from ..config.schema import Branches
from ._torch import abandon_capture, new_graph
from .branching import plan
from .branching.race import Race
from .branching.spreading import Spreader
from .conditional_node import lost_a_body
from .driver import DriverError, checked, cu
from .groups import before_group_shutdown

T = TypeVar("T")

# Destroying a graph frees the cuBLAS workspace of its stream, which that stream's other graphs point
# into. So the graphs of a stream, failed ones included, are destroyed together.
_graphs_of_stream: defaultdict[int, list["CudaGraph"]] = defaultdict(list)


def _destroy_with(graphs: list["CudaGraph"], stream: int) -> None:
    if not all(graph.closed for graph in graphs):
        for graph in _graphs_of_stream.pop(stream):
            graph.closed = True
            graph.native.reset()
        plan.return_lanes(stream)
    graphs.clear()


def destroy_all_graphs() -> None:
    for stream, graphs in list(_graphs_of_stream.items()):
        with suppress(RuntimeError):  # the device may be lost
            for device in {graph.device for graph in graphs}:
                torch.cuda.synchronize(device)
        _destroy_with(list(graphs), stream)


@contextmanager
def _capture_conditions() -> Iterator[None]:
    """No collection frees a graph. A sync debug mode of the user's is off: from 2.12 torch itself syncs."""
    collecting, sync_mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
    gc.disable()
    if sync_mode:
        torch.cuda.set_sync_debug_mode("default")
    try:
        yield
    finally:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(sync_mode)
        if collecting:
            gc.enable()


class CudaGraph:
    def __init__(self, device: torch.device, generators: Sequence[torch.Generator]) -> None:
        self.native, self.device = new_graph(generators), device
        self.closed = False
        self.race: Race | None = None

    @property
    def nodes(self) -> int:
        try:
            return checked(cu().cuGraphGetNodes(self.native.raw_cuda_graph()))[1]
        except DriverError:
            return 0

    def replay(self) -> None:
        if self.race is None or self.race.milliseconds:
            self.native.replay()
        else:
            self.race.launch()


class CudaBackend:
    """Graphs that share one stream and one memory pool, so they must not replay at the same time.

    They last as long as the backend does.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        current = torch.cuda.current_stream(device)
        # DDP remembers the stream it was built on, so a caller's own side stream is the one to use.
        self.stream = torch.cuda.Stream(device) if current == torch.cuda.default_stream(device) else current
        self._graphs: list[CudaGraph] = []
        self._pool: Any = None
        self._pool_holder: CudaGraph | None = None  # the pool is gone once this is closed
        self.memory = 0
        self.branches: Branches = False
        # Is entered round each capture, where it can see and replace ops.
        self.rewriting: Callable[[Spreader], AbstractContextManager[None]] | None = None
        self.gave_up_lanes = False
        weakref.finalize(self, _destroy_with, self._graphs, self.stream.cuda_stream).atexit = False

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        caller = torch.cuda.current_stream(self.device)
        if caller == self.stream:
            yield
            return
        self.stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            caller.wait_stream(self.stream)

    def in_order(self) -> Callable[[], AbstractContextManager[None]]:
        caller = torch.cuda.current_stream(self.device)

        @contextmanager
        def around_op() -> Iterator[None]:
            joins = caller != self.stream and torch.cuda.current_stream(self.device) == self.stream
            if joins:
                self.stream.wait_stream(caller)
            yield
            if joins:
                caller.wait_stream(self.stream)

        return around_op

    def capture(self, fn: Callable[[], T], generators: Sequence[torch.Generator] = ()) -> tuple[CudaGraph, T]:
        if self._pool_holder is None or self._pool_holder.closed:
            self._pool, self._pool_holder = torch.cuda.graph_pool_handle(), None
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # a pool cannot use what eager steps and dead pools left cached
        before = torch.cuda.memory_reserved(self.device)
        graph = CudaGraph(self.device, generators)
        before_group_shutdown(destroy_all_graphs)
        alone = not _graphs_of_stream[self.stream.cuda_stream]
        lanes, spreader, self.gave_up_lanes = self._lanes(), None, False

        older = plan.older_memory() if len(lanes) > 1 else []

        def spread() -> T:
            nonlocal spreader
            spreader = Spreader(lanes, older)
            with spreader.spreading(), self.rewriting(spreader) if self.rewriting else nullcontext():
                return fn()

        try:
            with self.on_own_stream(), _capture_conditions():
                outputs = self._record(graph, spread if lanes else fn, generators)
            if spreader is not None:
                graph.race = plan.finish(graph.native, spreader, timed=self.branches == "auto")
            graph.native.instantiate()
        except BaseException as error:
            self.gave_up_lanes = bool(lanes) and isinstance(error, torch.OutOfMemoryError | DriverError)
            if self.gave_up_lanes:
                self.branches, self.rewriting = False, None
            if alone:
                self.release()
            raise
        self.memory += max(0, torch.cuda.memory_reserved(self.device) - before)
        return graph, outputs

    def release(self) -> None:
        """Destroy the graphs. Those of other backends on this stream become `closed` too."""
        if self._graphs:
            torch.cuda.synchronize(self.device)
        _destroy_with(self._graphs, self.stream.cuda_stream)
        self.memory = 0

    def _lanes(self) -> list[torch.cuda.Stream]:
        """None at all for a plain capture."""
        if not (self.branches or self.rewriting) or not plan.can_spread():
            return []
        if self.branches is not True and not plan.has_room(self.device):
            return []
        return plan.lanes_of(self.stream) if self.branches else [self.stream]

    def _record(self, graph: CudaGraph, fn: Callable[[], T], generators: Sequence[torch.Generator]) -> T:
        try:
            graph.native.capture_begin(self._pool, capture_error_mode="thread_local")
            outputs = fn()
        except BaseException:
            torch.cuda.set_stream(self.stream)  # the step may have left another one current
            if torch.cuda.is_current_stream_capturing():  # `capture_begin` can fail before or after that
                with suppress(RuntimeError):  # it only says that there was a previous error
                    self._end(graph, generators)
            raise
        self._end(graph, generators)
        return outputs

    def _end(self, graph: CudaGraph, generators: Sequence[torch.Generator]) -> None:
        dangling = lost_a_body()
        with suppress(RuntimeError):  # torch warns of an empty graph, and a filter would be every thread's
            if not checked(cu().cuStreamGetCaptureInfo(self.stream.cuda_stream))[3]:
                torch.zeros(1, device=self.device)
        try:
            graph.native.capture_end()
            if dangling:
                raise RuntimeError("a branch of cond failed due to a previous error during capture")
        except RuntimeError:
            abandon_capture(graph.native, self.device.index, self._pool)
            self._pool_holder = None  # the pinned allocator still records to it, and would refuse it
            self._leave_capture_mode(generators)
            raise
        _graphs_of_stream[self.stream.cuda_stream].append(graph)
        self._graphs.append(graph)
        self._pool_holder = self._pool_holder or graph

    def _leave_capture_mode(self, generators: Sequence[torch.Generator]) -> None:
        """In 2.11 a generator believes that it is capturing until some capture of its own ends well."""
        tiny = new_graph(generators)
        with torch.cuda.stream(torch.cuda.Stream(self.device, priority=-1)):
            tiny.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            tiny.capture_end()
