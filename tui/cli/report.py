"""A run as plain lines or JSON lines."""

import json
import math
import os
import select
import shlex
import time
from collections.abc import Iterable
from typing import Any

import msgspec

from ...core.protocol import events as ev
from ...core.protocol.state import Reset, RunState, Standing
from ...core.runs.export import strict
from .. import text

_JSON_EVERY = 1.0
_PLAIN_EVERY = (1.0, 30.0)  # seconds between progress lines: a tenth of the time so far, within these


def json_line(fields: dict[str, Any]) -> str:
    return json.dumps(strict(fields), allow_nan=False)


def log_line(event: ev.Event, on_tape: bool) -> str | None:
    """The event with its time, and each further line of it indented."""
    if isinstance(event, ev.Phase):
        said: str | None = text.plain(f"{event.name}: {event.detail}" if event.detail else event.name)
    else:
        said = text.describe(event, on_tape)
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
        "eager_steps": totals.step - totals.graph_steps,
        "captures": len(state.capture_steps),
        **{name: totals.latest.get(name) for name in ("loss", "loss_scale", "lr")},
        "steps_per_second": _steps_per_second(state),
    }


def _metrics(state: RunState) -> dict[str, float]:
    return {name: value for name, value in state.totals.latest.items() if name != "skipped"}


def _graph_label(state: RunState) -> str:
    return "graph (cpu tape)" if state.on_tape else "graph"


def _progress(state: RunState) -> str:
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
    return time.strftime("%H:%M:%S ") + "  ".join(parts)


def _name(state: RunState) -> str:
    return text.one_line(state.started.name) if state.started else "the run"


def closing_line(state: RunState) -> str:
    totals = state.totals
    parts = [f"{_name(state)} {state.status.status} after {text.counted(totals.step, 'step')}"]
    if "loss" in totals.latest:
        parts.append(f"loss {text.number(totals.latest['loss'])}")
    if totals.step:
        parts += [
            f"{text.count(totals.graph_steps)} as a {_graph_label(state)}",
            f"{totals.skipped:,} skipped",
        ]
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


class Report:
    """Prints to its own copies of stdout and stderr. If their reader goes, it falls silent."""

    def __init__(self, as_json: bool, *, past: bool = True) -> None:
        """`past`: whether to print the log of the history that comes first."""
        self.state = RunState()
        self.gone = False  # nobody reads stdout any more
        self._as_json = as_json
        self._out, self._err = os.dup(1), os.dup(2)
        self._in_history = False
        self._shown_until = 0.0 if past else float("inf")
        self._begun = self._progress_due = time.monotonic()
        self._progress_step = 0

    def show(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.StatusChanged) and event.status in ev.ENDED and not self._in_history:
                self._show_progress()
            self.state.apply(event)
            if isinstance(event, Reset | Standing):
                self._in_history = isinstance(event, Reset)
            if not self._in_history or event.time > self._shown_until:  # a reconnection repeats the history
                self._show_event(event)
            if not self._in_history:
                self._shown_until = self.state.updated
            if isinstance(event, Standing) and not self.state.ended:
                self._progress_step = 0
            elif isinstance(event, Standing | ev.Rewound):
                self._progress_step = self.state.totals.step
        if time.monotonic() >= self._progress_due and self.state.status.status != "starting":
            self._show_progress()

    def warn(self, line: str) -> None:
        self._write(self._err, text.plain(line))

    def finish(self, host: str = "") -> int:
        """Print the last line, and return the exit status."""
        state = self.state
        summary = {"type": "summary", "status": state.status.status, **_figures(state)}
        self._write(self._out, json_line(summary) if self._as_json else closing_line(state))
        if state.status.status == "failed":
            self._write(self._err, failure(state, host))
        return exit_status(state.status)

    def _show_event(self, event: ev.Event) -> None:
        if self._as_json:
            if isinstance(event, ev.Findings) or log_line(event, self.state.on_tape) is not None:
                self._write(self._out, json_line(msgspec.to_builtins(event)))
        elif isinstance(event, ev.Output):
            self._write(self._out if event.stream == "stdout" else self._err, text.plain(event.text))
        elif isinstance(event, ev.StatusChanged) and event.status in ev.ENDED and not self._in_history:
            pass  # `finish` says it
        elif line := log_line(event, self.state.on_tape):
            self._write(self._out, line)

    def _show_progress(self) -> None:
        state, now = self.state, time.monotonic()
        if state.totals.step == self._progress_step:
            return
        least, most = _PLAIN_EVERY
        pause = _JSON_EVERY if self._as_json else min(max((now - self._begun) / 10, least), most)
        self._progress_step, self._progress_due = state.totals.step, now + pause
        if not self._as_json:
            self._write(self._out, _progress(state))
            return
        fields = {"type": "progress", "time": state.totals.time, "step": state.totals.step}
        fields |= {"mode": state.ran_as, **_figures(state), "metrics": _metrics(state)}
        self._write(self._out, json_line({key: value for key, value in fields.items() if key != "steps"}))

    def _write(self, file: int, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        while data:
            try:
                data = data[os.write(file, data) :]
            except BlockingIOError:
                select.select([], [file], [])
            except OSError as error:
                if file == self._out and not self.gone:
                    self.gone = True
                    if not isinstance(error, BrokenPipeError):
                        self.warn(f"cannot write to standard output: {error.strerror}")
                return
