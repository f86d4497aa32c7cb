"""The engine's loop: commands, a fetch, its launches, and whatever falls due between two steps."""

import time
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ..checkpoints.saving import CHECKPOINT_SECONDS, nothing_left
from ..checkpoints.settings import Settings
from ..control.background import Inbox
from ..control.health import Health
from ..control.profile import Profiler
from ..control.reporter import Reporter
from ..control.setup import setup_event
from ..data.feeder import Feeder
from ..protocol import events as ev
from ..protocol.commands import Command
from ..protocol.driver import Sink
from ..protocol.state import Totals
from ..purity._torch import is_compiled
from ..purity.subject import Subject
from ..stepping.failure import TrainingError
from ..stepping.graphed_step import GraphedStep
from ..stepping.optimizers import GraphedOptimizer
from ..stepping.parallel import FSDP_ON_TAPE
from ..stepping.peers import Peers
from .block_trainer import VERIFIED_STEPS, BlockTrainer
from .checkpoints import Checkpoints, LastValidation
from .lr_table import LrTable
from .options import Options
from .pace import Pace
from .parts import Parts
from .scaler import Scaler
from .update import Update
from .validation import validate


class _Vote(NamedTuple):
    """What a rank brings to the meeting before a fetch. All commands count; the first rank sets the pace."""

    commands: list[Command]
    failure: str
    unroll: int | None
    steps: int


