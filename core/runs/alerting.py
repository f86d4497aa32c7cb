"""`--on-alert`: the user's command, run beside whatever raised the alert."""

import json
import os
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from typing import IO

from ..protocol import events as ev
from ..protocol.alerts import Alert, AlertRule
from ..protocol.commands import Command
from ..protocol.excerpts import Query
from ..protocol.state import Standing
from .feed import Feed, Link

PATIENCE = 5.0  # seconds that the next alert, or the end of the process, waits for a command
_LONGEST_MESSAGE = 4000  # characters; escaped, they still fit in a pipe that nobody reads
_SHOWN_BYTES = 1000  # of what a command prints


class AlertCommand:
    """Runs it once for each alert, in their order. Only `settle` and `wait` ever block."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._environment = dict(os.environ)  # training code may change both
        self._directory = os.path.realpath(os.curdir)
        self._reports: deque[ev.Message] = deque()
        self._settled: list[threading.Event] = []  # each has ended, or has been reported as slow
        self._threads: list[threading.Thread] = []
        self.sessions: set[int] = set()  # of the commands that are running

    def start(self, run: str, alert: Alert) -> None:
        earlier, settled = self._settled[-1:], threading.Event()
        thread = threading.Thread(
            target=self._run, args=(run, alert, earlier, settled), name="cgtop-alert", daemon=True
        )
        self._settled = [*(each for each in self._settled if not each.is_set()), settled]
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def take_reports(self) -> list[ev.Message]:
        return [self._reports.popleft() for _ in range(len(self._reports))]

    def settle(self) -> None:
        """Before the process ends. A slow command is left to go on."""
        for settled in self._settled:
            settled.wait()

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _run(self, run: str, alert: Alert, earlier: list[threading.Event], settled: threading.Event) -> None:
        for each in earlier:
            each.wait(PATIENCE)
        subject, text = f"The --on-alert command for `{alert.kind}`", alert.message
        if (excess := len(text) - _LONGEST_MESSAGE) > 0:
            text = f"{text[:_LONGEST_MESSAGE]} [{excess:,} characters left out]"
        line = json.dumps({"run": run, "step": int(alert.step), "kind": alert.kind, "message": text})
        try:
            # A file, for a pipe would break a command that outlives this process.
            with tempfile.TemporaryFile() as output:
                process = self._spawn(output)
                self.sessions.add(process.pid)
                try:
                    process.communicate(f"{line}\n".encode(), PATIENCE)
                except subprocess.TimeoutExpired:
                    self._warn(f"{subject} is still running after {PATIENCE:g} s, and is not waited for.")
                    settled.set()
                    process.wait()
                self.sessions.discard(process.pid)
                self._report_end(subject, process.returncode, _last_words(output))
        except OSError as error:
            self._warn(f"{subject} cannot be started: {error.strerror}.")
        finally:
            settled.set()

    def _spawn(self, output: IO[bytes]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=self._directory,
            env=self._environment,
            start_new_session=True,  # the signal that stops a run must not stop the news of it
        )

    def _report_end(self, subject: str, status: int, printed: str) -> None:
        if status:
            how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
            self._warn(f"{subject} {how}: {printed}" if printed else f"{subject} {how}.")
        elif printed:
            self._reports.append(ev.Message(f"{subject} printed: {printed}"))

    def _warn(self, text: str) -> None:
        self._reports.append(ev.Message(text, "warning"))


def _last_words(output: IO[bytes]) -> str:
    start = max(0, os.fstat(output.fileno()).st_size - _SHOWN_BYTES)
    return "…" * bool(start) + os.pread(output.fileno(), _SHOWN_BYTES, start).decode(errors="replace").strip()


class AlertingFeed:
    """A Feed that runs the command for what it delivers. The command's reports come as messages."""

    def __init__(self, feed: Feed, command: str, say: Callable[[str], None]) -> None:
        """`say` gets the reports that come too late for the viewer."""
        self._feed, self._command, self._say = feed, AlertCommand(command), say
        self._rule, self._name = AlertRule(), ""

    @property
    def link(self) -> Link:
        return self._feed.link

    def poll(self) -> list[ev.Event]:
        reports, events = self._command.take_reports(), self._feed.poll()
        alerts = []
        for event in events:
            started = event.started if isinstance(event, Standing) else event
            self._name = started.name if isinstance(started, ev.Started) else self._name
            alerts += self._rule.see(event)
        for alert in alerts:
            self._command.start(self._name, alert)
        return [*reports, *events]

    def send(self, command: Command) -> bool:
        return self._feed.send(command)

    def ask(self, query: Query) -> None:
        self._feed.ask(query)

    def close(self) -> None:
        self._feed.close()
        self._command.settle()
        for report in self._command.take_reports():
            self._say(report.text)
