"""Where a graphed step takes the place of Lightning's: forward, backward and the update of one batch."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from operator import add, getitem, setitem
from typing import Any

import torch
from torch import Tensor

from ..config.schema import Graph
from ..control.enclosing import Enclosing
from ..control.guest import GuestStep
from ..control.run_control import RunControl
from ..graphs.backend import capturing
from ..protocol.codes import finding
from ..purity.places import fenced
from ..purity.subject import Subject
from ..stepping.overrides import overriding
from ._lightning import INNER_HOOKS, Internals
from .logs import Logs
from .metrics import stock_metrics, updates_postponed
from .postponed import Postponed
from .watching import prepare_watch, unwatched

UNCAPTURED_HOOK = "non_cuda_graph_capturable"


def counts_updates(module: Any) -> bool:
    """Under manual optimization a script counts its steps as ever. Outside one, a step is a batch."""
    return Enclosing.script is not None and not module.automatic_optimization


class BatchStep:
    def __init__(self, trainer: Any, internals: Internals, settings: Graph, run: RunControl) -> None:
        self._trainer, self._internals, self._settings, self._run = trainer, internals, settings, run
        self._module = trainer.lightning_module
        self._run_automatic, self._run_manual = internals.automatic.run, internals.manual.run
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        # A module is slow to say that it lacks an attribute.
        self._has_uncaptured, self._attributes = hasattr(self._module, UNCAPTURED_HOOK), vars(self._module)
        self._batch_idx = 0
        # The progress before this batch, once its Python has run.
        self._counted_from: list[dict[str, int]] = []
        self._undone: list[Callable[[], object]] = []  # what a step had postponed when it raised
        self._metrics: list[torch.nn.Module] = []
        self._losses: list[Tensor] = []  # of the step's batches so far
        self._hooks: list[object] = []
        self._hook_changes = 0
        self._parts: list[object] = []
        self.guest: GuestStep | None = None
        self.between_steps = True

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(overriding(vars(self._internals.automatic), run=self._automatic))
        stack.enter_context(overriding(vars(self._internals.manual), run=self._manual))

    def current_guest(self) -> GuestStep:
        trainer = self._trainer
        parts = [*trainer.optimizers, *[config.scheduler for config in trainer.lr_scheduler_configs]]
        if parts != self._parts or self.guest is None:  # weight averaging, for one, swaps the scheduler
            self._parts, self.guest = parts, self._build()
        return self.guest

    def dismiss(self) -> None:
        guest, self.guest = self.guest, None
        if guest is not None:
            self._run.dismiss(guest)

    def _automatic(self, optimizer: Any, batch_idx: int, kwargs: dict[str, Any]) -> Any:
        accumulating = self._internals.accumulating()
        kind = self._internals.course(batch_idx, accumulating)
        return self._batch(kwargs["batch"], batch_idx, kind, accumulating)

    def _manual(self, kwargs: dict[str, Any]) -> Any:
        return self._batch(kwargs["batch"], kwargs["batch_idx"], None, False)

    def _batch(self, batch: Any, batch_idx: int, kind: object, accumulating: bool) -> Any:
        rows, self._batch_idx, self._counted_from = self._run.rows, batch_idx, []
        if (hooks := self._internals.hooks()) != self._hooks:
            self._hooks, self._hook_changes = hooks, self._hook_changes + 1
        guest = self.current_guest()
        steps_before = rows.steps if counts_updates(self._module) else None
        try:
            if Enclosing.script is None:
                result = guest((batch,), {}, (kind, self._hook_changes))
            else:
                with Enclosing.script.calling(guest):
                    result = guest((batch,), {}, (kind, self._hook_changes))
        except BaseException:
            self._do_undone()
            raise
        if self._has_uncaptured or UNCAPTURED_HOOK in self._attributes:
            self._call_uncaptured()
        if steps_before is not None:
            self.between_steps = rows.steps > steps_before or not rows.steps
            return result
        if isinstance(loss := result.get("loss"), Tensor) and loss.numel() == 1:
            self._losses.append(loss)
        self.between_steps = not accumulating
        if not accumulating:
            if self._losses:
                rows.row["loss"] = self._mean_loss()
            rows.close()
        return result

    def _do_undone(self) -> None:
        undone, self._undone = self._undone, []
        with suppress(
            Exception
        ):  # the step's own error is the one to tell, and may have cost these their values
            for work in undone:
                work()

    def _call_uncaptured(self) -> None:
        if (hook := getattr(self._module, UNCAPTURED_HOOK, None)) is not None:
            with self._internals.in_hook("training_step"):
                hook()

    def _mean_loss(self) -> Tensor | float:
        """Lightning has divided each batch's loss by the batches in a full step."""
        losses, self._losses = self._losses, []
        loss, every = losses[0], self._trainer.accumulate_grad_batches
        if every > 1:
            loss = torch.stack(losses).mean() * every
        return self._run.rows.owned(loss)

    def _build(self) -> GuestStep:
        trainer, internals = self._trainer, self._internals
        self.dismiss()
        # These run inside the step, so a verification puts back their state too.
        hooked = [each for each in trainer.callbacks if _has_inner_hook(each, internals.package.Callback)]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        extras = (trainer.strategy.model, trainer.datamodule, self._scaler, *schedulers)
        roots = (self._module, *hooked, *(each for each in extras if each is not None))
        # Optimizers hold the strategy by a proxy. The strategy itself is guarded through the Trainer.
        opaque = (*internals.progresses(), weakref.proxy(trainer.strategy))
        guest = GuestStep(
            self._step,
            Subject(trainer.strategy.root_device, roots, tuple(trainer.optimizers), opaque=opaque),
            self._settings,
            self._run,
            scalers=[] if self._scaler is None else [self._scaler],
            trusted=internals.loop_files,
        )
        self._logs = Logs(trainer, internals, guest)
        strategies = internals.package.strategies
        self._is_sealable = (
            isinstance(trainer.strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
            and not trainer.strategy.handles_gradient_accumulation
        )
        if not self._is_sealable:
            message = f"{type(trainer.strategy).__name__} is not sealed, only one device and DDP are."
            guest.step.report(finding("unsupported", message, fix="Use strategy='ddp'."))
        return guest

    def _step(self, batch: Any) -> Any:
        """What is sealed or followed. A capture or a verification runs it too, so its traces are deferred."""
        assert self.guest is not None
        guest, trainer, internals, batch_idx = self.guest, self._trainer, self._internals, self._batch_idx
        self._take_back_progress()
        self._counted_from = [dict(counter) for counter in internals.counters()]
        postponed, device, self._undone = Postponed(guest), guest.subject.device, []
        is_real = not (guest.is_rehearsal or capturing(device))

        def close(error_kind: object, *_: object) -> None:
            waiting = postponed.close()
            self._undone = waiting if error_kind and is_real else []

        with ExitStack() as stack:
            stack.push(close)
            stack.enter_context(internals.in_hook(internals.hook))  # a failed capture would leave its own
            if guest.is_watched and self._is_sealable:
                self._metrics = unwatched(stock_metrics, self._module)
                batch_idx = prepare_watch(trainer, internals, guest, batch_idx, stack)
            self._logs.postpone(postponed, stack)
            stack.enter_context(updates_postponed(self._metrics, postponed, device.type))
            kwargs = OrderedDict(batch=batch)
            if unwatched(internals.takes_batch_idx):
                kwargs["batch_idx"] = batch_idx
            if self._module.automatic_optimization:
                result = fenced(self._run_automatic, trainer.optimizers[0], batch_idx, kwargs)
            else:
                result = fenced(self._run_manual, kwargs)
        made = [
            (counter, key, counter[key] - value)
            for counter, old in zip(internals.counters(), self._counted_from, strict=True)
            for key, value in old.items()
            if counter[key] != value
        ]
        guest.defer(partial(self._advance, *zip(*made, strict=True)))
        return result

    def _take_back_progress(self) -> None:
        if self._counted_from:
            for counter, old in zip(self._internals.counters(), self._counted_from, strict=True):
                counter.update(old)

    def _advance(self, counters: Any = (), keys: Any = (), more: Any = ()) -> None:
        """Once for each batch, however often its Python has run."""
        if self._counted_from:
            self._take_back_progress()
        # counter[key] += more, for each, at a tenth of the bytecodes
        deque(map(setitem, counters, keys, map(add, map(getitem, counters, keys), more)), 0)


def _has_inner_hook(callback: object, base: type) -> bool:
    def code(owner: object, name: str) -> object:
        return getattr(getattr(owner, name), "__code__", None)

    return any(code(callback, name) != code(base, name) for name in INNER_HOOKS)
