"""Runs the first steps of a script, for `check` and `bench`. No run is recorded."""

import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import psutil

from ...protocol import events as ev
from ...protocol.state import RunState
from .listener import ScriptListener
from .target import BootPlan, Script, boot_command

SIDE_EFFECTS = (
    "The script really runs, with its own side effects: what it saves, overwrites or sends, it does."
)
NO_STEP = (
    "The script ended before its first step: no optimizer stepped and no backward ran in its own process. "
    "If it starts processes that train, start it with torchrun instead."
)


def run_trial(
    script: Script,
    plan: BootPlan,
    output: IO[bytes] | int,
    *,
    has_input: bool,
    hear: Callable[[ev.Event], None] = lambda event: None,
) -> RunState:
    """All that the script prints goes to `output`. The state's status is that of a run that has ended."""
    state = RunState()

    def publish(event: ev.Event) -> None:
        state.apply(event)
        hear(event)

    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = subprocess.Popen(
                boot_command(script, plan._replace(link=theirs.fileno(), has_input=has_input)),
                stdin=None if has_input else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
        try:
            listener = ScriptListener(ours, publish, lambda: None)
            listener.over.wait()
            listener.dismiss()
            status = process.wait()
        except BaseException:
            _kill(process)
            raise
    how = f"was killed by signal {-status}" if status < 0 else f"exited abruptly with status {status}"
    state.apply(listener.ending or ev.StatusChanged("failed", f"the script {how}"))
    return state


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    process.kill()
    process.wait()
