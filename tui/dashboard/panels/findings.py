"""The doctor's findings: a list, and for one of them the cause, the fix, the source, stack and tensors."""

import textwrap
from functools import lru_cache
from pathlib import PurePosixPath

from rich.console import Console

from ....core.protocol.findings import Finding, dearest_first, errors_first
from ...text import EFFECTS, HANDLED, cost, is_handled, one_line, plain, seconds, shorten_paths
from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, RED, Line, line

_LABEL = 9
_SHARED = " That is the host's time in the whole step, which all such lines share."


def in_order(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Errors, an overflow, notes from the dearest down, and then what needs nothing."""
    return errors_first(
        sorted(dearest_first(findings), key=lambda each: (is_handled(each), each.code != "overflow"))
    )


def _colour(finding: Finding) -> ink.Style:
    return (
        RED
        if finding.severity == "error" or finding.code == "overflow"
        else GREEN
        if is_handled(finding)
        else BLUE
    )


def _code(finding: Finding) -> str:
    return HANDLED if is_handled(finding) else one_line(finding.code)


def _kind(finding: Finding) -> str:
    return EFFECTS[finding.effect] if finding.effect else _code(finding)


def _weight(finding: Finding) -> str:
    """Its time a step if it has an effect, and else its severity."""
    if finding.effect:
        return "" if finding.seconds is None else seconds(finding.seconds)
    return "ok" if is_handled(finding) else finding.severity


def _cost(finding: Finding) -> str:
    if not finding.effect:
        return ""
    shared = _SHARED if finding.effect == "python" and finding.seconds is not None else ""
    return f"It {cost(finding)}.{shared}"


def listing(findings: tuple[Finding, ...], selected: int, width: int, height: int) -> list[Line]:
    places = [one_line(PurePosixPath(finding.place).name) for finding in findings]
    place_width = min(max(map(ink.length, places)), width // 3)
    code_width = min(max(len(_kind(finding)) for finding in findings), width // 3)
    weight_width = max(5, *(len(_weight(finding)) for finding in findings))
    rows = []
    for index in ink.around(selected, len(findings), height):
        finding, weight = findings[index], BOLD if index == selected else ink.PLAIN
        weighs = (str.rjust if finding.effect else str.ljust)(_weight(finding), weight_width)
        parts: list[ink.Part] = [
            line(("▶ " if index == selected else "  ", ink.KEY), (weighs, _colour(finding))),
            ink.fit((_kind(finding), weight), code_width),
            ink.fit((places[index], CYAN + weight), place_width),
            "" if finding.rank is None else f"rank {finding.rank}",
            (one_line(finding.message), ink.PLAIN if index == selected else DIM),
        ]
        rows.append(ink.joined(parts, gap="  "))
    return rows


def title(finding: Finding, folder: str) -> Line:
    rank = "" if finding.rank is None else f"rank {finding.rank}"
    place = (shorten_paths(one_line(finding.place), folder), CYAN)
    return ink.joined([(_code(finding), _colour(finding) + BOLD), rank, place])


@lru_cache(16)
def detail(finding: Finding, folder: str, width: int, context: int) -> list[Line]:
    """`context` is the most lines of source to show on each side of the finding's."""

    def field(label: str, text: str, style: ink.Style = ink.PLAIN) -> list[Line]:
        return ink.hanging((label.ljust(_LABEL), DIM), plain(text), width, style) if text else []

    rows = [
        *field("cause", finding.message, BOLD),
        *field("cost", _cost(finding)),
        *field("fix", finding.fix.strip(), GREEN),
    ]
    if is_handled(finding):
        rows = [*field("what", finding.message, BOLD), *field("fix", "None is needed.", GREEN)]
    if finding.source:
        rows += [[], *_source(finding, context)]
    names = max((len(name) for name, _ in finding.tensors), default=0)
    facts = [
        *field("op", finding.op),
        *field("module", finding.module),
        *field("tensors", "\n".join(f"{name.ljust(names)}  {kind}" for name, kind in finding.tensors)),
    ]
    for index, frame in enumerate(finding.stack):
        place = shorten_paths(f"{frame.file}:{frame.line}", folder)
        facts += field("" if index else "stack", f"{place} in {frame.function}")
        facts += field("", f"  {frame.code.strip()}" if frame.code else "", DIM)
    return [*rows, [], *facts] if facts else rows


def _source(finding: Finding, context: int) -> list[Line]:
    from rich.syntax import Syntax  # the lexer is slow to load, and most runs have no findings

    source = textwrap.dedent(plain(finding.source)).rstrip("\n")
    # Despite its name, this theme keeps to the eight colours that read well on any background.
    highlighted = Syntax(source, "python", theme="ansi_light").highlight(source)
    console, rows = Console(), []
    for number, text in enumerate(highlighted.split("\n"), finding.source_start or 1):
        if finding.line and abs(number - finding.line) > context:
            continue
        code = ink.line(*((each.text, each.style or ink.PLAIN) for each in text.render(console)))
        if number == finding.line:
            code = ink.line(*((each.text, BOLD + each.style) for each in code))
            rows.append(line((f"▶{number:>5} ▌ ", _colour(finding) + BOLD), code))
        else:
            rows.append(line((f"{number:>6} │ ", DIM), code))
    return rows
