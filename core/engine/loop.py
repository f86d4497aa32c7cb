"""The engine's loop: commands, a fetch, its launches, and whatever falls due between two steps."""

import time
from typing import NamedTuple

from torch import nn

from ..checkpoints.saving import nothing_left
from ..checkpoints.settings import Settings
from ..control.health import Health
from ..control.learning_rate import LrChange
from ..control.reporter import EARLY_BLOCK, EARLY_STEPS
from ..control.run_control import RunControl
from ..data.feeder import Feeder
from ..graphs.cuda import CudaBackend
from ..protocol import events as ev
from ..protocol.state import Totals
from ..purity._torch import is_compiled
from ..purity.subject import Subject
from ..stepping.failure import TrainingError
from ..stepping.parallel import FSDP_ON_TAPE
from ..stepping.peers import Peers
from ..stepping.route import Way
from .block_trainer import VERIFIED_STEPS, BlockTrainer
from .checkpoints import Checkpoints, LastValidation
from .lr_table import LrTable
from .options import Options
from .pace import Pace
from .parts import Parts
from .scaler import Scaler
from .sharing import BatchGradients, data_reads_any
from .update import Update
from .validation import validate


class _Vote(NamedTuple):
    """What a rank brings to the meeting before a fetch. The first rank sets the pace."""

    failure: str
    unroll: int | None
    steps: int
    in_step: bool  # its data must not be fetched ahead