class Loop:
    def __init__(
        self,
        parts: Parts,
        options: Options,
        sink: Sink,
        inbox: Inbox,
        peers: Peers,
        give_up: Callable[[str], None],
        *,
        resume: bool = False,
        settings: Settings | None = None,
    ) -> None:
        self._parts, self._options, self._sink, self._inbox, self._peers = parts, options, sink, inbox, peers
        self._heard: list[Command] = []  # taken from the inbox, and not applied yet
        device, objective, validation = parts.device, parts.objective, parts.validation
        self._scaler = Scaler(options.loss_scale, device)
        self._schedule = schedule = LrTable(parts.optimizer, parts.scheduler, parts.per_step, device)
        validates_epochs = validation is not None and validation.every is None
        # A generator may begin each epoch by changing the model, as a curriculum does.
        stop_at_epochs = schedule.per_epoch or validates_epochs or parts.source.runs_user_code
        self._feeder = Feeder(
            parts.source,
            device,
            stop_at_epochs,
            epochs=options.epochs,
            accumulate=options.accumulate,
            channels_last=options.channels_last,
        )
        self._checkpoints = Checkpoints(
            parts, self._scaler, schedule, self._feeder, options.checkpoint.keep, sink, peers, settings or {}
        )
        totals, self._validated = self._checkpoints.resume() if resume else (Totals(), LastValidation())
        total = self._total_steps()
        if total is not None and totals.step > total:
            total = totals.step
            sink.publish(nothing_left(total))
        sink.publish(setup_event(device, options.precision, [objective.model], total, peers.size))
        self._health = Health(self._scaler.lowest)
        self._reporter = Reporter(device, self._publish_metrics, totals, peers.rank)

        users = (objective.model, objective.loss, objective.step)
        roots = (
            *(each for each in users if each is not None),
            *([parts.trained] if parts.distributed else []),
        )
        self.step = GraphedStep(
            Update(parts, options, self._scaler, schedule),
            Subject(device, roots, (parts.optimizer,)),
            options.graph,
            sink.publish,
            lambda: self._reporter.submitted,
            give_up,
            wants_graph=options.mode == "graph",
            optimizers=[GraphedOptimizer(parts.optimizer, device, schedule.lrs)],
            keeps_grads=False,
            peers=peers,
            lockstep=True,
            compiled=is_compiled(objective),
        )
        self._trainer = BlockTrainer(parts, self.step, self._scaler, schedule, self._reporter, peers)
        self._periods = [each for each in (validation and validation.every, options.checkpoint.every) if each]
        self._pace = Pace(options.graph.unroll, device.type == "cuda", peers.size)
        for period in self._periods:
            self._pace.limit(period)
        self._first = totals
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        self._paused = self._stopping = self._verifying = False
        self._profiler = Profiler(self.step.phase, sink)
        self._report_limits()

    def run(self) -> ev.Status:
        self._sink.publish(ev.StatusChanged("running"))
        try:
            if self._validated.owed:
                self._validate()
            while self.round():
                pass
            self._reporter.finish()
            if not self._stopping:
                self._validate()
            self._checkpoint()
        except Exception:
            self._salvage()
            raise
        self.close()
        self._checkpoints.require(self._reporter.submitted)
        return "stopped" if self._stopping else "finished"

    def round(self) -> bool:
        """Train one fetch. False at the end."""
        steps = self._meet()
        if self._stopping or self._feeder.exhausted or not steps:
            return False
        if self._paused:
            self._inbox.wait(0.05)
            return True
        epoch, start = self._feeder.epoch, time.perf_counter()
        blocks = self._feeder.fetch(steps)
        seconds, count = time.perf_counter() - start, sum(block.count for block in blocks)
        if blocks:
            self._pace.fetched(count, seconds, blocks[0].layout.row_bytes)
            if self._verifying:
                self._verifying = False
                self._reporter.finish()
                self._sink.publish(self._trainer.verify(blocks))
        self._trainer.train(blocks, self._pace.unroll, seconds / max(count, 1))
        if self._feeder.epoch > epoch:
            self._pace.limit(self._feeder.steps_between_stops)
        self._after(bool(blocks), self._feeder.epoch > epoch)
        return True

    def close(self) -> None:
        self._profiler.abandon()
        self._schedule.show(self._applied())
        self.step.release()
        self._feeder.close()
        if self._parts.validation is not None:
            self._parts.validation.source.close()

    def _meet(self) -> int:
        """Apply every rank's commands at the same step. Gives the number of steps to fetch."""
        reporter, pace, commands = self._reporter, self._pace, self._take_commands()
        if self._options.checkpoint.every is None and time.monotonic() > self._checkpoint_due:
            commands.append(Command("checkpoint"))
        replayed = reporter.totals.graph_steps - self._first.graph_steps
        unroll = (
            pace.proposal(replayed, reporter.step_seconds)
            if reporter.totals.mode == ev.StepMode.GRAPH
            else None
        )
        votes = self._peers.gather(
            _Vote(commands, self._health.failure, unroll, pace.round_steps(reporter.step_seconds))
        )
        if failure := next((vote.failure for vote in votes if vote.failure), ""):
            raise TrainingError(failure)
        if votes[0].unroll is not None:
            pace.adopt(votes[0].unroll, replayed + reporter.submitted - reporter.totals.step)
        for vote in votes:
            for command in vote.commands:
                self._apply(command)
        casebook = self.step.casebook
        # An eager step may share a generator with the data, so it gets one batch at a time.
        steps = votes[0].steps if self.step.mode == ev.StepMode.GRAPH and casebook.wants_graph else 1
        if self._verifying and (casebook.blocker is None or not self._parts.source.runs_user_code):
            steps = max(steps, VERIFIED_STEPS)
        if self._profiler.waiting and not self._paused:
            reporter.finish()
            self._profiler.start(self._parts.device, reporter.submitted, reporter.timing)
        done, total = reporter.submitted, self._options.steps
        ends = [period - done % period for period in self._periods] + (
            [] if total is None else [total - done]
        )
        return max(0, min([steps, *ends]))

    def _has_commands(self) -> bool:
        self._heard += self._inbox.take()
        return bool(self._heard)

    def _take_commands(self) -> list[Command]:
        commands, self._heard = self._heard + self._inbox.take(), []
        return commands

    def _obey_in_validation(self) -> bool:
        """Waits while paused. False if the run is to stop."""
        while True:
            for commands in self._peers.gather(self._take_commands()):
                for command in commands:
                    self._apply(command)
            if self._stopping or not self._paused:
                return not self._stopping
            self._inbox.wait(0.05)

    def _apply(self, command: Command) -> None:
        match command.action:
            case "eager" | "graph":
                self.step.set_mode(command.action == "graph")
            case "recapture":
                self.step.recapture()
                self._reporter.finish()
            case "pause" | "resume" if self._paused != (command.action == "pause"):
                self._paused = not self._paused
                self._reporter.finish()
                self._sink.publish(ev.StatusChanged("paused" if self._paused else "running"))
            case "stop":
                self._stopping = True
            case "checkpoint":
                self._checkpoint()
            case "lr":
                self._set_lr(command.value)
            case "verify" | "profile" if self._paused:
                self._sink.publish(
                    ev.Message(f"The run is paused. Resume it, then {command.action}.", "warning")
                )
            case "verify":
                self._verifying = True
            case "profile":
                self._profiler.wanted = True

    def _after(self, trained: bool, epoch_ended: bool) -> None:
        done, validation, every = (
            self._reporter.submitted,
            self._parts.validation,
            self._options.checkpoint.every,
        )
        if self._profiler.finish_if_due(done, self.step.mode):
            self._reporter.interrupt()
        if epoch_ended and self._schedule.per_epoch:
            self._schedule.advance()  # first, since a checkpoint may be written during the validation
        if validation and (epoch_ended if validation.every is None else done % validation.every == 0):
            self._validate()
        if trained and every and done % every == 0 and not self._stopping:
            self._checkpoint()

    def _validate(self) -> None:
        done, parts, peers = self._reporter.submitted, self._parts, self._peers
        if parts.validation is None or done == self._validated.step:
            return
        self._reporter.finish()
        self._validated = self._validated._replace(owed=True)
        with self.step.phase("validating"):
            own = validate(
                parts, parts.validation, self._options, peers, self._has_commands, self._obey_in_validation
            )
        if (metrics := peers.gather(own)[0]) is None:
            return
        self._validated = LastValidation(done)
        self._sink.publish(ev.Validated(done, metrics))
        if self._schedule.on_plateau:
            self._schedule.advance(metrics["loss"])

    def _checkpoint(self) -> None:
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        if self._checkpoints.folder is not None and self._reporter.submitted:
            self._reporter.finish()
            with self.step.phase("checkpointing"):
                self._checkpoints.save(self._reporter.totals, self._validated)

    def _set_lr(self, lr: float | None) -> None:
        self._reporter.drain()
        if lr is None or not 0 <= lr < float("inf"):
            self._sink.publish(ev.Message(f"A learning rate is a number from 0 up, not {lr}.", "warning"))
        elif self._schedule.set_lr(lr, self._applied()):
            self._sink.publish(
                ev.Message(f"The learning rate is now {lr:g}, and the schedule goes on from there.")
            )
        else:
            self._sink.publish(ev.Message("The schedule is at 0, which no factor can change.", "warning"))

    def _applied(self) -> int:
        return self._reporter.totals.step - self._reporter.totals.skipped

    def _publish_metrics(self, event: ev.Event) -> None:
        self._sink.publish(event)
        if isinstance(event, ev.Steps) and (warning := self._health.watch(event)):
            self._sink.publish(warning)

    def _salvage(self) -> None:
        """Report the steps that did finish. The state may be half updated, so it is not saved."""
        try:
            if self._peers.size == 1:  # a dead rank's collectives never finish
                self._reporter.drain()
                self.close()
        except RuntimeError:
            self._feeder.close()  # the device is lost

    def _total_steps(self) -> int | None:
        options, batches = self._options, self._parts.source.batches
        by_epochs = options.epochs * -(-batches // options.accumulate) if options.epochs and batches else None
        return min(filter(None, [options.steps, by_epochs]), default=None)

    def _report_limits(self) -> None:
        updated = {each for group in self._parts.optimizer.param_groups for each in group["params"]}
        if isinstance(loss := self._parts.objective.loss, nn.Module) and any(
            each.requires_grad and each not in updated for each in loss.parameters()
        ):
            self._sink.publish(
                ev.Message("The loss has parameters that the optimizer does not train.", "warning")
            )
        if self._scaler.no_kernels:
            self._sink.publish(
                ev.Message(f"Loss scaling takes more kernels: {self._scaler.no_kernels}", "warning")
            )
        if self._parts.sharded and self._parts.device.type == "cpu":
            self.step.report(FSDP_ON_TAPE)
