"""A run whose loop is not cgtop's: it routes commands to its graphed steps, and merges what they find."""

import math
import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch

from ..protocol import events as ev
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.findings import Finding, errors_first
from ..stepping.failure import describe_failure
from ..stepping.peers import Peers, rank, world_size
from .profile import Profiler
from .rows import Rows

if TYPE_CHECKING:
    from .guest import GuestStep

_NAP = 0.01
_NO_STEP = "no graphed step has run yet"


class WatchedRun:
    """Only `commands.append` may be used from another thread."""

    def __init__(
        self,
        sink: Sink | None,
        take_commands: Callable[[], list[Command]] = list,
        *,
        wants_graph: bool = True,
        tells_stderr: bool = True,
    ) -> None:
        """Commands are appended to `commands`, or fetched with `take_commands`."""
        self._sink, self._take_commands, self._tells_stderr = sink, take_commands, tells_stderr
        self.commands: deque[Command] = deque()
        self.rows = Rows(self.publish)
        self.guests: list[GuestStep] = []
        self.wants_graph = wants_graph
        self.checkpoint: Callable[[], None] | None = None
        self.give_up: Callable[[str], None] = self._end_process
        self.on_attend: Callable[[], None] = lambda: None  # also while paused
        self.stopping = False
        self.summoned = False  # all ranks know that one of them has commands
        self._paused = False
        self._profiler = Profiler(self.phase, sink)
        self._findings: tuple[Finding, ...] = ()
        self._mode: tuple[object, ...] = ()
        self._told: set[str] = set()
        self._phase = ""

    def publish(self, event: ev.Event) -> None:
        if isinstance(event, ev.Phase):
            self._phase = event.name
        if self._sink is not None:
            self._sink.publish(event)

    def adopt(self, guest: "GuestStep") -> None:
        self.rows.use(guest.subject.device)
        self.guests.append(guest)
        guest.run = self
        guest.step.set_mode(self.wants_graph)
        self.announce()

    def dismiss(self, guest: "GuestStep") -> None:
        guest.step.release()
        self.guests.remove(guest)

    def announce(self) -> None:
        found = dict.fromkeys(each for guest in self.guests for each in guest.findings)
        findings = errors_first(found)
        if findings != self._findings:
            self._findings = findings
            self.publish(ev.Findings(self.rows.steps, findings))
        fallbacks = [guest.fallback for guest in self.guests if guest.fallback and self.wants_graph]
        if (mode := (self.wants_graph, *fallbacks[:1])) != self._mode:
            self._mode = mode
            self.publish(
                ev.ModeChanged(self.rows.steps, "graph" if self.wants_graph else "eager", *fallbacks[:1])
            )
        for fallback in fallbacks:
            self._tell(fallback)

    def has_commands(self) -> bool:
        self.commands.extend(self._take_commands())
        return bool(self.commands)

    def attend(self, peers: Peers, *, between_steps: bool = True) -> None:
        """Obey the commands that have come, and wait while paused.

        Ranks call it together. Each passes on its own commands only `between_steps`.
        """
        self.on_attend()
        if self._profiler.waiting:
            self.rows.finish()
            device = self.guests[0].subject.device if self.guests else torch.device("cpu")
            self._profiler.start(device, self.rows.steps, self.rows.timing)
        else:
            self._profiler.finish_if_due(self.rows.steps, self.rows.mode)
        if not (self.summoned if peers.size > 1 else self.has_commands()):
            return
        self.summoned = False
        while True:
            count = len(self.commands) if between_steps and self.has_commands() else 0
            own = [self.commands.popleft() for _ in range(count)]
            for command in (each for theirs in peers.gather(own) for each in theirs):
                self._obey(command, peers)
            if not self._paused or self.stopping:
                return
            time.sleep(_NAP)
            self.on_attend()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._phase
        self.rows.finish()
        self.publish(ev.Phase(name))
        try:
            yield
        finally:
            self.publish(ev.Phase(outer or "training"))

    def report_steps(self) -> None:
        with suppress(RuntimeError):  # the device may be lost
            if all(guest.peers.size == 1 for guest in self.guests):  # a dead rank's collectives never finish
                self.rows.finish()

    def finish(self, error: BaseException | None = None) -> ev.StatusChanged:
        """Report the last steps and free the graphs. Gives the status that a run ending in `error` has."""
        failed = not (error is None or isinstance(error, KeyboardInterrupt) or _clean_exit(error))
        # The device may be lost, and a dead rank's collectives never finish.
        with suppress(RuntimeError):
            self._profiler.abandon()
            if not failed or all(guest.peers.size == 1 for guest in self.guests):
                self.rows.finish()
                for guest in self.guests:
                    guest.step.release()
        if error is not None and failed:
            return ev.StatusChanged(
                "failed", describe_failure(error), "".join(traceback.format_exception(error))
            )
        return ev.StatusChanged("stopped" if self.stopping or error is not None else "finished")

    def _end_process(self, cause: str) -> None:
        """The script's thread is stuck in the device's queue, where no exception reaches it."""
        self.publish(ev.StatusChanged("failed", cause))
        if self._sink is not None:
            self._sink.flush()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"cgtop: {cause}", file=sys.stderr, flush=True)
        os._exit(1)

    def _obey(self, command: Command, peers: Peers) -> None:
        action = command.action
        if peers.size < world_size() and action != "profile":
            self._decline(action, "it would reach this rank alone, as no graphed step uses DDP or FSDP")
        elif action in ("eager", "graph", "recapture"):
            self.wants_graph = action != "eager"
            self.rows.finish()
            for guest in self.guests:
                guest.step.recapture() if action == "recapture" else guest.step.set_mode(self.wants_graph)
            self.announce()
            if not self.guests:
                self._decline(action, f"{_NO_STEP}; it will hold for any that does")
        elif action in ("pause", "resume"):
            self._paused = action == "pause"
            self.rows.finish()
            self.publish(ev.StatusChanged("paused" if self._paused else "running"))
        elif action == "stop":
            self.stopping = True
        elif action == "checkpoint" and self.checkpoint is None:
            self._decline(action, "the script saves its own. Pass `checkpoint=` to `watch` to have it called")
        elif action == "checkpoint" and self.checkpoint is not None:
            with self.phase("checkpointing"):
                self.checkpoint()
        elif action == "lr":
            self._set_lr(command.value)
        elif action == "verify":
            for guest in self.guests:
                guest.verifying = True
            if not self.guests:
                self.publish(ev.Verified(self.rows.steps, False, f"Not verified: {_NO_STEP}.", False))
        else:
            self._profiler.wanted = True

    def _decline(self, action: str, why: str) -> None:
        self.publish(ev.Message(f"`{action}` did nothing: {why}.", "warning"))

    def _set_lr(self, lr: float | None) -> None:
        everyone = [each for guest in self.guests for each in guest.optimizers]
        if lr is None or not 0 <= lr < math.inf:
            return self._decline("lr", f"a learning rate is a number from 0 up, not {lr}")
        if not everyone:
            return self._decline("lr", "no graphed step has an optimizer")
        optimizer = everyone[0].optimizer
        if not (scheduled := float(optimizer.param_groups[0].get("lr") or 0)):
            return self._decline("lr", "the schedule is at 0, which no factor can change")
        alike = [each for each in everyone if each.optimizer is optimizer]
        if any(each.takes_factor for each in alike):
            for each in alike:
                each.factor = lr / scheduled
            after = "and the schedule goes on from there"
        else:
            for group in optimizer.param_groups:
                group["lr"] *= lr / scheduled
            after = "until the script or a scheduler assigns another"
        return self.publish(ev.Message(f"The learning rate is now {lr:g}, {after}."))

    def _tell(self, fallback: str) -> None:
        if self._tells_stderr and fallback not in self._told and rank() == 0:
            self._told.add(fallback)
            fix = next((each.fix for each in self._findings if each.fix and each.message in fallback), "")
            print(f"cgtop: running eagerly. {fallback}", *filter(None, [fix]), sep="\n  ", file=sys.stderr)


def _clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code
