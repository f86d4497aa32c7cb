"""The help page."""

from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, KEY, MAGENTA, RED, YELLOW, Line, Part, line

_KEYS: dict[str, list[tuple[str, str]]] = {
    "The run": [
        ("m", "switch between graph and eager"),
        ("r", "reload edits and recapture"),
        ("space", "pause or resume"),
        ("c", "write a checkpoint"),
        ("v", "verify graph against eager"),
        ("q", "quit: stop, or leave running"),
    ],
    "Pages": [
        ("d", "the doctor's findings"),
        ("e", "edit a finding in $EDITOR"),
        ("p", "profile a few steps' kernels"),
        ("o", "all events and output"),
        ("g", "all gauges, and every rank"),
        ("esc", "back to the charts"),
    ],
    "Charts": [
        ("tab", "next metric (shift+tab: back)"),
        ("l", "log or linear axis"),
        ("+ -", "zoom in on recent steps, or out"),
        ("0", "show the whole run"),
    ],
}
_LEGEND: list[tuple[Part, str]] = [
    (("⠒⠒⠒", CYAN + BOLD), "smoothed value"),
    (("⣿⣿⣿", CYAN + DIM), "every step, lowest to highest"),
    (("◆", MAGENTA), "validation"),
    (("!", RED + BOLD), "a NaN or an infinity"),
    (line(("·", BLUE), " ", ("╍", YELLOW), " ", ("━", GREEN)), "warmup, eager, graph"),
    (("R", MAGENTA + BOLD), "a recapture"),
]


def manual(width: int) -> list[Line]:
    def section(title: str, entries: list[tuple[Part, str]]) -> list[Line]:
        return [line((title, BOLD)), *(line(ink.fit(mark, 6), meaning) for mark, meaning in entries), []]

    run, pages, charts = (
        section(title, [((key, KEY), meaning) for key, meaning in keys]) for title, keys in _KEYS.items()
    )
    legend = section("Marks", _LEGEND)
    note = "Without a GPU, graph mode replays a cpu tape, whose times say nothing of CUDA."
    if width < 74:
        return [*run, *pages, *charts, *legend, *ink.wrap(note, width, DIM)]
    left, right, half = [*run, *charts], [*pages, *legend], min(width // 2 + 1, 48)
    height = max(len(left), len(right))
    columns = ink.beside(ink.block(left, half, height), ink.block(right, width - half, height))
    return [*columns, *ink.wrap(note, width, DIM)]
