"""`--on-alert` in the run process, and in the watcher that speaks for a run process that was killed."""

import os
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

from ...core.protocol import events as ev
from ...core.protocol.alerts import Alert, AlertRule
from ...core.protocol.state import Totals
from ...core.runs.alerting import AlertCommand
from ...core.runs.errors import RunError
from ...core.runs.folder import Claim
from ...core.runs.journal import JournalWriter
from ...core.runs.journal_reader import final_state, read_state
from .spawning import own_command

# Waits on a pipe that only the run process holds. If that closes with no goodbye, the process has died.
_WATCHER = 'trap "" HUP INT TERM USR1; read -r _ || { trap - HUP INT TERM USR1; exec "$@"; }'
_LAST_WORDS_SECONDS = 0.2  # for a crash's message to reach the run folder


class RunAlerts:
    def __init__(self, command: str, folder: Path, pid: int | None = None) -> None:
        self.command, self._folder = AlertCommand(command), folder
        self._rule = AlertRule()
        self._end: Alert | None = None
        died = own_command("died", "--", str(folder), str(pid or os.getpid()), command)
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, "cgtop-alert", *died],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._watcher.stdin
        os.register_at_fork(after_in_child=self._watcher.stdin.close)  # a loader worker may outlive the run

    def hear(self, events: list[ev.Event]) -> None:
        """In the host's thread."""
        for alert in (alert for event in events for alert in self._rule.see(event)):
            if alert.kind in ("failed", "finished"):
                self._end = alert
            else:
                self.command.start(self._folder.name, alert)

    def finish(self) -> list[ev.Message]:
        """Once the host has closed, so that the last command may export or resume the run."""
        with suppress(OSError):
            self._watcher.communicate(b"\n")
        if self._end:
            self.command.start(self._folder.name, self._end)
        self.command.settle()
        return _keep_reports(self.command, self._folder)


def alert_of_death(folder: Path, pid: int, command: str) -> None:
    time.sleep(_LAST_WORDS_SECONDS)
    step, status = 0, ev.StatusChanged("failed", f"the run process (pid {pid}) exited abruptly")
    with suppress(RunError):
        state = final_state(folder)
        step = state.totals.step
        if state.started and state.started.pid == pid:  # otherwise it never began, or has been resumed
            status = state.status
    rule, runner = AlertRule(), AlertCommand(command)
    for alert in (*rule.see(Totals(step)), *rule.see(status)):
        runner.start(folder.name, alert)
    for wait in (runner.settle, runner.wait):
        wait()
        _keep_reports(runner, folder)


def _keep_reports(command: AlertCommand, folder: Path) -> list[ev.Message]:
    """Add them to the journal of a run that is over, for `cgtop logs`, unless it was resumed or removed."""
    if reports := command.take_reports():
        with suppress(OSError, RunError):
            claim = Claim.existing(folder)
            try:
                state, reader = read_state(folder)
                with closing(JournalWriter(folder, reader.position, 0, lambda _: None)) as journal:
                    for report in reports:
                        journal.add(report, state.totals)
                    journal.write(state, sync=True)
            finally:
                claim.release()
    return reports
