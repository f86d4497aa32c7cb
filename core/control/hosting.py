"""A run inside a user's own process: its folder, socket, signals and prints."""

import os
import shlex
import sys
from collections.abc import Callable
from itertools import count

from ..runs.errors import BadRequest
from ..runs.folder import runs_home
from ..runs.serving.host import RunHost
from ..runs.serving.prints import PrintCopy
from ..runs.serving.recorder import Recorder
from ..stepping.peers import rank
from .run_control import RunControl
from .termination import Termination


class Hosting:
    def __init__(
        self,
        name: str | None,
        on_fatal_signal: Callable[[], None],
        *,
        wants_graph: bool = True,
        config: object = None,
    ) -> None:
        """`on_fatal_signal` is to end the run, with `report_end` and `close`. `config` is recorded."""
        script = getattr(sys.modules["__main__"], "__file__", "")
        self.host = host = _open_host(name, script)
        self._recorder = None if host is None else Recorder(host, sys.orig_argv, script, config)
        self.control = control = RunControl(host, wants_graph=wants_graph)
        self.termination = Termination(host, control.report_steps, on_fatal_signal)
        control.on_attend = self.termination.obey
        self._copies: list[PrintCopy] = []
        if host is not None:
            host.on_command = control.commands.append
            self._copies = [PrintCopy("stdout", host.publish), PrintCopy("stderr", host.publish)]

    def report_end(self, error: BaseException | None) -> None:
        status = self.termination.status(self.control.finish(error), error)
        self._stop_copying()  # so that no print follows the final status
        self.control.publish(status)

    def close(self) -> None:
        """After a fatal signal, it does not return."""
        self._stop_copying()
        try:
            if self.host is not None and self._recorder is not None:
                self._recorder.finish()
                self.host.close()
        finally:
            self.termination.end()

    def _stop_copying(self) -> None:
        for copy in self._copies:
            copy.stop()


def _open_host(name: str | None, script: str) -> RunHost | None:
    """Only the first rank has one. A name that is taken gets a number, so that no run is overwritten."""
    if rank():
        return None
    free = name
    for number in count(2):
        try:
            if free is None or not _taken(free):
                host = RunHost.create(free, script)
                break
        except BadRequest:
            if free is None or not _taken(free):  # otherwise another process took it meanwhile
                raise
        free = f"{name}-{number}"
    if host.name != name:
        taken = "" if name is None else f"a run named `{name}` exists. "
        print(f"cgtop: {taken}Watch this one with: cgtop attach {shlex.quote(host.name)}", file=sys.stderr)
    return host


def _taken(name: str) -> bool:
    return os.path.isdir(runs_home()) and name in os.listdir(runs_home())
