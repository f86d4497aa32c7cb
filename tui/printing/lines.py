"""What is said of a run outside the dashboard, as plain lines or JSON objects."""

import json
import math
import shlex
import time
from typing import Any

from ...core.protocol import events as ev
from ...core.protocol.state import RunState
from ...core.runs.export import strict
from .. import text


def json_line(fields: dict[str, Any]) -> str:
    return json.dumps(strict(fields), allow_nan=False)


def log_line(event: ev.Event, on_tape: bool) -> str | None:
    """The event with its time, and each further line of it indented."""
    if isinstance(event, ev.Phase):
        said: str | None = text.plain(f"{event.name}: {event.detail}" if event.detail else event.name)
    else:
        said = text.describe(event, on_tape, advice=True)
    if said is None:
        return None
    return time.strftime("%H:%M:%S ", time.localtime(event.time)) + said.replace("\n", "\n" + " " * 9)


def exit_status(status: ev.StatusChanged) -> int:
    return 0 if status.status != "failed" else 2 if status.bad_config else 1


def _steps_per_second(state: RunState) -> float | None:
    timing = state.timing.get(state.ran_as) or next(iter(state.timing.values()), None)
    if timing and timing.wall > 0:
        return 1 / timing.wall
    # Too short a run to have been timed.
    seconds = state.totals.time - state.setup.time if state.setup else 0
    return state.totals.step / seconds if seconds > 0 else None


def _figures(state: RunState) -> dict[str, Any]:
    totals = state.totals
    return {
        "steps": totals.step,
        "skipped": totals.skipped,
        "graph_steps": totals.graph_steps,
        "followed_steps": totals.followed_steps,
        "eager_steps": totals.step - totals.graph_steps,
        "captures": len(state.capture_steps),
        **{name: totals.latest.get(name) for name in ("loss", "loss_scale", "lr")},
        "steps_per_second": _steps_per_second(state),
    }


def _metrics(state: RunState) -> dict[str, float]:
    return {name: value for name, value in state.totals.latest.items() if name != "skipped"}


def _graph_label(state: RunState) -> str:
    return "graph (cpu tape)" if state.on_tape else "graph"


def progress_line(state: RunState) -> str:
    totals, total, rate = state.totals, state.setup and state.setup.total_steps, _steps_per_second(state)
    parts = [
        f"step {text.count(totals.step)}" + (f"/{text.count(total)}" if total else ""),
        _graph_label(state) if state.ran_as == "graph" else "eager",
        *(f"{text.one_line(name)} {text.number(value)}" for name, value in _metrics(state).items()),
    ]
    if totals.skipped:
        parts.append(f"skipped {text.count(totals.skipped)}")
    if rate:
        parts.append(f"{text.number(rate, 3)} steps/s")
    if rate and total and total > totals.step:
        parts.append(f"ETA {text.seconds(math.ceil((total - totals.step) / rate))}")
    if state.ran_as == "graph":
        parts.append(totals.way)
    return time.strftime("%H:%M:%S ") + "  ".join(parts)


def progress_object(state: RunState) -> str:
    figures = _figures(state)
    fields = {"type": "progress", "time": state.totals.time, "step": figures.pop("steps")}
    return json_line(
        fields | {"mode": state.ran_as, "way": state.totals.way, **figures, "metrics": _metrics(state)}
    )


def summary_object(state: RunState) -> str:
    return json_line({"type": "summary", "status": state.status.status, **_figures(state)})


def _name(state: RunState) -> str:
    return text.one_line(state.started.name) if state.started else "the run"


def closing_line(state: RunState) -> str:
    totals = state.totals
    parts = [f"{_name(state)} {state.status.status} after {text.counted(totals.step, 'step')}"]
    if "loss" in totals.latest:
        parts.append(f"loss {text.number(totals.latest['loss'])}")
    if totals.step:
        parts.append(f"{text.count(totals.graph_steps)} as a {_graph_label(state)}")
        if totals.followed_steps:
            parts.append(f"{text.count(totals.followed_steps)} of them followed")
        parts.append(f"{totals.skipped:,} skipped")
    return ", ".join(parts)


def failure(state: RunState, host: str = "") -> str:
    """The cause, and where to read more. `host` is where the run is, if that is not here."""
    status = state.status
    said = status.cause or "the run failed"
    if state.checkpoint and not status.bad_config:
        said += f"\nThe last checkpoint is of step {text.count(state.checkpoint.step)}."
    if status.traceback and state.started and not status.bad_config:
        said += f"\nDetails{f', on {host}' if host else ''}: cgtop logs {shlex.quote(_name(state))}"
    return text.plain(said)
