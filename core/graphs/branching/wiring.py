"""The edges of a graph, during its capture and afterwards. It takes the driver of CUDA 12.3 or later.

Through ctypes: cuda-bindings changes these signatures by version, and gives edge data that it has freed.
"""

import ctypes
import heapq
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64
from functools import cache
from itertools import pairwise

from ..driver import DriverError

Edges = dict[tuple[int, int], int]  # with their eight bytes of data; 0 is a plain edge

_SET_DEPENDENCIES = 1
_KERNEL, _COPY, _FILL, _EMPTY = 0, 1, 2, 5  # kinds of node
_FILL_PARAMS, _KERNEL_PARAMS = struct.Struct("PNIINN"), struct.Struct("P7I4P")


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def can_rewire() -> bool:
    try:
        return hasattr(_library(), "cuStreamGetCaptureInfo_v3")
    except OSError:
        return False


def _call(name: str, handle: int, *args: object) -> None:
    if status := getattr(_library(), name)(c_uint64(handle), *args):
        raise DriverError(f"the CUDA driver answered {name} with error {status}")


def _array(values: Sequence[int]) -> "ctypes.Array[c_uint64]":
    return (c_uint64 * len(values))(*values)


def tail_of(stream: int) -> tuple[int, ...]:
    """The nodes that the next one captured on `stream` will depend on."""
    nodes, data, count = ctypes.POINTER(c_uint64)(), c_uint64(), c_size_t()
    outputs = (byref(c_int()), None, None, byref(nodes), byref(data), byref(count))
    _call("cuStreamGetCaptureInfo_v3", stream, *outputs)
    return tuple(nodes[: count.value])


def set_tail(stream: int, nodes: Sequence[int]) -> None:
    given = _array(nodes) if nodes else None
    _call(
        "cuStreamUpdateCaptureDependencies_v2", stream, given, None, c_size_t(len(nodes)), _SET_DEPENDENCIES
    )


def one_chain(nodes: Sequence[int], edges: Edges) -> Edges:
    """The same work in a row, as near to the order of `nodes` as the edges allow."""
    place, later = {node: at for at, node in enumerate(nodes)}, defaultdict(list)
    for first, second in edges:
        later[first].append(second)
    waiting = Counter(second for _, second in edges)
    ready, order = [at for at, node in enumerate(nodes) if not waiting[node]], []
    while ready:
        order.append(node := nodes[heapq.heappop(ready)])
        for each in later[node]:
            waiting[each] -= 1
            if not waiting[each]:
                heapq.heappush(ready, place[each])
    return {pair: edges.get(pair, 0) for pair in pairwise(order)}


def bypassing(dropped: Iterable[int], edges: Edges) -> Edges:
    """Without those nodes, and with every order that went through them."""
    edges, earlier, later = dict(edges), defaultdict(set), defaultdict(set)
    for first, second in edges:
        later[first].add(second)
        earlier[second].add(first)
    for node in dropped:
        firsts, seconds = earlier.pop(node, set()), later.pop(node, set())
        for first in firsts:
            del edges[first, node]
            later[first] = later[first] - {node} | seconds
        for second in seconds:
            del edges[node, second]
            earlier[second] = earlier[second] - {node} | firsts
        edges.update({(first, second): 0 for first in firsts for second in seconds})
    return edges


def _kind(node: int) -> int:
    _call("cuGraphNodeGetType", node, byref(kind := c_int()))
    return kind.value


class Wiring:
    """Of a captured graph. A change counts from its next instantiation."""

    def __init__(self, graph: int) -> None:
        self._graph, count = graph, c_size_t()
        _call("cuGraphGetNodes", graph, None, byref(count))
        nodes = (c_uint64 * count.value)()
        if count.value:
            _call("cuGraphGetNodes", graph, nodes, byref(count))
        _call("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
        firsts, seconds, data = ((c_uint64 * count.value)() for _ in range(3))
        if count.value:
            _call("cuGraphGetEdges_v2", graph, firsts, seconds, data, byref(count))
        self.nodes: list[int] = list(nodes)
        self._kinds = {node: _kind(node) for node in self.nodes}
        self.edges: Edges = dict(zip(zip(firsts, seconds, strict=True), data, strict=True))

    @property
    def editable(self) -> bool:
        """CUDA restricts graphs that allocate memory or have conditional nodes."""
        return {_KERNEL, _COPY, _FILL, _EMPTY}.issuperset(self._kinds.values())

    @property
    def is_chain(self) -> bool:
        return one_chain(self.nodes, self.edges).keys() <= self.edges.keys()

    def connect(self, edges: Edges) -> None:
        self._change("cuGraphRemoveDependencies_v2", self.edges.items() - edges.items())
        self._change("cuGraphAddDependencies_v2", edges.items() - self.edges.items())
        self.edges = edges

    def drop(self, nodes: set[int]) -> None:
        self.connect(bypassing(nodes, self.edges))
        for node in nodes:
            _call("cuGraphDestroyNode", node)
        self.nodes = [each for each in self.nodes if each not in nodes]

    def fills(self) -> dict[int, tuple[int, int, bytes]]:
        """The memset nodes of one row: its address, its size, and four bytes to repeat."""
        found, params = {}, ctypes.create_string_buffer(_FILL_PARAMS.size)
        for node in (each for each in self.nodes if self._kinds[each] == _FILL):
            _call("cuGraphMemsetNodeGetParams", node, params)
            address, _, value, size, width, height = _FILL_PARAMS.unpack(params)
            if width and height == 1:
                found[node] = address, width * size, value.to_bytes(4, "little")[:size] * (4 // size)
        return found

    def new_kernel(self, function: int, blocks: int, threads: int, argument: bytes) -> int:
        node, value = c_uint64(), ctypes.create_string_buffer(argument)
        pointers = _array([ctypes.addressof(value)])
        params = _KERNEL_PARAMS.pack(
            function, blocks, 1, 1, threads, 1, 1, 0, ctypes.addressof(pointers), 0, 0, 0
        )
        _call(
            "cuGraphAddKernelNode_v2", ctypes.addressof(node), c_uint64(self._graph), None, c_size_t(), params
        )
        self._kinds[node.value] = _KERNEL
        return node.value

    def replace(self, new: dict[int, int]) -> None:
        """Each key gives its place and its edges to its value."""
        old = self.nodes
        self.nodes = [one for each in old for one in dict.fromkeys((each, new.get(each, each)))]
        self.connect({(new.get(a, a), new.get(b, b)): data for (a, b), data in self.edges.items()})
        self.drop(set(new))

    def _change(self, name: str, edges: Iterable[tuple[tuple[int, int], int]]) -> None:
        place = {node: at for at, node in enumerate(self.nodes)}
        # The driver lays the branches out by the order of the edges, so that must not be left to chance.
        rows = sorted(((*pair, data) for pair, data in edges), key=lambda row: (place[row[1]], place[row[0]]))
        if rows:
            _call(name, self._graph, *map(_array, zip(*rows, strict=True)), c_size_t(len(rows)))
