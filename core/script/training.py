"""A script's training, as a run: its steps, their metrics, and a viewer's commands."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..control.enclosing import Enclosing
from ..control.guest import GuestStep
from ..control.run_control import RunControl
from ..protocol import events as ev
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..stepping.following import launch_pending, unfollowed
from ..stepping.peers import Peers
from ..system.imports import AfterImports
from .boundaries import Boundaries
from .compiler_taps import CompilerTaps
from .guests import Guests
from .libraries.fits import Fits
from .libraries.loggers import Loggers
from .libraries.progress_bars import ProgressBars
from .standins import StandIns
from .torch_taps import TorchTaps
from .watching import JoinedRun


class ScriptTraining:
    """Make it once the script has imported torch. `stop` raises KeyboardInterrupt between two steps."""

    def __init__(
        self,
        sink: Sink | None,
        commands: deque[Command],
        *,
        wants_graph: bool = True,
        after_step: Callable[[int], None] = lambda steps: None,
        all_ranks: bool = False,
    ) -> None:
        """Only the first rank has a `sink`. `after_step` is given the count, on the training thread.

        `all_ranks` says that any other rank runs under cgtop too.
        """
        self.control = RunControl(sink, wants_graph=wants_graph, commands=commands, peers=Peers())
        self._after_step, self._all_ranks = after_step, all_ranks
        self._at = Boundaries(self.control, after_step)
        self._guests = Guests(self._at)
        self._stand_ins, self._imports = StandIns(), AfterImports()

    def start(self) -> None:
        at, guests, stand_ins = self._at, self._guests, self._stand_ins
        TorchTaps(at, guests).install(stand_ins)
        loggers = Loggers(at, guests, stand_ins)
        for each in (
            loggers,
            CompilerTaps(at, stand_ins),
            ProgressBars(at, stand_ins),
            Fits(at, guests, loggers, stand_ins, self._all_ranks),
        ):
            each.install(self._imports)
        os.register_at_fork(before=self._launch_pending, after_in_child=self._leave_in_fork)
        Enclosing.script = self
        self.control.start()

    def report_steps(self) -> None:
        """For a process that may be about to end."""
        if self._at.is_here():
            with unfollowed(ops=0):
                self._at.steps.close()
                self.control.report_steps()

    def finish(self, error: BaseException | None) -> ev.StatusChanged:
        """Leave torch as it was. Gives the status of a run that ends in `error`."""
        self._remove()
        self._at.finish()
        return self.control.finish(error)

    # What `graphed`, `watch` and the Lightning callback ask of the script that they are in

    def calling(self, guest: GuestStep) -> AbstractContextManager[None]:
        return self._guests.calling(guest)

    def fitting(self, manual: bool) -> AbstractContextManager[None]:
        return self._guests.fitting(manual)

    def stepped(self) -> None:
        self._after_step(self.control.position)

    def watch(self, *args: Any) -> JoinedRun:
        return JoinedRun(self._at, *args)

    def _remove(self) -> None:
        Enclosing.script = None
        self._stand_ins.remove()
        self._imports.cancel()

    def _launch_pending(self) -> None:
        if self._stand_ins.on and self._at.is_here():
            launch_pending()

    def _leave_in_fork(self) -> None:
        if self._stand_ins.on:
            self._remove()
            self._at.stopper.disarm()
            if self._at.followed is not None:
                self._at.followed.leave_in_fork()
