"""The top two lines: which run, how it is running, and how far it has come."""

import math

from ...text import count, one_line, seconds, share_done, with_way
from ..board import Board
from ..drawing import ink
from ..drawing.ink import BOLD, CYAN, DIM, GREEN, RED, REVERSE, YELLOW, Line, line
from ..view import MODE_STYLES, STATUS_STYLES, View
from .legend import run_mark

_LINK_STYLES = {"live": GREEN, "stale": YELLOW, "reconnecting": RED, "read-only": CYAN}


def header(view: View, name: Line, width: int) -> list[Line]:
    inner = width - 2
    right = ink.joined([badges(view), _activity(view), _link(view)], gap="  ")
    top = ink.spread(_identity(view, name, inner - ink.length(right) - 2), right, inner)
    return [line(" ", top), line(" ", progress(view, inner))]


def run_name(board: Board) -> Line:
    """The selected run's; among several, as the legend marks it."""
    started, (mark, style) = board.view.state.started, run_mark(board.selected)
    name = one_line(started.name) if started else "cgtop"
    return (
        line(("▶ ", ink.KEY), (f"{mark} {name}", style + BOLD))
        if len(board.views) > 1
        else line((name, BOLD))
    )


def spinner(view: View) -> str:
    return "◐◓◑◒"[int(view.clock() * 4) % 4]


def badges(view: View, brief: bool = False) -> Line:
    """The status, unless it is plain running, and the last step's mode; `brief` omits its way."""
    state = view.state
    status = "lost" if view.over and not state.ended else state.status.status
    parts = []
    if status != "running" or not state.totals.step:
        style = STATUS_STYLES.get(status, RED)
        parts.append(line((f" {status.upper()} ", style + REVERSE + BOLD)))
    if state.totals.step and status != "starting":
        style = MODE_STYLES[view.ran] + BOLD
        text = view.ran.upper() + (" cpu tape" if view.ran == "graph" and view.state.on_tape else "")
        text = text if brief else with_way(text, state.totals.way)
        parts.append(line((f" {text} ", style + REVERSE) if status == "running" else (text, style)))
    return ink.joined(parts, gap=" ")


def _identity(view: View, name: Line, width: int) -> Line:
    started, setup = view.state.started, view.state.setup
    parts = [view.link.host or (started.host if started else "")]
    if setup:
        device = setup.device_name.removeprefix("NVIDIA ") if setup.device != "cpu" else "CPU"
        parts += [device if setup.ranks == 1 else f"{setup.ranks} × {device}", setup.precision]
        parts.append(f"{_short(setup.parameters)} parameters" if setup.parameters else "")
    return ink.joined([name, *map(one_line, parts)], width)


def _short(amount: float) -> str:
    for suffix in ("", "k", "M", "B"):
        if amount < 999.5:
            return f"{amount:.3g}{suffix}"
        amount /= 1000
    return f"{amount:.3g}T"


def _activity(view: View) -> Line:
    """What the run is busy with, or about to do."""
    state = view.state
    if view.over:
        return []
    phase = state.phases[-1] if state.phases else None
    if "stop" in view.awaited:
        behind = f" after {one_line(phase.name)}" if phase and phase.name != "training" else ""
        return line((f"{spinner(view)} stopping{behind}", YELLOW))
    asked = [action for action in ("pause", "resume", "eager", "graph") if action in view.awaited]
    if phase and phase.name != "training" and state.status.status != "paused":
        took = view.now - phase.time
        clock = f" {seconds(int(took))}" if took >= 1 else ""
        return line((f"{spinner(view)} {one_line(phase.name)}{clock}", CYAN))
    if asked:
        return line((f"→ {view.mode_label(asked[0])}", BOLD))
    return line(("training", DIM)) if phase and state.status.status == "running" else []


def _link(view: View) -> Line:
    if view.over:
        return []
    state = view.link.state
    style = _LINK_STYLES.get(state, DIM)
    return line(("● " if state == "live" else "○ ", style), (state, DIM if state == "live" else style + BOLD))


def progress(view: View, width: int) -> Line:
    state, step = view.state, view.state.totals.step
    total = state.setup.total_steps if state.setup else None
    counter = line(("step ", DIM), (count(step), BOLD))
    elapsed = view.now - state.started.time if state.started else 0
    facts = [ink.labelled("elapsed", seconds(int(elapsed))) if elapsed >= 1 else []]
    if not total:
        return ink.joined([counter, *facts], width, gap="   ")
    pace = view.step_time()
    if pace and state.status.status == "running" and not view.over and step < total:
        facts.insert(0, ink.labelled("ETA", seconds(math.ceil(min((total - step) * pace, 1e9))), BOLD))
    done = share_done(step, total)
    if width < 56:
        return ink.joined([counter, done, *facts], width, gap="  ")
    # Fixed widths keep the bar still while the figures change.
    left = ink.fit(line(counter, (f"/{count(total)}", DIM)), 7 + 2 * len(count(max(total, step))))
    room = 34 if width >= 76 else 17
    right = ink.spread(done.rjust(4), ink.joined(facts, room - 6, gap="  "), room)
    colour = RED if state.status.status == "failed" else MODE_STYLES[view.ran]
    return line(left, ink.bar(step / total, width - ink.length(left) - room - 1, colour), " ", right)
