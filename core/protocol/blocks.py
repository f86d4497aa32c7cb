"""Many small Steps into few large ones, and large ones into buckets."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from .events import Event, Rewound, Started, StatusChanged, Steps
from .history import Buckets, Series
from .state import Reset, Totals

_BLOCK_BYTES = 1 << 20
BLOCK_SECONDS = 0.12  # the most between the parts of a block in a journal
BARRIERS = (Rewound, Reset, Started, StatusChanged, Totals)  # steps must not move across these


def coalesce(events: Iterable[Event], seconds: float = math.inf) -> list[Event]:
    """Join consecutive steps, of any size, into blocks of 1 MiB at most, each in its first part's place.

    A block has its last part's time, which is within `seconds` of its first part's.
    """
    joined: list[Event] = []
    parts: list[Steps] = []
    place = following = size = 0

    def close_block() -> None:
        if len(parts) > 1:
            values, modes = b"".join([p.values for p in parts]), b"".join([p.modes for p in parts])
            followed = b""
            if any(p.followed for p in parts):
                followed = b"".join([p.followed or bytes(len(p.modes)) for p in parts])
            joined[place] = Steps(
                parts[0].first, parts[0].names, values, modes, followed, time=parts[-1].time
            )
        parts.clear()

    for event in events:
        if type(event) is not Steps:
            if isinstance(event, BARRIERS):
                close_block()
            joined.append(event)
            continue
        size += len(event.values)
        follows = parts and event.first == following and event.time - parts[0].time <= seconds
        if follows and size <= _BLOCK_BYTES and event.names == parts[0].names:
            parts.append(event)
        else:
            close_block()
            joined += _split(event)
            place, size = len(joined) - 1, len(event.values)
            if size <= _BLOCK_BYTES:
                parts.append(event)
        following = event.first + len(event.modes)
    close_block()
    return joined


def _split(steps: Steps) -> list[Steps]:
    if len(steps.values) <= _BLOCK_BYTES:
        return [steps]
    count = max(1, _BLOCK_BYTES // (4 * len(steps.names)))
    return [part(steps, start, start + count) for start in range(0, len(steps.modes), count)]


def part(steps: Steps, start: int, stop: int) -> Steps:
    """Rows `start` to `stop`, as in a slice."""
    row = 4 * len(steps.names)
    values, modes = steps.values[start * row : stop * row], steps.modes[start:stop]
    return Steps(steps.first + start, steps.names, values, modes, steps.followed[start:stop], time=steps.time)


def gathered(blocks: Iterable[Steps | Buckets], first: int, last: int, width: int) -> Series:
    """Steps `first` to `last` in buckets of `width`.

    Metrics logged at different rates make a block of every few steps, so those with the same names are
    reduced together.
    """
    parts, by_names = [Series.empty()], defaultdict(list)
    for block in blocks:
        if isinstance(block, Buckets):
            parts.append(Series.of(block).between(first, last))
        elif first <= block.first and block.last <= last:
            by_names[block.names].append(block)
        elif first <= block.last and block.first <= last:
            by_names[block.names].append(part(block, max(first - block.first, 0), last - block.first + 1))
    for names, alike in by_names.items():
        whole = Steps(1, names, b"".join([each.values for each in alike]), b"".join([e.modes for e in alike]))
        counts = np.array([len(each.modes) for each in alike])
        shifts = np.array([each.first for each in alike]) - (np.cumsum(counts) - counts)
        numbers = np.repeat(shifts, counts) + np.arange(len(whole.modes))
        starts = np.flatnonzero(np.diff((numbers - 1) // width, prepend=-1))
        parts.append(Series.reduced(whole, starts, numbers[starts]))
    return Series.joined(parts).in_buckets_of(width)


def for_viewers(steps: Steps, before: Totals, buckets: int = 256) -> list[Event]:
    """The steps themselves if they are few; else about `buckets` buckets, and the exact totals."""
    if len(steps.modes) <= 2 * buckets:
        return [steps]
    width = 1 << (len(steps.modes) // buckets).bit_length()
    return [Series.coarse(steps, width).to_event(steps.time), before.after(steps)]
