"""From a script to two processes. This one becomes the script, so its pid, signals and input are Python's."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from ....core.launch.script.target import BootPlan, Script, boot_command
from ....core.runs.folder import LAST_WORDS, Claim
from ... import signals
from .. import invocation
from .channels import Channels


class ForkedScript:
    """The part of Popen that a viewer needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def exit_status(self, folder: Path, otherwise: int) -> int:
        """As a shell would give it, if the script has ended."""
        from ....core.runs.journal_reader import read_state

        if status := self.poll():
            return status if status > 0 else 128 - status
        recorded = read_state(folder)[0].status.exit_status
        return otherwise if recorded is None else recorded


class ScriptRun:
    """Make it with the signals held, and no other thread."""

    def __init__(self, script: Script, name: str | None, on_alert: str | None, wants_graph: bool) -> None:
        self._script, self._on_alert, self._command = script, on_alert, invocation.take()
        self._plan = BootPlan(wants_graph, all_ranks=invocation.own_rank() is not None)
        stem = f"{script.source}.py" if script.is_module else script.source
        self._claim = None if invocation.own_rank() else Claim.new(name, stem)

    def become(self, as_json: bool) -> NoReturn:
        """In the foreground."""
        if self._claim is None and not as_json:
            self._exec(self._plan)
        self._start(Channels(as_json=as_json), self._plan)

    @contextmanager
    def spawned(self) -> Iterator[tuple[ForkedScript, Path]]:
        """In a session of its own. Ctrl-C stops it, as long as no dashboard has the keyboard."""
        assert self._claim is not None
        if not (pid := os.fork()):
            with _leaving():
                os.setsid()
                words = os.open(
                    self._claim.folder / LAST_WORDS, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600
                )
                nothing = os.open(os.devnull, os.O_RDWR)
                for number, file in enumerate((nothing, nothing, words)):
                    os.dup2(file, number)
                self._start(Channels(shown=False), self._plan._replace(has_input=False))
        self._claim.release()
        try:
            signals.release()
            yield ForkedScript(pid), self._claim.folder
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGTERM)
            raise

    def _start(self, channels: Channels, plan: BootPlan) -> NoReturn:
        ours, theirs = socket.socketpair()
        pid = os.getpid()
        if not (middle := os.fork()):
            with _leaving():
                os.setsid()
                if not os.fork():  # twice, so that the script has no child that it did not make
                    ours.close()
                    self._keep(theirs, channels, pid)
        with suppress(ChildProcessError):
            os.waitpid(middle, 0)
        ours.set_inheritable(True)
        folder = str(self._claim.folder) if self._claim else None
        self._exec(plan._replace(link=ours.fileno(), folder=folder, streams=channels.plug_in()))

    def _keep(self, sock: socket.socket, channels: Channels, pid: int) -> None:
        for number in signals.SIGNALS:  # a job's signals reach every process; this one ends with the script
            signal.signal(number, lambda *_: None)
        signals.release()
        channels.close_inlets()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        from .keeper import RunKeeper, speak_for_rank

        if self._claim is None:
            speak_for_rank(sock, channels, pid)
        else:
            RunKeeper(self._claim, self._script, self._command, self._on_alert, channels, pid).serve(sock)

    def _exec(self, plan: BootPlan) -> NoReturn:
        os.execv(sys.executable, boot_command(self._script, plan))


@contextmanager
def _leaving() -> Iterator[None]:
    """A fork must never return into its parent's command."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
