"""Trains blocks of steps: uploads them, launches them, and starts the copy of their metrics."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

from torch import Tensor

from ..control.reporter import Reporter
from ..data.blocks import Block, Fetched, Layout, LooseBatch, Stage
from ..follow.graphed_step import GraphedStep
from ..layers.batches import BatchLog
from ..protocol.codes import finding
from ..protocol.events import Message, Verified
from ..stepping._torch import runs_only_torch
from ..stepping.failure import TrainingError
from ..stepping.optimizers import takes_device_lr
from ..stepping.peers import Peers
from ..stepping.replay import StepArguments
from ..stepping.signatures import refusal
from .lr_table import LrTable
from .optimizing import HOOKED
from .parts import Parts
from .scaler import Scaler
from .sharing import reaches_settings, why_not_ahead
from .update import Update

VERIFIED_STEPS = 4

_Metrics = tuple[Tensor, tuple[str, ...]]  # [steps, names], and the names


class BlockTrainer:
    def __init__(
        self,
        parts: Parts,
        update: Update,
        step: GraphedStep,
        scaler: Scaler,
        schedule: LrTable,
        reporter: Reporter,
        peers: Peers,
    ) -> None:
        self._device, self._step, self._scaler, self._schedule = parts.device, step, scaler, schedule
        self._update, self._reporter, self._peers = update, reporter, peers
        self._stage = Stage(parts.device)
        self.batches = BatchLog()
        self.rearranged: Callable[[], None] = lambda: None  # the step has changed its batch's containers
        self._said = False  # why the scheduler is not ahead
        self._hold_back_schedule(parts)

    def train(self, blocks: Sequence[Fetched], unroll: int, data_wait: float) -> None:
        """`data_wait` is for each step."""
        step, reporter = self._step, self._reporter
        for rows, block, variant in self._uploaded(blocks):
            done, layout = 0, block.layout
            self.batches.note_rows(reporter.submitted + 1, rows, layout, getattr(block, "picks", ()))
            while done < len(rows):
                left = len(rows) - done
                count = self._prepare_lrs(left if unroll == 1 else unroll if left >= unroll else 1)
                reporter.begin()
                result = None
                if count == unroll > 1 and isinstance(rows, Tensor):
                    result = self._unrolled(rows[done : done + count], layout, variant)
                launches = 1
                if result is None:
                    result = self._singly(rows[done : done + (count if unroll == 1 else 1)], block, variant)
                    launches = count = len(result[0])
                metrics, names = result
                reporter.submit(
                    metrics,
                    names,
                    step.mode,
                    followed=step.followed,
                    timed=not step.interrupted,
                    data_wait=data_wait * count,
                    input_size=step.input_size * launches,
                )
                done += count
                if self._schedule.in_step:
                    self._follow_schedule()

    def _unrolled(self, rows: Tensor, layout: Layout, variant: Hashable) -> _Metrics | None:
        update, copies = self._update, self._update.optimizer.copies
        with nullcontext() if copies is None else copies.launching(len(rows)):
            result = self._step.many(rows, (layout,), variant)
        if result is None:
            update.gradients.forget()
        else:
            update.gradients.launched(self._step.route.replay, len(rows))
        return result

    def _singly(self, rows: Tensor | list[Any], block: Fetched, variant: Hashable) -> _Metrics:
        """The first row and, if that is replayed, the others too: no code of the user's runs in between."""
        step, update, row = self._step, self._update, rows[0]
        metrics, names = step((row, block.layout), {}, variant)
        update.gradients.launched(step.route.replay, 1)
        if isinstance(block, Block) and block.count == 1 and block.copied is None and update.edited_its_batch:
            block.write_back(row)
        elif isinstance(block, LooseBatch):
            block.write_back()
        if update.rearranged_its_batch:
            self.rearranged()
        update.edited_its_batch = update.rearranged_its_batch = False
        # Which `.grad`s are set chooses the graph, and the first step may have changed that.
        if len(rows) == 1 or step.route.replay is None or step.interrupted or step.sealed.keeps_some_grads:
            return metrics[None], names
        call, gathered = StepArguments.of((row, block.layout), {}), metrics.new_empty(len(rows), len(metrics))
        targets = gathered.unbind()
        targets[0].copy_(metrics)
        for row, target in zip(rows[1:], targets[1:], strict=True):
            target.copy_(step.again(call._replace(leaves=[row]))[0])
        return gathered, names

    def verify(self, blocks: Sequence[Fetched]) -> Verified:
        rows, block, variant = next(self._uploaded(blocks))
        self._prepare_lrs(VERIFIED_STEPS)
        scaler, schedule = self._scaler, self._schedule
        state = {
            "the loss scale": scaler.scale,
            "the overflow flag": scaler.found_inf,
            "the steps since an overflow": scaler.streak,
            "the count of updates": schedule.applied,
            "the learning rate": schedule.lrs,
            "the scheduled settings": schedule.settings,
        }
        calls = islice(cycle(rows), VERIFIED_STEPS)
        verified = self._step.verify([((row, block.layout), {}) for row in calls], variant, state)
        self._update.gradients.forget()
        return verified

    def _uploaded(self, blocks: Sequence[Fetched]) -> Iterator[tuple[Tensor | list[Any], Fetched, Hashable]]:
        """Stretches in which no rank's layout changes. All ranks key their graphs on the joint layout, and
        so are sealed or followed together."""
        plans = self._peers.gather(
            [(block.count, (id(block.layout), type(block) is Block)) for block in blocks]
        )
        layouts: list[list[Hashable]] = [[key for count, key in plan for _ in range(count)] for plan in plans]
        if len({len(each) for each in layouts}) > 1:
            raise TrainingError(
                "The ranks' data differ in length. Give every rank the same data; cgtop shards it."
            )
        cuts = sorted({0, *(end for plan in plans for end in accumulate(count for count, _ in plan))})
        first = 0
        self._step.expect_changes()
        for block in blocks:
            if block.layout.foreign and (problem := refusal(block.layout.node, (), self._device)):
                self._step.report(problem)
            rows = self._stage.upload(block) if isinstance(block, Block) else [block.leaves]
            for start, end in pairwise(cut for cut in cuts if first <= cut <= first + block.count):
                joint = tuple(each[start] for each in layouts)
                yield rows[start - first : end - first], block, joint
            first += block.count

    def _prepare_lrs(self, steps: int) -> int:
        """`steps`, or 1 if the scheduler is not that far ahead."""
        schedule, reporter = self._schedule, self._reporter
        schedule.notice()
        if not schedule.ahead:
            return 1 if schedule.per_step else steps
        if self._covered(steps) < steps:
            reporter.drain()
            steps = steps if self._covered(steps) == steps else 1
        if schedule.moved and not self._update.optimizer.follows_schedule:
            fix = (
                "Let it change only the learning rate: OneCycleLR and CyclicLR take `cycle_momentum: false`. "
                "Or use Adam, AdamW or undamped SGD, with float32 weights and no step hooks."
            )
            self._report_frozen(schedule.moved, fix)
            return 1
        return steps

    def _follow_schedule(self) -> None:
        schedule, reporter = self._schedule, self._reporter
        if not self._said:
            self._said = True
            waits = ", and each waits to learn whether the last was skipped" * self._scaler.enabled
            text = f"The scheduler cannot run ahead: {schedule.why_in_step}. A launch holds one step{waits}."
            self._step.owner.publish(Message(text))
        if self._scaler.enabled:  # a skipped step does not advance the schedule
            reporter.drain()
        schedule.show(reporter.submitted - reporter.totals.skipped)

    def _hold_back_schedule(self, parts: Parts) -> None:
        optimizer, schedule = parts.optimizer, self._schedule
        lrs = [group.get("lr") for group in optimizer.param_groups]
        in_tensor = any(isinstance(lr, Tensor) and lr.device == parts.device for lr in lrs)
        if in_tensor and takes_device_lr(optimizer) and reaches_settings(parts):
            message = "The step or the data can reach an lr in a tensor, and a graph reads a copy of that."
            self._step.report(finding("frozen-hyperparameter", message, fix="Give the lr as a float."))
        if not schedule.ahead:
            return
        if not takes_device_lr(optimizer):
            what = f"the learning rate, which {type(optimizer).__name__} takes as a Python number,"
            fix = "Use `interval: epoch`, or an optimizer of torch.optim that has a `capturable` option."
            self._report_frozen(what, fix)
        elif why := why_not_ahead(parts) if runs_only_torch(optimizer, optimizer.step) else HOOKED:
            schedule.keep_in_step(why)

    def _covered(self, steps: int) -> int:
        totals = self._reporter.totals
        return self._schedule.cover(
            totals.step - totals.skipped, self._reporter.submitted - totals.skipped, steps
        )

    def _report_frozen(self, what: str, fix: str) -> None:
        self._said = True
        self._schedule.keep_in_step(what)
        message = f"The scheduler changes {what} on the host at each step, and a graph would freeze it."
        self._step.report(finding("frozen-hyperparameter", message, fix=fix))
