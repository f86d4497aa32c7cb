"""A profile's time by module, forward and backward."""

from collections import defaultdict
from functools import lru_cache

from ....core.protocol.events import Profiled
from ...text import number, one_line, seconds
from ..drawing import ink
from ..drawing.ink import BOLD, DIM, Line, line
from ..view import MODE_STYLES, View

_MOST_ROWS = 14  # the layers page has them all

_Times = tuple[float, float, float]  # forward, backward, kernels


@lru_cache(4)
def _dearest(profile: Profiled) -> list[tuple[str, int, _Times]]:
    """Names with their depths, each module before its parts, whose time is in its own."""
    sums: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for each in profile.modules:
        names = tuple(filter(None, each.path.split(".")))
        for depth in range(len(names) + 1):
            for at, value in enumerate((each.forward, each.backward, each.kernels)):
                sums[names[:depth]][at] += value
    kept = set(sorted(sums, key=lambda path: (-sum(sums[path][:2]), len(path)))[:_MOST_ROWS])
    first_seen = {path: at for at, path in enumerate(sums)}
    in_order = sorted(kept, key=lambda path: [first_seen[path[:depth]] for depth in range(len(path) + 1)])
    return [
        (path[-1] if path else "all modules", len(path), (sums[path][0], sums[path][1], sums[path][2]))
        for path in in_order
    ]


def by_module(view: View, profile: Profiled, width: int) -> list[Line]:
    style, dearest = MODE_STYLES[profile.mode], _dearest(profile)
    whole = sum(dearest[0][2][:2]) + profile.elsewhere or 1
    rows = [
        ink.joined([(view.mode_label(profile.mode), style + BOLD), ("by module", DIM)]),
        line((f"{'forward':>8} {'backward':>8} {'':8} {'count':>5}  module", DIM)),
    ]
    for name, depth, (forward, backward, kernels) in dearest:
        times = f"{seconds(forward):>8} {seconds(backward):>8} "
        bar = ink.bar((forward + backward) / whole, 8, style)
        rows.append(line(times, bar, f" {number(kernels, 3):>5}  ", " " * depth, one_line(name)))
    rest = ink.bar(profile.elsewhere / whole, 8, style)
    rows.append(line(f"{seconds(profile.elsewhere):>17} ", rest, " " * 8, ("loss, update and copies", DIM)))
    return [ink.clip(row, width) for row in rows]
