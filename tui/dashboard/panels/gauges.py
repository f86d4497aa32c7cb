"""Step time, graph, GPU and host figures. Each field shows if it was measured, and is left out if not."""

import math
from itertools import product

import numpy as np

from ....core.protocol import events as ev
from ...text import count, counted, number, one_line, seconds, size, tally
from ..drawing import ink
from ..drawing.ink import BLUE, BOLD, CYAN, DIM, GREEN, KEY, RED, YELLOW, Line, labelled, line
from ..drawing.plot import Axis, Plot
from ..view import MODE_STYLES, View

_RANK_WIDTH = 36


def column(view: View, width: int, height: int | None = None) -> list[Line]:
    """The panels beside the large chart. Where rows are short, the last ones give way first."""
    inner = width - 4
    machine = view.state.machines.get(0, ev.Machine())
    panels = [
        (
            speed(view, inner - 2) or line(("step time", BOLD)),
            [*_mode_times(view, inner), *_breakdown(view, inner)],
        ),
        (line((view.mode_label("graph"), BOLD)), _graph_rows(view, inner)),
    ]
    for title, rows in (_gpu_panel(machine, inner), (line(("host", BOLD)), _host_rows(machine, inner))):
        panels.append((title, [_if_current(view, row) for row in rows]))
    panels = [(title, rows) for title, rows in panels if rows]
    heights = [len(rows) + 2 for _, rows in panels]
    height = height or sum(heights)
    for least, index in product((4, 3), reversed(range(len(heights)))):
        heights[index] -= max(min(sum(heights) - height, heights[index] - least), 0)
    if (spare := height - sum(heights)) > 0:
        panels[0][1].extend(_recent_times(view, inner, spare))
        heights[0] += spare
    boxes = [
        ink.box(rows, width, tall, title=title) for (title, rows), tall in zip(panels, heights, strict=True)
    ]
    return ink.block([row for rows in boxes for row in rows], width, height)


def _recent_times(view: View, width: int, height: int) -> list[Line]:
    """The latest step times, newest on the right, each in its mode's colour."""
    timings = list(view.timings)[-2 * width :]
    if not timings:
        return []
    plot = Plot(Axis(0, max(timing.wall for timing in timings)), width, height)
    for mode in ("graph", "eager"):
        walls = np.full(2 * width, np.nan)
        walls[-len(timings) :] = [timing.wall if timing.mode == mode else np.nan for timing in timings]
        plot.band(walls * 0, walls, MODE_STYLES[mode] + DIM, join=False)
    return plot.lines()


def folded(view: View, width: int) -> list[Line]:
    """The same figures in two lines."""
    inner, state = width - 2, view.state
    machine = state.machines.get(0, ev.Machine())
    first: list[ink.Part] = [
        speed(view, inner),
        [] if state.mode.fallback else _findings(view),
        _data_wait(view),
    ]
    if graph := state.graph:
        first += [f"{_nodes(view, graph)}, {size(graph.memory)}"]
    second: list[ink.Part] = [_gpu_line(gpu, 5) for gpu in machine.gpus[:1]]
    second += [
        labelled("CPU", f"{machine.cpu:.0f}%") if machine.cpu is not None else [],
        labelled("RSS", size(machine.rss)) if machine.rss is not None else [],
        line((one_line(machine.gpu_problem), DIM)),
        _replayed(view),
        _captures(view),
    ]
    return [line(" ", ink.joined(first, inner)), line(" ", _if_current(view, ink.joined(second, inner)))]


def _if_current(view: View, readings: Line) -> Line:
    """Old readings must not pass for the machine's present load."""
    return ink.dimmed(readings) if view.over or view.link.state in ("stale", "reconnecting") else readings


def speed(view: View, width: int) -> Line:
    """step 34 µs · 29,400/s · 40× eager"""
    pace, times = view.step_time(), view.mode_times()
    graph, eager = times["graph"], times["eager"]
    if pace is None:
        return []
    style = MODE_STYLES[view.ran] + BOLD
    parts = [line(("step ", BOLD), (seconds(pace), style))]
    rate = line(f"{count(1 / pace) if pace < 0.01 else number(1 / pace, 3)}/s")
    if graph and eager:
        ratio = eager / graph
        gain = (f"{ratio:.0f}×" if ratio >= 10 else f"{ratio:.1f}×", (GREEN if ratio >= 1 else RED) + BOLD)
        label = "" if view.ran == "graph" else f"{view.mode_label('graph')} "
        versus = line(label, gain, " eager" if view.ran == "graph" else "")
        fits = ink.length(ink.joined([*parts, rate, versus])) <= width
        return ink.joined([*parts, rate if fits else "", versus], width)
    return ink.joined([*parts, rate], width)


