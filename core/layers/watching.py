"""All that a run learns of its layers, behind the few calls that its control makes."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim import Optimizer

from ..protocol import events as ev
from ..protocol.commands import Interest
from ..protocol.driver import Publish
from ..purity._torch import without_function_modes
from ..stepping.failure import describe_failure
from ..stepping.peers import rank
from . import memory
from .detective import Detective
from .diagnosis import Diagnosis, on_rank
from .holding import Holder
from .look import Look
from .memory_reports import MemoryReports
from .norms import NormSample
from .sampler import LayerSampler
from .tree import ModuleTree

_GLANCE_SECONDS = 0.02  # at least, between two looks at what is due
_SAME_TROUBLE = 3  # steps between two ranks' first lost ones


class WatchedRun(NamedTuple):
    publish: Publish
    hold: Callable[[bool], None]  # have the coming steps run eagerly, and untimed, or let them go
    diagnosed: Callable[[Diagnosis], None]
    drain: Callable[[], None]  # wait for the rows that are on their way
    summon: Callable[[], None]  # have the ranks meet
    optimizers: Callable[[], Sequence[Optimizer]]


class LayerBallot(NamedTuple):
    rank: int
    holds: bool
    diagnosis: Diagnosis | None


class LayerWatch:
    """It does nothing before `show`. A fault of its own turns it off, and never ends the run."""

    def __init__(self, run: WatchedRun, heard: bool) -> None:
        """`heard` says that this is a run with a sink, whose batches count from its first."""
        self._run, self.enabled = run, os.environ.get("CGTOP_LAYERS") != "0"
        self.holder = Holder(run.hold)
        self._detective = Detective(self.holder, self._report)
        self.batches, self._troubles = self._detective.batches, self._detective.troubles
        self.sampler = LayerSampler(run.publish, self._troubles)
        self.on, self.batches.enabled = False, self.enabled and heard
        self.resting = False  # a profile is being taken, in which its kernels have no place
        self.graphed = False  # the run has a step whose graphs a look would pause
        self.diagnosis: Diagnosis | None = None  # the latest
        self._unsent: Diagnosis | None = None  # to the other ranks
        self._device, self._models = torch.device("cpu"), list[nn.Module]()
        self._tree: ModuleTree | None = None
        self._fault: Exception | None = None  # its frames may hold pinned tensors
        self._sample: NormSample | None = None  # of the step that is looked at
        self._done = self._tape = self._rank = self._optimizers = 0
        self._memory = MemoryReports(run.publish)
        self._due = 0.0  # before which only a step's number, or trouble, makes work

    def show(self, device: torch.device, models: Iterable[nn.Module], scaled: bool, done: int) -> None:
        models = list(models)
        if not self.enabled or (self.on and (device, models) == (self._device, self._models)):
            return
        self.on = self.batches.enabled = True
        self._device, self._models, self._tree, self._rank, self._due = device, models, None, rank(), 0.0
        self._done = done
        with self._safely():
            self._detective.spare.drop()
            trained = ModuleTree(models, self._run.optimizers()).trained
            self._detective.spare.keep(trained, done, scaled or self._troubles.scaled)

    @property
    def tree(self) -> ModuleTree:
        optimizers = self._run.optimizers()
        if self._tree is None or self._tree.has_grown or len(optimizers) != self._optimizers:
            self._tree, self._optimizers = ModuleTree(self._models, optimizers), len(optimizers)
            self._detective.spare.expect(self._tree.trained)
        return self._tree

    def see(self, event: ev.Steps | ev.Captured) -> None:
        if isinstance(event, ev.Captured):
            self._tape = event.memory
            self._memory.changed()
            self._due = min(self._due, self._memory.due)
        elif self.batches.enabled:
            self._detective.see(event)
            if self._troubles.found is not None:
                self._due = 0.0

    def tend(self, done: int) -> None:
        """Between two steps, with the last one's gradients still in place."""
        self._done = done
        if self.on and (
            time.monotonic() >= self._due or done >= self.sampler.next_step or self.holder.wanted
        ):
            self._do_what_is_due(done)

    def show_interest(self, page: Interest) -> None:
        self._due = 0.0
        if page == "layers":
            self.sampler.show_interest()
        elif self.on and not self._rank:
            self._memory.show_interest()
            with self._safely():
                self._memory.publish_now(self._count_memory)

    def edited(self) -> None:
        self.diagnosis = None
        self._detective.start_afresh()

    def ballot(self) -> LayerBallot:
        unsent, self._unsent = self._unsent, None
        return LayerBallot(self._rank, self.holder.wanted, unsent)

    def agree(self, ballots: Sequence[LayerBallot]) -> None:
        """Every rank's."""
        if self.holder.lockstep:
            self.holder.agree(any(each.holds for each in ballots))
        for at, _, diagnosis in ballots:
            if diagnosis is not None and at and len(ballots) == 1 and diagnosis.event.cause == "batch":
                # The first rank is out of reach, and can find all but this by itself.
                print(f"cgtop: {on_rank(diagnosis, at).event.message}", file=sys.stderr)
            elif diagnosis is not None and at != self._rank:
                if diagnosis.certain:
                    self._detective.explained(diagnosis)
                if not self._rank:
                    self._tell(on_rank(diagnosis, at))

    def ran_out(self, error: BaseException) -> None:
        """If that is for want of memory, publish where it is, while the error's frames still hold it."""
        if self.enabled and memory.is_exhaustion(error):
            with self._safely():
                if not self.on and torch.cuda.is_initialized():
                    self._device = torch.device("cuda", torch.cuda.current_device())
                split = self._count_memory()()
                self._run.publish(replace(split, exhausted=True, advice=memory.what_to_lower(split)))
            self.turn_off()

    def finish(self) -> None:
        """Once the last rows have come."""
        if self.on:
            with self._safely():
                if self._device.type == "cuda":
                    torch.cuda.current_stream(self._device).query()  # raises if the device is lost
                self.holder.leave(self._troubles.latest.step)
                self.holder.leave(None)
                self._detective.give_up(self.tree)
                if not self._rank and self._troubles.latest.step:
                    self._done = self._troubles.latest.step
                    self.sampler.finish(self.tree)
                    self._memory.publish_now(self._count_memory)
        self.turn_off()
        if self._fault is None:
            self.forget()
            self.batches.close()

    def forget(self) -> None:
        """The models, until the next `show`: their memory may be wanted."""
        self._stop()
        self._models, self._tree, self._sample = [], None, None
        self.sampler.forget()
        self._detective.forget()

    def turn_off(self) -> None:
        """It frees nothing: the device may be lost, and then freeing a pinned tensor aborts the process."""
        self.enabled = self.batches.enabled = False
        self._stop()

    def _stop(self) -> None:
        self.on = False
        self.holder.leave(None)
        self.holder.apply()

    @contextmanager
    def _safely(self) -> Iterator[None]:
        try:
            with without_function_modes():
                yield
        except Exception as error:
            self._fault = error
            self.turn_off()
            self._run.publish(
                ev.Message(f"The layers are no longer watched: {describe_failure(error)}", "warning")
            )

    def _report(self, diagnosis: Diagnosis) -> None:
        self._unsent = diagnosis
        if self._rank:
            self._run.summon()
        else:
            self._tell(diagnosis)

    def _tell(self, diagnosis: Diagnosis) -> None:
        known = self.diagnosis
        same = known is not None and abs(known.event.since - diagnosis.event.since) < _SAME_TROUBLE
        if (
            known
            and same
            and known.finding.rank != diagnosis.finding.rank
            and known.certain >= diagnosis.certain
        ):
            return
        self.diagnosis = diagnosis
        self._run.diagnosed(diagnosis)

    def _do_what_is_due(self, done: int) -> None:
        now, detective, sampler = time.monotonic(), self._detective, self.sampler
        with self._safely():
            self.holder.leave(done)
            if detective.busy:
                self._run.drain()
                detective.go_on(self.tree)
            if detective.inquiry is not None and not self.holder.wanted:
                detective.look(done, self._measure, self._look_ended)
            if not self.resting and now > detective.spare.due:
                self._keep_spare(done)
            due = math.inf
            if self._rank:
                sampler.next_step = math.inf
            elif not self.resting:
                self._sample_if_due(done, now)
                self._memory.tend(self._count_memory, now, in_background=self._device.type == "cuda")
                due = min(sampler.due(now, self.graphed), self._memory.due)
            due = max(min(due, detective.spare.due), now + _GLANCE_SECONDS)
            self._due = 0.0 if detective.busy or self.resting else due
        self.holder.apply()

    def _keep_spare(self, done: int) -> None:
        spare, latest = self._detective.spare, self._troubles.latest
        if latest.step > spare.step and not (latest.lost or self._detective.busy):
            spare.keep(self.tree.trained, done, self._troubles.scaled)

    def _sample_if_due(self, done: int, now: float) -> None:
        sampler = self.sampler
        if sampler.is_due(done, now):
            sampler.take(self.tree, done)
        sampler.publish_ready()
        if not self.holder.wanted and now >= sampler.held_step_due(now, self.graphed):
            if not memory.eager_step_fits(self._device):
                sampler.held(math.inf)
                return
            look = Look(False, self._measure)

            def ended(step: int, seconds: float) -> None:
                look.close()
                if step > done:
                    sampler.held(seconds)
                    self._look_ended(look, step)

            self.holder.visit(done, look.around, ended)

    def _measure(self, leaves: list[Tensor]) -> None:
        """At the end of each backward of a step that is looked at."""
        if not self._rank:
            self._sample = self._sample or NormSample(self.tree, scaled=True)
            self._sample.measure_gradients(((each, each.grad) for each in leaves), 1.0)

    def _look_ended(self, look: Look, step: int) -> None:
        sample, self._sample = self._sample, None
        if (tree := self.tree.with_models(look.outermost, self._run.optimizers())) is not self._tree:
            self._tree, self._models = tree, [*self._models, *tree.models]
            self._detective.spare.expect(tree.trained)
        if not self._rank:
            self.sampler.take(tree, step, sample if sample and sample.tree is tree else None)

    def _count_memory(self) -> Callable[[], ev.MemorySplit]:
        gradients = [gradient for _, gradient in self.sampler.last_gradients(self.tree)[0]]
        optimizers, staged = self._run.optimizers(), self.batches.staged
        size = 0 if staged is None else 2 * staged.untyped_storage().nbytes()
        return memory.count_memory(
            self._done, self._device, self.tree, gradients, optimizers, size, self._tape
        )
