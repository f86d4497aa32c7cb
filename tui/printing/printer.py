"""Printing a run as it goes."""

import os
import select
import time
from collections.abc import Iterable

import msgspec

from ...core.protocol import events as ev
from ...core.protocol.state import Reset, RunState, Standing
from .. import text
from .lines import (
    closing_line,
    exit_status,
    failure,
    json_line,
    log_line,
    progress_line,
    progress_object,
    summary_object,
)

_JSON_EVERY = 1.0
_PLAIN_EVERY = (1.0, 30.0)  # seconds between progress lines: a tenth of the time so far, within these


class RunPrinter:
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
            is_news = self._as_json or not (
                isinstance(event, ev.Setup) and event.only_retotals(self.state.setup)
            )
            self.state.apply(event)
            if isinstance(event, Reset | Standing):
                self._in_history = isinstance(event, Reset)
            # A reconnection repeats the history.
            if is_news and (not self._in_history or event.time > self._shown_until):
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
        self._write(self._out, summary_object(state) if self._as_json else closing_line(state))
        if state.status.status == "failed":
            self._write(self._err, failure(state, host))
        return exit_status(state.status)

    def _show_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Findings) and event.remeasured:
            pass  # `cgtop show` has the latest costs
        elif self._as_json:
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
        self._write(self._out, progress_object(state) if self._as_json else progress_line(state))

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
