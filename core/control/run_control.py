"""What every driver's run has: commands, the ranks' votes, findings, health, phases and profiles."""

import math
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import nn

from ..checkpoints.saving import CHECKPOINT_SECONDS
from ..follow.graphed_step import GraphedStep
from ..layers.diagnosis import Diagnosis
from ..layers.watching import LayerWatch, WatchedRun
from ..protocol import events as ev
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.state import Totals
from ..stepping.failure import describe_failure
from ..stepping.peers import Peers, rank, world_size
from .announcer import Announcer
from .edit_timing import EditTimer
from .gpu_problem import gpu_problem
from .health import Health
from .learning_rate import LrChange, set_first_lr
from .profile import Profiler
from .rows import Rows
from .setup import setup_event
from .steered import SteeredStep
from .termination import end_stuck_process

T = TypeVar("T")

_REST_SECONDS = 0.05  # between two meetings of a paused run's ranks
_NAP = 0.005
_NO_STEP = "no graphed step has run yet"
_NO_CHECKPOINT = "the script saves its own. Pass `checkpoint=` to `watch` to have it called"


class RunControl:
    """Only `commands.append` and `give_up` may be used from another thread."""

    def __init__(
        self,
        sink: Sink | None,
        *,
        wants_graph: bool = True,
        commands: deque[Command] | None = None,
        on_stuck: Callable[[str, int | None], None] | None = None,
        peers: Peers | None = None,
    ) -> None:
        """`peers` is None in a user's script, whose process group and standard error are its own."""
        self.sink, self.wants_graph, self._on_stuck, self._peers = sink, wants_graph, on_stuck, peers
        self.commands: deque[Command] = deque() if commands is None else commands
        self.rows = Rows(self.publish, rank() if peers is None else peers.rank)
        self.steps: list[SteeredStep] = []
        self.health = Health()
        watched = WatchedRun(
            self.publish, self._hold, self._diagnosed, drain=lambda: self.rows.finish(),
            summon=lambda: self.commands.append(Command("meet")),
            optimizers=lambda: [each.optimizer for step in self.steps for each in step.optimizers],
        )  # fmt: skip
        self.layers = LayerWatch(watched, heard=sink is not None)
        # What a driver may do in its own way.
        self.step_class = GraphedStep
        self.checkpoint: Callable[[], None] | None = None
        self.ranks_save_together = True
        self.set_lr: Callable[[float], LrChange] = self._set_first_lr
        self.on_attend: Callable[[], None] = lambda: None  # also while paused
        self.paused = self.stopping = False
        self.summoned = False  # all ranks know that one of them has commands
        self._profiler = Profiler(self.phase, sink, self.layers)
        self._announcer, self._edit_timer = Announcer(self.publish), EditTimer()
        self._phase = ""
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS

    # Starting

    def join(self, peers: Peers, sink: Sink) -> None:
        """Become one rank among `peers`, before the first step."""
        self._peers, self.sink, self._profiler = peers, sink, Profiler(self.phase, sink, self.layers)
        self.rows = Rows(self.publish, peers.rank)

    def resume_from(self, totals: Totals) -> None:
        self.rows.restart(totals)
        self.publish(ev.Rewound(totals.step, totals.skipped, totals.graph_steps, totals.followed_steps))

    def notice_unusable_gpu(self, device: torch.device, index: int = 0) -> None:
        """`device` is what `auto`, or a script's own test for a GPU, has chosen."""
        if device.type == "cpu" and (problem := gpu_problem(index)):
            self.publish(ev.GpuUnusable(problem))

    def show_setup(
        self,
        device: torch.device,
        precision: str,
        modules: Iterable[nn.Module],
        total: int | None,
        ranks: int,
    ) -> None:
        modules = list(modules)
        self.publish(setup_event(device, precision, modules, total, ranks))
        self.layers.show(device, modules, precision == "fp16", self.position)

    def start(self) -> None:
        self._phase, self._checkpoint_due = "", time.monotonic() + CHECKPOINT_SECONDS
        self.publish(ev.StatusChanged("running"))

    def adopt(self, step: SteeredStep) -> None:
        self.rows.use(step.subject.device)
        self.rows.reporter.comparison.forget()
        self.steps.append(step)
        step.set_mode(self.wants_graph)
        step.hold(self.layers.holder.held)
        self.layers.graphed = True
        self.announce()

    def dismiss(self, step: SteeredStep) -> None:
        step.release()
        self.steps.remove(step)

    # Reporting

    @property
    def position(self) -> int:
        return self.rows.steps

    def publish(self, event: ev.Event) -> None:
        if isinstance(event, ev.Steps | ev.Captured):
            self.layers.see(event)
        if self.sink is None:
            return
        self.sink.publish(event)
        if isinstance(event, ev.Steps):
            if warning := self.health.watch(event, self.layers.diagnosis and self.layers.diagnosis.event):
                self.sink.publish(warning)
            if self._announcer.due is not None and event.last >= self._announcer.due:
                self._publish_findings(may_wait=False)
        elif isinstance(event, ev.Timing) and not event.rank:
            if timed := self._edit_timer.see(event, self.rows.totals.way):
                self.sink.publish(timed)
        elif isinstance(event, ev.Message) and event.level == "error":  # the edit was taken back
            self._edit_timer.cancel()
        elif isinstance(event, ev.Phase):
            self._phase = event.name

    def announce(self) -> None:
        """Publish the steps' findings and the mode, if they have changed."""
        fallbacks = [step.fallback for step in self.steps if step.fallback and self.wants_graph]
        self._publish_findings(may_wait=self.wants_graph and not fallbacks)
        self._announcer.mode(self.position, self.wants_graph, fallbacks)
        for fallback in fallbacks if self._peers is None and rank() == 0 else ():
            self._announcer.print_once(fallback)

    def _publish_findings(self, may_wait: bool) -> None:
        overflow = self.layers.diagnosis.finding if self.layers.diagnosis else None
        found = (each for step in self.steps for each in step.findings)
        self._announcer.findings(self.position, overflow, found, may_wait)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Something between two steps, whose time is no step's."""
        outer = self._phase or ("warmup" if self.steps else "training")
        self.rows.finish()
        self.publish(ev.Phase(name))
        try:
            yield
        finally:
            self.publish(ev.Phase(outer))

    def _hold(self, held: bool) -> None:
        for step in self.steps:
            step.hold(held)
        if held:
            self.rows.interrupt()
            self.rows.reporter.interrupt()

    def _diagnosed(self, diagnosis: Diagnosis) -> None:
        self.publish(diagnosis.event)
        self._publish_findings(may_wait=False)

    # Between two steps. Ranks call these together.

    def attend(self, peers: Peers, *, between_steps: bool = True, done: int | None = None) -> None:
        """For a loop that is not cgtop's: all that is due, at next to no cost when nothing is.

        `done` counts the steps whose update is made, if that takes in the open one.
        """
        self.on_attend()
        if between_steps or done is not None:
            self.layers.tend(self.position if done is None else done)
        if self._profiler.active:
            self.tend_profile(done)
        if self.summoned if peers.size > 1 else self.commands:
            self.obey(peers, between_steps=between_steps)

    def obey(self, peers: Peers, *, between_steps: bool = True) -> None:
        """Meet the other ranks, and again for as long as the run is paused."""
        self.meet(peers, None, between_steps=between_steps)
        while self.paused and not self.stopping:
            self.rest()
            self.meet(peers, None, between_steps=between_steps)

    def meet(self, peers: Peers, vote: T, *, between_steps: bool = True) -> list[T]:
        """Apply all ranks' commands at the same step, and give their votes.

        A rank that is not `between_steps` keeps its own commands for later.
        """
        self.summoned = False
        own = [self.commands.popleft() for _ in range(len(self.commands) if between_steps else 0)]
        ballots = peers.gather((own, (vote, self.layers.ballot())))
        self.layers.agree([each for _, (_, each) in ballots])
        for commands, _ in ballots:
            for command in commands:
                self._apply(command, peers)
        return [theirs for _, (theirs, _) in ballots]

    def meet_in_validation(self, peers: Peers, busy: bool) -> tuple[bool, bool]:
        """Whether any rank has batches left, and whether any has commands."""
        votes = peers.gather((busy, bool(self.commands)))
        return any(vote[0] for vote in votes), any(vote[1] for vote in votes)

    def rest(self) -> None:
        """A moment of a pause, which a command cuts short."""
        deadline = time.monotonic() + _REST_SECONDS
        time.sleep(_NAP)
        while not self.commands and time.monotonic() < deadline:
            time.sleep(_NAP)
        self.on_attend()

    @property
    def profiling(self) -> bool:
        return self._profiler.active

    def tend_profile(self, done: int | None = None) -> None:
        """Start the profile that was asked for, or finish the one that has seen enough steps."""
        if self._profiler.waiting:
            self.rows.finish()
            device = self.steps[0].subject.device if self.steps else torch.device("cpu")
            self._profiler.start(device, self.position, self.rows.reporter.timing)
        elif self._profiler.active:
            self._profiler.finish_if_due(self.position, self.rows.mode, done or self.position)

    def ask_for_timed_checkpoint(self) -> None:
        """By the first rank's clock."""
        if time.monotonic() > self._checkpoint_due and not self.rows.rank:
            self._checkpoint_due = math.inf
            self.commands.append(Command("checkpoint"))

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        with self.phase("checkpointing"):
            yield

    def checkpoint_on_request(self, save: Callable[[], None], peers: Peers) -> None:
        """A failure is a warning: a viewer's key must not end the training."""
        with self.checkpointing():
            try:
                save()
            except Exception as error:
                if peers.size > 1 and self.ranks_save_together:  # the others would wait for this one
                    raise
                self.publish(ev.Message(f"No checkpoint: {describe_failure(error)}", "warning"))

    # Ending

    def give_up(self, cause: str, failed_rank: int | None = None) -> None:
        """The training thread is stuck in a launch or a collective, where no exception reaches it."""
        if self._on_stuck is None:
            end_stuck_process(self.sink, cause)
        else:
            self._on_stuck(cause, failed_rank)

    @property
    def alone(self) -> bool:
        """No step waits for another rank, whose collectives would never finish if it died."""
        return all(step.peers.size == 1 for step in self.steps)

    def report_steps(self) -> None:
        with suppress(RuntimeError):  # the device may be lost
            if self.alone:
                self.rows.finish()

    def release(self) -> None:
        """Report the last steps, and free the graphs."""
        self._profiler.abandon()
        self.rows.finish()
        self.layers.finish()
        if self._announcer.due is not None:
            self._publish_findings(may_wait=False)
        for step in self.steps:
            step.release()

    def finish(self, error: BaseException | None = None) -> ev.StatusChanged:
        """`release`, as far as `error` allows. Gives the status of a run that ends in it."""
        clean_exit = isinstance(error, SystemExit) and not error.code
        failed = not (error is None or isinstance(error, KeyboardInterrupt) or clean_exit)
        if error is not None:
            self.layers.ran_out(error)
        with suppress(RuntimeError):  # the device may be lost
            self._profiler.abandon()
            if not failed or self.alone:
                self.release()
        self.layers.turn_off()
        if error is not None and failed:
            return ev.StatusChanged(
                "failed", describe_failure(error), "".join(traceback.format_exception(error))
            )
        return ev.StatusChanged("stopped" if self.stopping or error is not None else "finished")

    def _apply(self, command: Command, peers: Peers) -> None:
        match action := command.action:
            case "layers" | "memory":
                self.layers.show_interest(action)
            case "meet":
                pass
            case _ if self._peers is None and peers.size < world_size() and action != "profile":
                self._decline(action, "it would reach this rank alone, as no graphed step uses DDP or FSDP")
            case "eager" | "graph" | "recapture":
                self._switch(action)
            case "pause" | "resume" if self.paused != (action == "pause"):
                self.paused = not self.paused
                self.rows.finish()
                self.publish(ev.StatusChanged("paused" if self.paused else "running"))
            case "stop":
                self.stopping = True
            case "checkpoint" if self.checkpoint is not None:
                self.checkpoint_on_request(self.checkpoint, peers)
            case "checkpoint":
                self._decline(action, _NO_CHECKPOINT)
            case "lr":
                self._change_lr(command.value)
            case "verify" | "profile" if self.paused:
                self.publish(ev.Message(f"The run is paused. Resume it, then {action}.", "warning"))
            case "verify":
                for step in self.steps:
                    step.verifying = True
                if not self.steps:
                    self.publish(ev.Verified(self.position, False, f"Not verified: {_NO_STEP}.", False))
            case "profile":
                self._profiler.ask()

    def _switch(self, action: str) -> None:
        self.wants_graph = action != "eager"
        self.rows.finish()
        if not self.wants_graph:
            self._edit_timer.cancel()
        for step in self.steps:
            if action != "recapture":
                step.set_mode(self.wants_graph)
            elif step.recapture():
                self.rows.reporter.comparison.forget()
                self._edit_timer.edited()
                self.layers.edited()
        self.announce()
        if not self.steps:
            self._decline(action, f"{_NO_STEP}; it will hold for any that does")

    def _change_lr(self, lr: float | None) -> None:
        if lr is None or not 0 <= lr < math.inf:
            self._decline("lr", f"a learning rate is a number from 0 up, not {lr}")
        elif (change := self.set_lr(lr)) in (LrChange.SCALED, LrChange.ASSIGNED):
            self.publish(ev.Message(f"The learning rate is now {lr:g}, {change.value}."))
        else:
            self._decline("lr", change.value)

    def _set_first_lr(self, lr: float) -> LrChange:
        return set_first_lr([each for step in self.steps for each in step.optimizers], lr)

    def _decline(self, action: str, why: str) -> None:
        self.publish(ev.Message(f"`{action}` did nothing: {why}.", "warning"))