class Loop:
    def __init__(
        self,
        parts: Parts,
        options: Options,
        control: RunControl,
        peers: Peers,
        *,
        resume: bool = False,
        settings: Settings | None = None,
    ) -> None:
        self._parts, self._options, self._control, self._peers = parts, options, control, peers
        sink = control.sink
        assert sink is not None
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
            gradient_matters=BatchGradients(parts).matter,
            warn=lambda text: control.publish(ev.Message(text, "warning")),
        )
        self._checkpoints = Checkpoints(
            parts, self._scaler, schedule, self._feeder, options.checkpoint, sink, peers, settings or {}
        )
        totals, self._validated = self._checkpoints.resume() if resume else (Totals(), LastValidation())
        control.rows.use(device)
        if resume:
            control.resume_from(totals)
        total = self._total_steps()
        if total is not None and totals.step > total:
            total = totals.step
            control.publish(nothing_left(total))
        control.layers.holder.lockstep = True
        if parts.source.batches:
            control.layers.batches.steps_an_epoch = -(-parts.source.batches // options.accumulate)
        control.show_setup(device, options.precision, [objective.model], total, peers.size)
        control.health, control.checkpoint, control.set_lr = (
            Health(self._scaler.lowest),
            self._save,
            self._set_lr,
        )
        self._reporter = control.rows.reporter

        users = (objective.model, objective.loss, objective.step)
        roots = (
            *(each for each in users if each is not None),
            *([parts.trained] if parts.distributed else []),
        )
        self.update = update = Update(parts, options, self._scaler, schedule)
        self.step = control.step_class(
            update,
            Subject(device, roots, (parts.optimizer,)),
            options.graph,
            control,
            optimizers=[update.optimizer],
            keeps_grads=update.has_own_zero_grad,
            peers=peers,
            compiled=is_compiled(objective),
        )
        if isinstance(backend := self.step.backend, CudaBackend) and update.optimizer.copies is not None:
            backend.rewriting = update.optimizer.copies.capturing
        control.adopt(self.step)
        control.layers.sampler.gradients = lambda: update.gradients.latest
        self._trainer = BlockTrainer(parts, update, self.step, self._scaler, schedule, self._reporter, peers)
        self._trainer.batches, self._trainer.rearranged = control.layers.batches, self._feeder.rearranged
        self._periods = [each for each in (validation and validation.every, options.checkpoint.every) if each]
        self._pace = Pace(options.graph.unroll, device.type == "cuda", peers.size)
        for period in self._periods:
            self._pace.limit(period)
        self._first, self._graphs = totals, 0
        self._scripted = parts.source.is_scripted and options.graph.unroll == "auto"
        self._report_limits()

    def run(self) -> ev.Status:
        self._control.start()
        try:
            if self._validated.owed:
                self._validate()
            while self.round():
                pass
            self._reporter.finish()
            if not self._control.stopping:
                self._validate(is_due=False)
            self._checkpoint()
        except Exception as error:
            self._control.layers.ran_out(error)
            self._salvage()
            raise
        self.close()
        self._checkpoints.require(self._reporter.submitted)
        return "stopped" if self._control.stopping else "finished"

    def round(self) -> bool:
        """Train one fetch. False at the end."""
        steps = self._meet()
        if self._control.stopping or self._feeder.exhausted or not steps:
            return False
        if self._control.paused:
            self._control.rest()
            return True
        self._control.tend_profile()
        epoch, start = self._feeder.epoch, time.perf_counter()
        blocks = self._feeder.fetch(steps)
        seconds, count = time.perf_counter() - start, sum(block.count for block in blocks)
        if blocks:
            self._pace.fetched(count, seconds, blocks[0].layout.row_bytes)
            if self.step.verifying:
                self._reporter.finish()
                self._control.publish(self._trainer.verify(blocks))
        self._trainer.train(blocks, self._pace.unroll, seconds / max(count, 1))
        if self._feeder.epoch > epoch:
            self._pace.limit(self._feeder.steps_between_stops)
        self._after(bool(blocks), self._feeder.epoch > epoch)
        return True

    def close(self) -> None:
        self._control.release()
        self._schedule.notice()
        self._schedule.rewind(self._applied())
        self._feeder.close()
        if self._parts.validation is not None:
            self._parts.validation.source.close()

    def _meet(self) -> int:
        """Apply every rank's commands at the same step. Gives the number of steps to fetch."""
        reporter, pace, control, step = self._reporter, self._pace, self._control, self.step
        if self._options.checkpoint.every is None:
            control.ask_for_timed_checkpoint()
        replayed = reporter.totals.graph_steps - self._first.graph_steps
        launched = replayed + reporter.submitted - reporter.totals.step
        # Python that runs in the step may share generators and any other state with the data.
        sealed = step.route.way is Way.SEALED
        in_step = not sealed or self._feeder.in_step or self._scripted or self._schedule.in_step
        measured = reporter.totals.mode == ev.StepMode.GRAPH and not in_step
        unroll = pace.proposal(replayed, reporter.step_seconds) if measured else None
        fetched = pace.round_steps(reporter.step_seconds, replayed, not self._parts.source.runs_user_code)
        if reporter.submitted < EARLY_STEPS:
            unroll = min(unroll, EARLY_BLOCK) if unroll and pace.unroll < EARLY_BLOCK else None
            fetched = min(fetched, max(EARLY_BLOCK // pace.unroll, 1) * pace.unroll)
        if fetched > 1 and not in_step and self._graphs != step.sealed.graphs:
            in_step = self._data_waits_for_step()
        own = _Vote(control.health.failure, unroll, fetched, in_step)
        votes = control.meet(self._peers, own)
        if failure := next((vote.failure for vote in votes if vote.failure), ""):
            raise TrainingError(failure)
        if votes[0].unroll is not None:
            pace.adopt(votes[0].unroll, launched)
        ahead = control.wants_graph and step.sealed.graphs and not any(vote.in_step for vote in votes)
        steps = votes[0].steps if ahead and not control.layers.holder.held else 1
        if step.verifying and (ahead or (sealed and not self._parts.source.runs_user_code)):
            steps = max(steps, VERIFIED_STEPS)
        done, total = reporter.submitted, self._options.steps
        ends = [period - done % period for period in self._periods] + (
            [] if total is None else [total - done]
        )
        return max(0, min([steps, *ends]))

    def _data_waits_for_step(self) -> bool:
        self._graphs = self.step.sealed.graphs
        if data_reads_any(self._parts, self.step.sealed.changed_tensors()):
            self._feeder.in_step = True
            text = "The step changes a tensor that the data can read, so a launch holds one step."
            self._control.publish(ev.Message(text))
        return self._feeder.in_step

    def _after(self, trained: bool, epoch_ended: bool) -> None:
        done, validation, every = (
            self._reporter.submitted,
            self._parts.validation,
            self._options.checkpoint.every,
        )
        self._control.layers.tend(done)
        self._control.tend_profile()
        if epoch_ended and self._schedule.per_epoch:
            self._schedule.advance()  # first, since a checkpoint may be written during the validation
        if validation and (epoch_ended if validation.every is None else done % validation.every == 0):
            self._validate()
        if trained and every and done % every == 0 and not self._control.stopping:
            self._checkpoint()

    def _validate(self, is_due: bool = True) -> None:
        """One that only closes the run is no part of a longer run's schedule, as after a resume."""
        done, parts, peers = self._reporter.submitted, self._parts, self._peers
        if parts.validation is None or done == self._validated.step:
            return
        self._validated = self._validated._replace(owed=True)
        with self._control.phase("validating"):
            own = validate(parts, parts.validation, self._options, peers, self._control)
        if (metrics := peers.gather(own)[0]) is None:
            return
        counts = is_due or not self._schedule.on_plateau  # or a resume may find that it was due after all
        self._validated = LastValidation(done if counts else self._validated.step)
        self._control.publish(ev.Validated(done, metrics))
        if self._schedule.on_plateau and is_due:
            self._schedule.advance(metrics["loss"])
        if self._checkpoints.is_best(done, metrics):
            with self._control.phase("checkpointing"):
                self._checkpoints.save(self._reporter.totals, self._validated, metrics)

    def _checkpoint(self) -> None:
        if self._checkpoints.folder is not None:
            with self._control.checkpointing():
                self._save()

    def _save(self) -> None:
        if self._checkpoints.folder is not None and self._reporter.submitted:
            self._checkpoints.save(self._reporter.totals, self._validated)

    def _set_lr(self, lr: float) -> LrChange:
        self._reporter.drain()
        return LrChange.SCALED if self._schedule.set_lr(lr, self._applied()) else LrChange.AT_ZERO

    def _applied(self) -> int:
        return self._reporter.totals.step - self._reporter.totals.skipped

    def _salvage(self) -> None:
        """Report the steps that did finish. The state may be half updated, so it is not saved."""
        try:
            if self._control.alone:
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
            self._control.publish(
                ev.Message("The loss has parameters that the optimizer does not train.", "warning")
            )
        if why := self._scaler.no_kernels or self.update.optimizer.no_kernel:
            self._control.publish(ev.Message(f"The update runs on torch's slower kernels: {why}", "warning"))
        if self._parts.sharded and self._parts.device.type == "cpu":
            self.step.report(FSDP_ON_TAPE)