def _mode_times(view: View, width: int) -> list[Line]:
    times = view.mode_times()
    slowest = max(pace or 0 for pace in times.values())
    label_width = len(view.mode_label("graph")) + 1
    rows = []
    for mode, pace in times.items():
        label = (view.mode_label(mode).ljust(label_width), DIM)
        if pace:
            bar = ink.bar(pace / slowest, width - label_width - 8, MODE_STYLES[mode])
            rows.append(line(label, bar, seconds(pace).rjust(8)))
        elif slowest and mode != view.state.mode.wanted and view.link.state == "live" and not view.over:
            rows.append(line(label, ("press ", DIM), ("m", KEY), (" to time it", DIM)))
        else:
            rows.append(line(label, ("not timed", DIM)))
    return rows


def _timing(view: View) -> ev.Timing | None:
    return view.state.rank_timing.get(0)


def _data_wait(view: View) -> Line:
    timing = _timing(view)
    if timing is None or timing.data_wait is None:
        return []
    starved = timing.data_wait > 0.5 * timing.wall
    return labelled("data wait", seconds(timing.data_wait), YELLOW + BOLD if starved else ink.PLAIN)


def _breakdown(view: View, width: int) -> list[Line]:
    if (timing := _timing(view)) is None:
        return []
    parts = [("gpu", timing.device), ("host", timing.host)]
    spent = [labelled(label, seconds(value)) for label, value in parts if value is not None]
    return ink.flowed([_data_wait(view), *spent], width)


def _replayed(view: View) -> Line:
    totals = view.state.totals
    if not totals.step:
        return []
    # Rounded down: 100% would hide the eager steps.
    return line(f"{totals.graph_steps * 1000 // totals.step / 10:g}%", (" replayed", DIM))


def _followed(view: View) -> Line:
    """Only where the header's word does not hold for all that was replayed."""
    totals = view.state.totals
    if totals.followed_steps in (0, totals.graph_steps):
        return []
    return line(count(totals.followed_steps), (" followed", DIM))


def _findings(view: View) -> Line:
    return line(("d ", KEY), counts) if (counts := tally(view.state.findings)) else []


def _nodes(view: View, graph: ev.Captured) -> str:
    return counted(graph.nodes, "op" if view.state.on_tape else "node")


def _captures(view: View) -> Line:
    if (graph := view.state.graph) is None:
        return []
    return line(counted(len(view.state.capture_steps), "capture"), (", last ", DIM), seconds(graph.seconds))


def _graph_rows(view: View, width: int) -> list[Line]:
    state = view.state
    found = _findings(view)
    if (graph := state.graph) is None:
        return [line(("not captured", DIM)), found] if found else [line(("not captured", DIM))]
    shape = [
        line(_nodes(view, graph)),
        line(size(graph.memory)),
        _replayed(view),
        _followed(view),
        _captures(view),
        labelled("unroll", count(graph.unroll)) if graph.unroll > 1 else [],
        line(counted(graph.graphs, "graph")) if graph.graphs > 1 else [],
        found,
    ]
    return ink.flowed(shape, width)


def _meter(label: str, share: float | None, text: str, width: int, style: ink.Style) -> Line:
    bar = [] if share is None else ink.bar(share, width - 18, style)
    return ink.spread(line((label.ljust(6), DIM), bar), text, width)


def _memory(used: int, total: int | None) -> str:
    if not total:
        return size(used)
    return f"{used / 2**30:.{1 if used < 2**30 * 99.9 else 0}f}/{total / 2**30:.0f} GB"


def _memory_meter(label: str, used: int, total: int | None, width: int) -> Line:
    share = used / total if total else None
    return _meter(label, share, _memory(used, total), width, RED if (share or 0) > 0.95 else CYAN)


