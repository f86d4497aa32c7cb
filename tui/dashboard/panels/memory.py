"""Where the memory is."""

from ....core.protocol.memory import PARTS
from ...text import count, one_line, plain, size
from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, RED, Line, line
from ..view import View

_FOREIGN = ("driver", "cuda", "others", "unknown", "process")


def split(view: View, width: int) -> list[Line]:
    memory = view.state.memory
    if memory is None:
        return [line(("This run recorded no split of its memory." if view.over else "No figures yet.", DIM))]
    whose = "the process's" if "process" in memory.parts else "the GPU's"
    head = f"{size(memory.used)} of {size(memory.total)} in use"
    rows = [ink.joined([(head, BOLD), (f"{whose}, after step {count(memory.step)}", DIM)], width), []]
    if memory.exhausted:
        advice = ink.hanging(("Out of memory. ", RED + BOLD), plain(memory.advice), width, GREEN)
        rows = [*advice, [], *rows]
    labels = {name: one_line(PARTS.get(name, name)) for name in memory.parts}
    room, largest = max(map(ink.length, labels.values()), default=0), max([1, *memory.parts.values()])
    for name, value in memory.parts.items():
        figures = f" {size(value):>8} {value / max(memory.used, 1):>4.0%}  "
        bar = ink.bar(
            value / largest, min(width - room - len(figures), 48), BLUE if name in _FOREIGN else CYAN
        )
        rows.append(line(ink.fit(labels[name], room), figures, bar))
    if "graphs" in memory.parts and not memory.exhausted:
        note = "A replayed step's activations, and the gradients that it drops, are part of graphs."
        rows += [[], *ink.wrap(note, width, DIM)]
    return rows
