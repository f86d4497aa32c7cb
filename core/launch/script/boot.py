"""cgtop inside a script's own process. It imports neither torch nor NumPy before the script does."""

import atexit
import faulthandler
import functools
import io
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from ...system.fatal_signals import FatalSignals
from ...system.imports import AfterImports
from .as_main import run_as_main
from .endings import Ending, ending_of, ending_of_exit, show_as_python
from .handlers import DeferredHandlers
from .interrupts import Interrupts
from .link import ScriptLink
from .no_input import ADVICE, NoInput
from .own_frames import hide_own_frames
from .target import BootPlan, booted

if TYPE_CHECKING:
    from ...script.training import ScriptTraining
    from .plain import PlainCounter
    from .stopwatch import Stopwatch

_MOST_IGNORED = 3  # steps past the last one of a trial, by a script that catches everything

# cgtop looks into these, which it cannot do while they are half imported.
_WHOLE_FIRST = frozenset(
    (
        *("cgtop", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate"),
        *("tqdm", "wandb", "tensorboard", "tensorboardX"),
    )
)


def main() -> None:
    script, plan = booted()
    session = ScriptSession(plan)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        run_as_main(script)
    except BaseException as error:
        session.script_ended(error)
        if not isinstance(error, SystemExit):
            show_as_python(error)
        raise
    session.script_ended(None)


class ScriptSession(FatalSignals):
    def __init__(self, plan: BootPlan) -> None:
        self._plan, self._pid = plan, os.getpid()
        self._training: ScriptTraining | None = None
        self._stopwatch: Stopwatch | None = None
        self._counter: PlainCounter | None = None
        self._ignored = 0
        self._error: BaseException | None = None
        self._ending = Ending("finished")
        self._left = False
        self._interrupts = Interrupts(self._say)
        self._link = None
        if plan.link is not None:
            self._link = ScriptLink(plan.link, plan.folder, plan.streams, self._interrupts.command)
        super().__init__(self._leave_early, wanted=self._link is not None)
        self._handlers = DeferredHandlers()
        self._no_input = None if plan.has_input else NoInput(functools.partial(self._say, level="warning"))
        if plan.streams:
            faulthandler.enable()
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)
        self._imports = AfterImports(_WHOLE_FIRST)
        self._imports.when("torch", self._begin)
        self._hear_abrupt_exit()
        atexit.register(self._leave)  # the first in is the last to run

    def script_ended(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        self._error, self._ending = error, ending_of(error, self._interrupts.interrupted)
        if error is None:  # its other threads may still be training
            atexit.register(self._finish_training)
        else:
            self._finish_training()

    def tell(self, text: str, midway: bool) -> None:
        self._say(text)
        if self._training and not midway:
            self._training.report_steps()
        if self._link:
            self._link.flush()

    def give_up(self, cause: str) -> None:
        assert self._link and self.received
        self._link.leave(Ending("stopped", cause, exit_status=128 + self.received))

    def _say(self, text: str, level: str = "info") -> None:
        if self._link:
            self._link.tell(text, level)
        elif level != "info":
            print(f"cgtop: {text}", file=sys.stderr)

    def _begin(self, torch: ModuleType) -> None:
        self._imports.cancel()
        if os.getpid() != self._pid:
            return
        if threading.current_thread() is not threading.main_thread():
            self._say(
                "Nothing is replayed or charted: torch was first imported by another thread.", "warning"
            )
            return
        hide_own_frames()
        if self._plan.timings:
            from .plain import PlainCounter
            from .stopwatch import Stopwatch

            self._stopwatch = Stopwatch(self._plan.timings)
            self._stopwatch.seed()
            if self._plan.plain:
                self._counter = PlainCounter(self._after_step)
                return
        try:
            from ...protocol.commands import Command
            from ...protocol.events import Phase
            from ...script.training import ScriptTraining

            if self._link:
                self._link.carry_events()
            commands, wants_graph = self._interrupts.commands, self._plan.wants_graph
            training = ScriptTraining(
                self._link,
                commands,
                wants_graph=wants_graph,
                after_step=self._after_step,
                all_ranks=self._plan.all_ranks,
            )
            training.control.on_attend = self.obey
            training.control.publish(Phase("building", "whatever comes before the script's first step"))
            training.start()
        except Exception:
            self._say(f"cgtop could not start, and the script runs without it.\n{_fault()}", "error")
            return
        self._training = training
        self._interrupts.begin(Command)  # type: ignore[arg-type]

    def _after_step(self, steps: int) -> None:
        if self._training and not self._interrupts.has_stepped:
            from ...protocol.events import Phase

            self._training.control.publish(Phase("training"))
        self._interrupts.has_stepped = True
        self._handlers.run_waiting()
        if self._stopwatch and not self._ignored:
            self._stopwatch.mark(steps)
        if self._plan.most_steps is not None and steps >= self._plan.most_steps:
            self._ignored += 1
            if self._ignored > _MOST_IGNORED:
                self._finish_training()
                os._exit(0)
            raise SystemExit  # on KeyboardInterrupt, many scripts would save over their checkpoint

    def _finish_training(self) -> None:
        training, self._training = self._training, None
        if os.getpid() != self._pid:
            return
        self._write_timings()
        if training is None:
            return
        self._interrupts.training_ended()
        try:
            training.finish(self._error)
        except Exception:
            self._say(f"cgtop could not report the last steps.\n{_fault()}", "error")

    def _write_timings(self) -> None:
        stopwatch, self._stopwatch = self._stopwatch, None
        if self._ending.status != "finished":  # after a fault on the GPU, its clock would raise too
            return
        if stopwatch and self._counter:
            stopwatch.write(losses=self._counter.finish(), uses_cgtop=self._counter.uses_cgtop)
        elif stopwatch:
            stopwatch.write()

    def _hear_abrupt_exit(self) -> None:
        exit_now = os._exit

        @functools.wraps(exit_now)
        def heard(status: int) -> NoReturn:
            try:
                if os.getpid() == self._pid:
                    self._ending = ending_of_exit(status)
                    self._write_timings()
                    self._leave_early()
            finally:
                exit_now(status)

        os._exit = heard

    def _leave_early(self) -> None:
        if self._training and threading.current_thread() is threading.main_thread():
            self._training.report_steps()
        self._leave()

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._left:
            return
        self._left = True
        self._interrupts.end()
        if self._link:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            with suppress(KeyboardInterrupt):
                self._link.leave(self._last_word())
        self.end()

    def _last_word(self) -> Ending:
        status, cause, details, exit_status = self._ending
        if status == "finished" and self._interrupts.stop_asked:
            status = "stopped"
        if status == "failed" and self._no_input and self._no_input.was_read:
            cause += f"\n  {ADVICE}"
        status, cause = self.verdict(status, cause, self._error)
        return Ending(
            status, cause, details, 128 + self.received if self.fatal and self.received else exit_status
        )


def _fault() -> str:
    return traceback.format_exc().rstrip()
