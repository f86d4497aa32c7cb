"""The kernel profile, eager beside graph."""

from ....core.protocol.events import Profiled
from ...text import count, counted, number, one_line, seconds
from ..drawing import ink
from ..drawing.ink import BOLD, CYAN, DIM, KEY, Line, line
from ..view import MODE_STYLES, View
from .header import spinner
from .module_times import by_module

_MODES = ("eager", "graph")
_CELL = 12


def report(view: View, width: int) -> list[Line]:
    profiles = [view.state.profiles[mode] for mode in _MODES if mode in view.state.profiles]
    rows = _summary(view, profiles) if profiles else []
    for profile in profiles:
        label = (f"{view.mode_label(profile.mode)} trace".ljust(16), DIM)
        rows += ink.hanging(label, one_line(profile.trace), width) if profile.trace else []
    if advice := _advice(view, profiles):
        rows += [[], advice] if rows else [advice]
    for table, shown in ((by_module, [each for each in profiles if each.modules]), (_table, profiles)):
        if len(shown) == 2 and width >= 96:
            half = (width - 3) // 2
            left, right = (table(view, profile, half) for profile in shown)
            height = max(len(left), len(right))
            rows += [[], *ink.beside(ink.block(left, half + 3, height), ink.block(right, half, height))]
        else:
            for profile in shown:
                rows += [[], *table(view, profile, width)]
    return rows


def _advice(view: View, profiles: list[Profiled]) -> Line:
    if view.over:
        return [] if profiles else line(("This run was not profiled.", DIM))
    if "profile" in view.awaited:
        return line((f"{spinner(view)} profiling a few steps", CYAN))
    if len(profiles) == 1:
        other = view.mode_label("graph" if profiles[0].mode == "eager" else "eager")
        return line(
            ("Press ", DIM), ("m", KEY), (", then ", DIM), ("p", KEY), (f", to compare with {other}.", DIM)
        )
    return [] if profiles else line(("No profile yet.", DIM))


def _summary(view: View, profiles: list[Profiled]) -> list[Line]:
    def row(label: str, values: list[str]) -> Line:
        return line((label.ljust(16), DIM), *(value.rjust(_CELL) for value in values))

    heads = [(view.mode_label(each.mode).rjust(_CELL), MODE_STYLES[each.mode] + BOLD) for each in profiles]
    rows = [
        line(" " * 16, *heads),
        row("time a step", [seconds(each.seconds) for each in profiles]),
        row(f"{_noun(view)}s a step", [number(each.kernels_per_step) for each in profiles]),
    ]
    if any(each.idle is not None for each in profiles):
        rows.append(row("GPU idle", ["-" if each.idle is None else f"{each.idle:.0%}" for each in profiles]))
    return rows


def _noun(view: View) -> str:
    return "op" if view.state.on_tape else "kernel"


def _table(view: View, profile: Profiled, width: int) -> list[Line]:
    style = MODE_STYLES[profile.mode]
    taken = f"{counted(profile.steps, 'step')} at step {count(profile.step)}"
    rows = [
        ink.joined([(view.mode_label(profile.mode), style + BOLD), (taken, DIM)]),
        line((f"{'time':>8} {'':8} {'count':>5}  {_noun(view)}", DIM)),
    ]
    longest = max((kernel.seconds for kernel in profile.top), default=0) or 1
    for kernel in profile.top:
        figures = line(seconds(kernel.seconds).rjust(8), " ", ink.bar(kernel.seconds / longest, 8, style))
        name = one_line(kernel.name).removeprefix("void ").replace("at::native::", "")
        name = name.replace("(anonymous namespace)::", "")
        rows.append(ink.clip(line(figures, f" {number(kernel.count, 3):>5}  ", name), width))
    return rows
