"""Take the dashboard's picture, from a live run or a run folder.

    python docs/screenshot.py linear --press 10s m 3s m 5s r 10s

Braille and rules are drawn as shapes, and each letter is placed by itself, so the picture needs no
particular font.
"""

import argparse
import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from rich.cells import cell_len
from rich.color import Color, blend_rgb
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.strip import Strip

from cgtop.core.runs.errors import RunError
from cgtop.core.runs.folder import find_run
from cgtop.core.runs.local import LocalFeed
from cgtop.tui.dashboard.app import Dashboard
from cgtop.tui.dashboard.drawing.plot import BRAILLE, DOT_BITS

W, H, MARGIN = 9, 20, 14  # a cell, and the border round the screen
FONT = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace"


def theme(colours: str) -> TerminalTheme:
    background, foreground, *ansi = (tuple(bytes.fromhex(each)) for each in colours.split())
    return TerminalTheme(background, foreground, ansi)


DARK = theme("11151c dbe2ea 484f58 ff7b72 56d364 e3b341 6ca8ff d2a8ff 56d4dd dbe2ea")
LIGHT = theme("ffffff 1f2328 24292f cf222e 1a7f37 9a6700 0969da 8250df 1b7c83 6e7781")

# Glyph: stroke width, and a path from the centre of the cell.
RULES = {
    "─": (1.2, f"m{-W / 2} 0h{W}"),
    "━": (5, f"m{-W / 2} 0h{W}"),
    "╸": (5, f"m{-W / 2} 0h{W / 2}"),
    "╍": (5, f"m{-W / 2} 0h{W / 3}m{W / 6} 0h{W / 3}"),
    "│": (1.2, f"m0 {-H / 2}v{H}"),
    "▌": (4, f"m0 {-H / 2}v{H}"),
    "╭": (1.2, f"m0 {H / 2}v{(W - H) / 2}q0 {-W / 2} {W / 2} {-W / 2}"),
    "╮": (1.2, f"m0 {H / 2}v{(W - H) / 2}q0 {-W / 2} {-W / 2} {-W / 2}"),
    "╰": (1.2, f"m0 {-H / 2}v{(H - W) / 2}q0 {W / 2} {W / 2} {W / 2}"),
    "╯": (1.2, f"m0 {-H / 2}v{(H - W) / 2}q0 {W / 2} {-W / 2} {W / 2}"),
}


def colours(style: Style, palette: TerminalTheme) -> tuple[str, str | None]:
    ink, paper = (style.color or Color.default()).get_truecolor(palette), palette.background_color
    if style.dim:
        ink = blend_rgb(ink, paper, 0.48)
    return (paper.hex, ink.hex) if style.reverse else (ink.hex, None)


def dots(glyph: str, x: int, y: int) -> Iterator[str]:
    for row, pair in enumerate(DOT_BITS):
        for column, bit in enumerate(pair):
            if (ord(glyph) - BRAILLE) & bit:
                yield f"M{x + (column + 0.5) * W / 2:g} {y + (row + 0.5) * H / 4:g}h.01"


def svg(rows: Sequence[Strip], palette: TerminalTheme) -> str:
    fills, texts = [], []
    paths: dict[tuple[str, float, str], list[str]] = defaultdict(list)
    for index, row in enumerate(rows):
        x, y = MARGIN, MARGIN + index * H
        for text, style, _ in row:
            style = style or Style()
            ink, paper = colours(style, palette)
            if paper:
                fills.append(
                    f'<rect x="{x}" y="{y}" width="{cell_len(text) * W}" height="{H}" fill="{paper}"/>'
                )
            letters = []
            for glyph in text:
                if BRAILLE <= ord(glyph) < BRAILLE + 256:
                    paths[ink, 3.2 if style.bold else 2.6, "round"] += dots(glyph, x, y)
                elif glyph in RULES:
                    weight, path = RULES[glyph]
                    paths[ink, weight, "butt"].append(f"M{x + W / 2:g} {y + H / 2:g}{path}")
                elif glyph != " ":
                    letters.append(f'<tspan x="{x}">{escape(glyph)}</tspan>')
                x += W * cell_len(glyph)
            if letters:
                bold = ' font-weight="bold"' if style.bold else ""
                texts.append(f'<text y="{y + 15}" fill="{ink}"{bold}>{"".join(letters)}</text>')
    width, height = rows[0].cell_length * W + 2 * MARGIN, len(rows) * H + 2 * MARGIN
    strokes = [
        f'<path fill="none" stroke="{ink}" stroke-width="{weight}" stroke-linecap="{cap}" d="{"".join(d)}"/>'
        for (ink, weight, cap), d in paths.items()
    ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="{FONT}" font-size="15"><title>The cgtop dashboard</title>'
        f'<rect width="{width}" height="{height}" rx="10" fill="{palette.background_color.hex}"/>'
    )
    return "\n".join([opening, *fills, *strokes, *texts, "</svg>\n"])


async def photograph(folder: Path, size: tuple[int, int], presses: list[str]) -> list[Strip]:
    feed = LocalFeed(folder)
    app = Dashboard(feed)
    try:
        async with app.run_test(size=size) as pilot:
            while app.view.link.state == "connecting":
                await pilot.pause(0.1)
            for press in presses:
                if re.fullmatch(r"[\d.]+s", press):
                    await pilot.pause(float(press[:-1]))
                else:
                    await pilot.press(press)
            await pilot.pause(0.3)
            canvas = app.screen.query_one("Canvas")
            return canvas.render_lines(canvas.size.region)
    finally:
        feed.close()


def size(text: str) -> tuple[int, int]:
    columns, rows = text.split("x")
    return int(columns), int(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", help="a run's name or folder")
    parser.add_argument("--press", nargs="*", default=[], metavar="KEY", help="keys, and waits such as 3s")
    parser.add_argument("--size", type=size, default="120x36")
    parser.add_argument("--light", action="store_true")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("dashboard.svg"))
    options = parser.parse_args()
    try:
        rows = asyncio.run(photograph(find_run(options.run), options.size, options.press))
    except RunError as error:
        parser.error(str(error))
    options.output.write_text(svg(rows, LIGHT if options.light else DARK), encoding="utf-8")
    print(options.output)


if __name__ == "__main__":
    main()
