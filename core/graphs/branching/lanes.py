"""Which lane an op goes on, and what it must wait for. A lane is a stream, with its own free memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Mark(NamedTuple):
    """The moment at which an op has finished."""

    lane: int
    clock: tuple[int, ...]  # how many ops of each lane have certainly finished by then
    nodes: tuple[int, ...]  # to wait for it, a node depends on these
    time: float  # a guess, counted in small kernels

    def covers(self, other: "Mark") -> bool:
        return self.clock[other.lane] >= other.clock[other.lane]


@dataclass(eq=False)
class Uses:
    """Of one piece of memory."""

    address: int
    owner: int  # the lane that gets it back when it is freed
    born: Mark | None  # until then, the owner may have had something else in it
    written: Mark | None = None
    read: dict[int, Mark] = field(default_factory=dict)  # by lane, since it was written
    writes: int = 0
    count: int = 0  # reads too

    def all(self) -> list[Mark]:
        return [each for each in (self.born, self.written, *self.read.values()) if each is not None]


def _latest(marks: Iterable[Mark]) -> list[Mark]:
    """Those that no other covers."""
    kept: list[Mark] = []
    for mark in marks:
        if not any(each.covers(mark) for each in kept):
            kept = [*(each for each in kept if not mark.covers(each)), mark]
    return kept


def _nodes(marks: Iterable[Mark]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(node for mark in _latest(marks) for node in mark.nodes))


def hazards(reads: Iterable[Uses], writes: Iterable[Uses]) -> list[Mark]:
    """What must have finished before an op that reads and writes these."""
    written = [each.written for each in reads if each.written is not None]
    return _latest([*written, *(mark for each in writes for mark in each.all())])


def note(mark: Mark, reads: Iterable[Uses], writes: Iterable[Uses]) -> None:
    for each in reads:
        each.read[mark.lane], each.count = mark, each.count + 1
    for each in writes:
        each.born, each.written, each.read = None, mark, {}
        each.writes, each.count = each.writes + 1, each.count + 1


class Lanes:
    def __init__(self, count: int, nodes: tuple[int, ...]) -> None:
        self.tails = [Mark(0, (0,) * count, nodes, 0.0)] * count

    def choose(self, after: Sequence[Mark], among: int) -> int:
        """Of the first `among`, one on which the op starts soonest: if it can, straight after an input."""
        ready = max((each.time for each in after), default=0.0)

        def delay(lane: int) -> tuple[float, bool, float]:
            tail = self.tails[lane]
            return max(ready, tail.time), not any(each.covers(tail) for each in after), -tail.time

        return min(range(min(among, len(self.tails))), key=delay)

    def wait(self, lane: int, after: Iterable[Mark]) -> Mark:
        """Whatever comes next on `lane` comes after those."""
        marks = [self.tails[lane], *after]
        clock = [max(counts) for counts in zip(*(each.clock for each in marks), strict=True)]
        clock[lane] += 1
        self.tails[lane] = Mark(lane, tuple(clock), _nodes(marks), max(each.time for each in marks))
        return self.tails[lane]

    def ran(self, lane: int, nodes: tuple[int, ...], cost: float) -> Mark:
        """Straight after `wait`: the op has ended in `nodes`."""
        self.tails[lane] = self.tails[lane]._replace(nodes=nodes, time=self.tails[lane].time + cost)
        return self.tails[lane]

    def barrier(self, nodes: tuple[int, ...]) -> Mark:
        """Work that came after all lanes has ended in `nodes`."""
        self.wait(0, self.tails)
        self.tails = [self.ran(0, nodes, 1.0)] * len(self.tails)
        return self.tails[0]

    def ends(self) -> tuple[int, ...]:
        return _nodes(self.tails)

    def may_reuse(self, memory: Uses) -> bool:
        """Whether its owner could put something else in it now."""
        return all(map(self.tails[memory.owner].covers, memory.all()))
