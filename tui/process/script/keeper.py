"""The process beside a script: it owns the run's folder, journal and socket, and outlives a crash."""

import socket
import time
from contextlib import suppress

import psutil
from msgspec.structs import replace

from ....core.launch.script.listener import ScriptListener
from ....core.launch.script.target import Script
from ....core.launch.script.trial import NO_STEP
from ....core.protocol import events as ev
from ....core.runs.folder import LAST_WORDS, Claim
from ....core.runs.journal_reader import missing_end
from ....core.runs.serving.host import RunHost
from ....core.runs.serving.recorder import Recorder
from ....core.runs.summary import Summary
from ..alerts import RunAlerts
from ..overhearing import Overhearer
from .channels import Channels
from .output import ScriptOutput

_TICK = 0.03
_FAULT = "Fatal Python error"


class RunKeeper:
    def __init__(
        self,
        claim: Claim,
        script: Script,
        command: list[str],
        on_alert: str | None,
        channels: Channels,
        pid: int,
    ) -> None:
        self._pid, self._shown = pid, channels.shown
        self._alerts = RunAlerts(on_alert, claim.folder, pid) if on_alert else None
        self._heard = Overhearer(channels.shown, self._alerts, with_output=False)
        self._host = RunHost(claim, script.source, listener=self._heard, pid=pid)
        self._recorder = Recorder(self._host, command, script.source)
        self._output = ScriptOutput(channels, self._host.publish)

    def serve(self, sock: socket.socket) -> None:
        host, output = self._host, self._output
        listener = ScriptListener(sock, self._publish, host.flush)
        host.publish(ev.Phase("importing", "the script's libraries"))
        host.on_command = listener.send
        while not _has_ended(listener, self._pid):
            output.pump(_TICK)
            if not output.is_mid_line:
                output.show_own(self._heard.take())
            for report in self._alerts.command.take_reports() if self._alerts else ():
                host.publish(report)
        output.drain()
        self._recorder.finish()
        status = self._last_status(listener.ending)
        host.flush()
        if (
            status.status == "finished"
            and host.state.status.status != "starting"
            and not host.state.totals.step
        ):
            host.publish(ev.Message(NO_STEP, "warning"))
        host.publish(replace(status, time=time.time()))
        host.close()
        output.show_own(self._heard.take())
        if self._shown:
            output.finish()
        for report in self._alerts.finish() if self._alerts else ():
            if self._shown:
                output.warn(report.text)
        listener.dismiss()
        output.linger()

    def _publish(self, event: ev.Event) -> None:
        if isinstance(event, ev.Provenance):  # from `watch(config=...)`
            self._recorder.add_config(event.config)
        else:
            self._host.publish(event)

    def _last_status(self, ending: ev.StatusChanged | None) -> ev.StatusChanged:
        errors = list(self._output.last_errors)
        if ending is None:
            start = next((index for index, line in enumerate(errors) if line.startswith(_FAULT)), len(errors))
            with suppress(OSError):
                (self._host.folder / LAST_WORDS).write_text("\n".join(errors[start:]))
            return missing_end(self._host.folder, self._host.state, Summary())
        said = next((line for line in reversed(errors) if line.strip()), "")
        if (
            ending.status == "failed"
            and not ending.traceback
            and said not in ending.cause
            and not self._shown
        ):
            return replace(ending, cause=f"{ending.cause}\n  Its last words: {said}")  # argparse's, for one
        return ending


def speak_for_rank(sock: socket.socket, channels: Channels, pid: int) -> None:
    """With --json, another rank's prints are objects too. Only the first rank's are recorded."""
    output = ScriptOutput(channels, lambda event: None)
    listener = ScriptListener(sock, lambda event: None, lambda: None)
    while not _has_ended(listener, pid):
        output.pump(_TICK)
    output.drain()
    listener.dismiss()
    output.linger()


def _has_ended(listener: ScriptListener, pid: int) -> bool:
    """A script that calls `exec`, or closes all its files, lives on without its socket."""
    if not listener.over.is_set():
        return False
    try:
        return listener.ending is not None or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
