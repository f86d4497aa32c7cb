"""The help page."""

from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, KEY, MAGENTA, RED, YELLOW, Line, Part, line

_KEYS: dict[str, list[tuple[str, str]]] = {
    "The run": [
        ("m", "switch between graph and eager"),
        ("r", "reload edits and recapture"),
        ("space", "pause or resume"),
        ("c", "write a checkpoint"),
        ("L", "set the learning rate"),
        ("v", "verify graph against eager"),
        ("q", "quit: stop, or leave running"),
    ],
    "Pages": [
        ("a /", "all metrics; filter them"),
        ("i", "command, config and versions"),
        ("d", "findings, and what they cost"),
        ("e", "edit a finding in $EDITOR"),
        ("t u", "layers; memory"),
        ("p", "profile by module and kernel"),
        ("o g", "events and output; gauges"),
        ("esc", "back; put the cursor away"),
    ],
    "Moving in a chart": [
        ("← →", "move the cursor (shift: far)"),
        ("+ -", "zoom in or out"),
        ("z 0", "single steps; the whole run"),
        ("[ ]", "pan"),
        (":", "go to a step (home: the first)"),
        ("end", "follow the latest steps"),
        ("n N", "next or previous spike"),
        ("f", "find NaNs, skips or captures"),
    ],
    "Drawing": [
        ("tab", "next metric (shift+tab: back)"),
        ("l s", "log axis; smoothing"),
        ("x", "steps or time"),
    ],
    "Several runs": [
        ("↑ ↓", "choose the run to steer (▶)"),
        ("1-9", "the same, on any page"),
        ("enter", "show it alone, or all again"),
    ],
}
_LEGEND: list[tuple[Part, str]] = [
    (("⠒⠒⠒", CYAN + BOLD), "smoothed value"),
    (("⣿⣿⣿", CYAN + DIM), "every step, lowest to highest"),
    (("◆", MAGENTA), "validation"),
    (("!", RED + BOLD), "a NaN or an infinity"),
    (line(("·", BLUE), " ", ("╍", YELLOW), " ", ("━", GREEN)), "warmup, eager, graph"),
    (("GRAPH", GREEN + BOLD), "sealed: the step's Python is skipped; followed: it runs too"),
    (("R", MAGENTA + BOLD), "a recapture"),
    ("≈", "the mean of several steps, where the single one cannot be had"),
    ("*", "the best validation among the runs"),
]


def manual(width: int) -> list[Line]:
    def section(title: str, entries: list[tuple[Part, str]]) -> list[Line]:
        return [line((title, BOLD)), *(line(ink.fit(mark, 6), meaning) for mark, meaning in entries), []]

    run, pages, moving, drawing, several = (
        section(title, [((key, KEY), meaning) for key, meaning in keys]) for title, keys in _KEYS.items()
    )
    legend = section("Marks", _LEGEND)
    note = "Without a GPU, graph mode replays a cpu tape, whose times say nothing of CUDA."
    if width < 74:
        return [*run, *pages, *moving, *drawing, *several, *legend, *ink.wrap(note, width, DIM)]
    left, right, half = [*run, *moving], [*pages, *drawing, *several], min(width // 2 + 1, 48)
    height = max(len(left), len(right))
    columns = ink.beside(ink.block(left, half, height), ink.block(right, width - half, height))
    return [*columns, *legend, *ink.wrap(note, width, DIM)]
