"""Where a graphed step takes the place of Lightning's: forward, backward and the update of one batch."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..config.schema import Graph
from ..control.guest import GuestStep
from ..control.run_control import RunControl
from ..graphs._torch import TAKES_FOUND_INF
from ..protocol.codes import finding
from ..purity.subject import Subject
from ..stepping.overrides import overriding
from ..stepping.surveys import Source
from ._lightning import Internals
from .logs import Logs
from .metrics import metrics_deferred
from .refusal import strictly

# These run inside the step, so a callback that has one is examined with the module.
_INNER_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_FOLLOWED = frozenset(("global_step", "current_epoch", "batch_idx", "total_batch_idx", "is_last_batch"))
UNCAPTURED_HOOK = "non_cuda_graph_capturable"


class BatchStep:
    def __init__(self, trainer: Any, internals: Internals, settings: Graph, run: RunControl) -> None:
        self._trainer, self._internals, self._settings, self._run = trainer, internals, settings, run
        self._module = trainer.lightning_module
        self._run_automatic, self._run_manual = internals.automatic.run, internals.manual.run
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._uncaptured = getattr(self._module, UNCAPTURED_HOOK, None)
        self._given = {"batch_idx": 0}
        self._losses: list[Tensor] = []  # of the step's batches so far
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

    def _automatic(self, optimizer: Any, batch_idx: int, kwargs: dict[str, Any]) -> Any:
        trainer, accumulating = self._trainer, self._internals.accumulating()
        every = trainer.accumulate_grad_batches
        kind = (batch_idx % every == 0, accumulating, every, trainer.gradient_clip_val)
        return self._batch(kwargs["batch"], batch_idx, kind, accumulating)

    def _manual(self, kwargs: dict[str, Any]) -> Any:
        return self._batch(kwargs["batch"], kwargs.get("batch_idx", 0), None, False)

    def _batch(self, batch: Any, batch_idx: int, kind: object, accumulating: bool) -> Any:
        rows, self._given["batch_idx"] = self._run.rows, batch_idx
        result = self.current_guest()((batch,), {}, kind)
        if isinstance(loss := result.get("loss"), Tensor) and loss.numel() == 1:
            self._losses.append(loss)
        if self._uncaptured is not None:
            with self._internals.in_hook("training_step"):
                self._uncaptured()
        self.between_steps = not accumulating
        if not accumulating:
            if self._losses:
                rows.row["loss"] = self._mean_loss()
            rows.close()
        return result

    def _mean_loss(self) -> Tensor | float:
        """Lightning has divided each batch's loss by the batches in a full step."""
        losses, self._losses = self._losses, []
        loss, every = losses[0], self._trainer.accumulate_grad_batches
        if every > 1:
            loss = torch.stack(losses).mean() * every
        return self._run.rows.owned(loss)

    def _build(self) -> GuestStep:
        trainer, internals = self._trainer, self._internals
        if self.guest is not None:
            self._run.dismiss(self.guest)
        hooked = [each for each in trainer.callbacks if _has_inner_hook(each, internals.package.Callback)]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        extras = (trainer.strategy.model, trainer.datamodule, self._scaler, *schedulers)
        roots = (self._module, *hooked, *map(vars, hooked), *(each for each in extras if each is not None))
        guest = GuestStep(
            self._step,
            Subject(trainer.strategy.root_device, roots, tuple(trainer.optimizers), followed=_FOLLOWED),
            self._settings,
            self._run,
            scalers=[] if self._scaler is None else [self._scaler],
            schedulers=schedulers,
            sources=lambda: [Source("batch_idx", lambda: self._given, "batch_idx"), *internals.sources()],
            trusted=(internals.loop_files,),
            review=strictly,
        )
        self._logs = Logs(trainer, internals, guest)
        strategies = internals.package.strategies
        if not isinstance(trainer.strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy) or (
            trainer.strategy.handles_gradient_accumulation
        ):
            message = f"{type(trainer.strategy).__name__} is not replayed, only one device and DDP are."
            guest.step.report(finding("unsupported", message, fix="Use strategy='ddp'."))
        return guest

    def _step(self, batch: Any) -> Any:
        """What is captured. It leaves no trace in the Trainer: `defer` does that, once for each real call."""
        assert self.guest is not None
        internals, batch_idx = self._internals, self._given["batch_idx"]
        kwargs = OrderedDict(batch=batch, **({"batch_idx": batch_idx} if internals.takes_batch_idx else {}))
        with (
            internals.in_step(),
            self._progress_deferred(self.guest),
            self._logs.deferred(),
            metrics_deferred(self._module, self.guest),
            self._unscaling_first(),
        ):
            if self._module.automatic_optimization:
                return self._run_automatic(self._trainer.optimizers[0], batch_idx, kwargs)
            return self._run_manual(kwargs)

    @contextmanager
    def _progress_deferred(self, guest: GuestStep) -> Iterator[None]:
        trainer, counters = self._trainer, self._internals.counters()
        before, stopping = [dict(counter) for counter in counters], trainer.should_stop
        try:
            yield
            made = [
                (counter, key, counter[key] - value)
                for counter, old in zip(counters, before, strict=True)
                for key, value in old.items()
                if counter[key] is not value
            ]
            guest.defer(partial(_advance, made))
            if trainer.should_stop and not stopping:
                guest.defer(partial(setattr, trainer, "should_stop", True))
        finally:
            trainer.should_stop = stopping
            for counter, old in zip(counters, before, strict=True):
                counter.update(old)

    @contextmanager
    def _unscaling_first(self) -> Iterator[None]:
        """Lightning neither unscales nor clips for an optimizer that can skip on the device, so only the
        scaler may know that this one can."""

        def step(scaler_step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            with overriding(vars(optimizer), **{TAKES_FOUND_INF: True}):
                return scaler_step(optimizer, *args, **kwargs)

        with ExitStack() as stack:
            for optimizer in self._trainer.optimizers:
                stack.enter_context(overriding(vars(optimizer), **{TAKES_FOUND_INF: False}))
            if self._scaler is not None:
                stack.enter_context(overriding(vars(self._scaler), step=partial(step, self._scaler.step)))
            yield


def _advance(made: list[tuple[dict[str, int], str, int]]) -> None:
    for counter, key, more in made:
        counter[key] += more


def _has_inner_hook(callback: object, base: type) -> bool:
    def code(owner: object, name: str) -> object:
        return getattr(getattr(owner, name), "__code__", None)

    return any(code(callback, name) != code(base, name) for name in _INNER_HOOKS)
