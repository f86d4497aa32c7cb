"""Styled lines, and the few ways the dashboard puts them together.

Colours are the terminal's own sixteen, on its own background, so light and dark themes both work.
Text is never parsed as markup.
"""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style

Line = list[Segment]
Part = str | tuple[str, Style] | Line

PLAIN = Style()
BOLD = Style(bold=True)
DIM = Style(dim=True)
REVERSE = Style(reverse=True)
RED = Style(color="red")
GREEN = Style(color="green")
YELLOW = Style(color="yellow")
BLUE = Style(color="blue")
MAGENTA = Style(color="magenta")
CYAN = Style(color="cyan")
KEY = CYAN + BOLD
DOT = (" · ", DIM)


def is_tiny(width: int, height: int) -> bool:
    """Too small a terminal for frames."""
    return width < 50 or height < 12


def line(*parts: Part) -> Line:
    segments: Line = []
    for part in parts:
        if isinstance(part, list):
            segments += part
        elif part:
            segments.append(Segment(part, PLAIN) if isinstance(part, str) else Segment(*part))
    return [segment for segment in segments if segment.text]


def length(part: Part) -> int:
    if isinstance(part, list):
        return sum([cell_len(segment.text) for segment in part])
    return cell_len(part if isinstance(part, str) else part[0])


def clip(part: Part, width: int) -> Line:
    """At most `width` cells, ending in an ellipsis if anything was cut."""
    whole = line(part)
    if length(whole) <= width:
        return whole
    return line(Segment.adjust_line_length(whole, width - 1, PLAIN), ("…", DIM)) if width > 0 else []


def fit(part: Part, width: int) -> Line:
    """Exactly `width` cells, flush left."""
    whole = line(part)
    spare = width - length(whole)
    if spare < 0:
        whole = clip(whole, width)
        spare = width - length(whole)
    return [*whole, Segment(" " * spare, PLAIN)] if spare > 0 else whole


def spread(left: Part, right: Part, width: int) -> Line:
    """`left` and `right` at the two edges; `left` gives way."""
    kept = clip(right, width)
    return line(fit(left, max(width - length(kept) - 1, 0)), " " * (width > length(kept)), kept)


def joined(parts: Iterable[Part], width: int = 10**6, gap: Part = DOT) -> Line:
    """The first of `parts`, and each of the others that there is room for."""
    whole: Line = []
    used, between = 0, length(gap)
    for part in parts:
        if (size := length(part)) and (not whole or used + between + size <= width):
            used += size + (between if whole else 0)
            whole += line(gap if whole else "", part)
    return whole if used <= width else clip(whole, width)


def flowed(parts: Iterable[Line], width: int) -> list[Line]:
    """`parts` in as few rows as hold them."""
    rows: list[Line] = []
    for part in filter(None, parts):
        if rows and length(rows[-1]) + length(DOT) + length(part) <= width:
            rows[-1] = line(rows[-1], DOT, part)
        else:
            rows.append(part)
    return rows


def labelled(label: str, value: str, style: Style = PLAIN) -> Line:
    return line((f"{label} ", DIM), (value, style))


def hints(keys: Iterable[tuple[str, str]], width: int = 10**6, gap: str = "  ") -> Line:
    return joined((line((key, KEY), f" {meaning}") for key, meaning in keys), width, gap)


def wrap(text: str, width: int, style: Style = PLAIN) -> list[Line]:
    width = max(width, 2)
    rows: list[str] = []
    for paragraph in text.split("\n"):
        if cell_len(paragraph) <= width:
            rows.append(paragraph)
        else:
            # textwrap counts characters, and some take two cells.
            for row in textwrap.wrap(paragraph, width, break_on_hyphens=False):
                rows += chop_cells(row, width)
    return [line((row, style)) for row in rows]


def hanging(label: Part, text: str, width: int, style: Style = PLAIN) -> list[Line]:
    """`text` wrapped to the right of `label`."""
    indent = length(label)
    rows = wrap(text, width - indent, style)
    return [line(" " * indent if index else label, row) for index, row in enumerate(rows)]


def bar(share: float, width: int, style: Style) -> Line:
    """Any share above nothing shows."""
    halves = max(round(min(share, 1) * width * 2), 1) if share > 0 and width > 0 else 0
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return line((filled, style), ("─" * (width - len(filled)), DIM))


def box(
    rows: Sequence[Line],
    width: int,
    height: int | None = None,
    *,
    title: Part = "",
    note: Part = "",
    foot: Part = "",
    edge: Style = DIM,
) -> list[Line]:
    """A frame round `rows`, which get `width - 4` cells. `note` sits top right and `foot` bottom left."""
    inner = max(width - 4, 0)
    left = line(" ", clip(title, inner - 2), " ") if length(title) else []
    right = line(" ", note, " ") if 0 < length(note) <= inner - length(left) - 3 else []
    rule = ("─" * (inner - length(left) - length(right)), edge)
    bottom = clip(foot, inner)
    body = block(rows, inner, len(rows) if height is None else height - 2)
    return [
        line(("╭─", edge), left, rule, right, ("─╮", edge)),
        *(line(("│ ", edge), row, (" │", edge)) for row in body),
        line(("╰─", edge), bottom, ("─" * (inner - length(bottom)) + "─╯", edge)),
    ]


def block(rows: Sequence[Line], width: int, height: int) -> list[Line]:
    """Exactly `width` by `height`."""
    return [fit(rows[y] if y < len(rows) else "", width) for y in range(height)]


def beside(*blocks: Sequence[Line]) -> list[Line]:
    return [line(*parts) for parts in zip(*blocks, strict=True)]


def shares(total: int, parts: int) -> list[int]:
    """`total` cells split as evenly as they can be."""
    return [total // parts + (index < total % parts) for index in range(parts)]


def overlay(below: list[Line], above: Sequence[Line], x: int, y: int) -> list[Line]:
    rows = list(below)
    for index, row in enumerate(above, max(y, 0)):
        if index < len(rows):
            end = x + length(row)
            before, _, after = Segment.divide([*rows[index], Segment(" " * (end + 1))], [x, end, 10**6])
            rows[index] = Segment.adjust_line_length(line(before, row, after), length(rows[index]), PLAIN)
    return rows


def dimmed(row: Line) -> Line:
    return line(("".join(segment.text for segment in row), DIM))


def around(selected: int, total: int, room: int) -> range:
    """The `room` rows of a list to show, with `selected` among them."""
    start = max(min(selected - room // 2, total - room), 0)
    return range(start, min(start + room, total))