def _gpu_panel(machine: ev.Machine, width: int) -> tuple[Line, list[Line]]:
    if not machine.gpus:
        return [], []
    gpu, rows = machine.gpus[0], []
    if gpu.utilization is not None:
        rows.append(_meter("load", gpu.utilization / 100, f"{gpu.utilization:.0f}%", width, GREEN))
    if gpu.memory_used is not None:
        rows.append(_memory_meter("mem", gpu.memory_used, gpu.memory_total, width))
    if gpu.power is not None:
        share = gpu.power / gpu.power_limit if gpu.power_limit else None
        limit = f"/{gpu.power_limit:.0f}" if gpu.power_limit else ""
        rows.append(_meter("power", share, f"{gpu.power:.0f}{limit} W", width, YELLOW))
    name = one_line(gpu.name).removeprefix("NVIDIA ")
    title = ink.joined([(f"GPU {gpu.index}", BOLD), _temperature(gpu), name], width - 2)
    return title, rows or [line(("no readings", DIM))]


def _temperature(gpu: ev.Gpu) -> Line:
    if gpu.temperature is None:
        return []
    return line((f"{gpu.temperature:.0f}°C", RED if gpu.temperature >= 85 else ink.PLAIN))


def _host_rows(machine: ev.Machine, width: int) -> list[Line]:
    """Why there are no GPU readings is said here, and gets no panel of its own."""
    problem = "" if machine.gpus else one_line(machine.gpu_problem)
    rows = ink.wrap(problem, width, DIM)[:2] if problem else []
    if machine.cpu is not None:
        rows.append(_meter("CPU", machine.cpu / 100, f"{machine.cpu:.0f}%", width, BLUE))
    if machine.rss is not None:
        share = machine.rss / machine.memory_total if machine.memory_total else None
        rows.append(_meter("RSS", share, size(machine.rss), width, CYAN))
    if machine.memory_used is not None:
        rows.append(_memory_meter("RAM", machine.memory_used, machine.memory_total, width))
    return rows


def gpu_fields(gpu: ev.Gpu, bar_width: int) -> list[Line]:
    """Load, memory, temperature and power."""
    load = gpu.utilization
    return [
        [] if load is None else line(ink.bar(load / 100, bar_width, GREEN), f"{load:4.0f}%"),
        [] if gpu.memory_used is None else line(_memory(gpu.memory_used, gpu.memory_total)),
        _temperature(gpu),
        [] if gpu.power is None else line(f"{gpu.power:.0f} W"),
    ]


def _gpu_line(gpu: ev.Gpu, bar_width: int) -> Line:
    return line((f"GPU {gpu.index} ", BOLD), ink.joined(gpu_fields(gpu, bar_width), gap="  "))


def rank_count(view: View) -> int:
    return view.state.setup.ranks if view.state.setup else 1


def rank_line(view: View, rank: int, width: int) -> Line:
    """A rank's step time, in yellow if it lags the fastest by a fifth, and its GPU."""
    timings, machine = view.state.rank_timing, view.state.machines.get(rank, ev.Machine())
    pace = line(("waiting".rjust(8), DIM))
    if timing := timings.get(rank):
        lags = timing.wall > 1.2 * min(each.wall for each in timings.values() if each.mode == timing.mode)
        pace = line((seconds(timing.wall).rjust(8), YELLOW + BOLD if lags else ink.PLAIN))
    fields = [line((str(rank).rjust(len(str(rank_count(view) - 1))), BOLD), pace)]
    for gpu in machine.gpus[:1]:
        name = line((f"GPU {gpu.index}", DIM)) if width >= 52 else []
        fields += [name, *gpu_fields(gpu, 5 if width < 52 else 10)]
    fields += [
        labelled("CPU", f"{machine.cpu:.0f}%") if machine.cpu is not None else [],
        labelled("RSS", size(machine.rss)) if machine.rss is not None else [],
    ]
    return ink.joined(fields, width, gap="  ")


def ranks(view: View, width: int, most: int) -> list[Line]:
    """Every rank, in columns of at most `most` rows; nothing for a run with one."""
    total = rank_count(view)
    if total < 2:
        return []
    across = min(max((width - 2) // (_RANK_WIDTH + 2), 1), total)
    down, cell = min(math.ceil(total / across), most), (width - 2) // across - 2
    rows = [
        ink.joined(
            (ink.fit(rank_line(view, rank, cell), cell) for rank in range(y, total, down)[:across]), gap="  "
        )
        for y in range(down)
    ]
    note = ink.hints([("g", f"all {total}")]) if across * down < total else []
    return ink.box(rows, width, title=("ranks", BOLD), note=note)
