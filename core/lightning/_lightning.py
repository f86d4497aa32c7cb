"""The private Lightning names that cgtop uses. Checked against lightning and pytorch_lightning 2.6."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import Tensor

from ..stepping.failure import TrainingError
from ..stepping.overrides import overriding

_NEEDED = (
    "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad",
    "fit_loop.epoch_loop.automatic_optimization._optimizer_step",
    "fit_loop.epoch_loop.automatic_optimization._optimizer_zero_grad",
    "fit_loop.epoch_loop.automatic_optimization._skip_backward",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop._data_source.is_defined",
    "fit_loop.epoch_loop._build_kwargs",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results._extract_batch_size",
    "fit_loop.on_iteration_done",
    "fit_loop._data_fetcher",
    "_logger_connector._first_loop_iter",
    "_logger_connector.should_reset_tensors",
    "_logger_connector._callback_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.epoch_end_reached",
    "_data_connector._datahook_selector._valid_hooks",
    "_checkpoint_connector.dump_checkpoint",
    "lightning_module._param_requires_grad_state",
    "lightning_module._current_fx_name",
)

INNER_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
UPDATE_HOOKS = ("optimizer_step", "optimizer_zero_grad")  # each takes the epoch, then the batch's index
_OF_CALLBACK = attrgetter(*INNER_HOOKS)
_OF_MODULE = attrgetter(*INNER_HOOKS, *UPDATE_HOOKS, "configure_gradient_clipping")
_OF_TRAINER = attrgetter(
    "profiler", "strategy.training_step", "strategy.backward", "strategy.post_training_step"
)


def package_of(thing: object) -> ModuleType:
    """Which of Lightning's two packages a Trainer or a LightningModule is from."""
    names = (kind.__module__ for kind in type(thing).__mro__)
    standalone = any(name.startswith("pytorch_lightning.") for name in names)
    return import_module("pytorch_lightning" if standalone else "lightning.pytorch")


def remembering(fn: Callable[..., Any], inputs: Callable[..., object]) -> Callable[..., Any]:
    """`fn` is asked again only when `inputs`, which takes the same arguments, gives something else."""
    seen: object = object()
    answer = None

    def remembered(*args: Any) -> Any:
        nonlocal seen, answer
        if (now := inputs(*args)) != seen:
            seen, answer = now, fn(*args)
        return answer

    return remembered


class Internals:
    """Of one Trainer, once training has started."""

    def __init__(self, trainer: Any) -> None:
        self.package = package_of(trainer)
        for name in _NEEDED:
            try:
                attrgetter(name)(trainer)
            except AttributeError:
                raise TrainingError(
                    f"cgtop needs trainer.{name}, which Lightning {self.package.__version__} does not have. "
                    "Install Lightning 2.6, or update cgtop."
                ) from None
        self._trainer, self._module = trainer, trainer.lightning_module
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._connector, self._results = trainer._logger_connector, loop._results
        self.automatic, self.manual = loop.automatic_optimization, loop.manual_optimization
        calls = import_module(f"{self.package.__name__}.trainer.call")
        self._call_hook = calls._call_lightning_module_hook
        optimization = os.path.join(os.path.dirname(self.package.loops.__file__), "optimization", "")
        # `log` inspects a signature, which would make the guard look at everything.
        signatures = import_module(f"{self.package.__name__}.utilities.signature_utils")
        self.loop_files = (optimization, str(calls.__file__), str(signatures.__file__))
        self._extract_batch_size = import_module(f"{self.package.__name__}.utilities.data").extract_batch_size
        build = loop._build_kwargs
        self.takes_batch_idx: Callable[[], bool] = remembering(
            lambda: "batch_idx" in build(OrderedDict(), None, 0), lambda: self._module.training_step
        )

    def accumulating(self) -> bool:
        return self._loop._should_accumulate()

    def progresses(self) -> tuple[Any, ...]:
        """What is counted inside a step."""
        optimizer = self.automatic.optim_progress.optimizer
        return optimizer.step, optimizer.zero_grad, self.manual.optim_step_progress

    def counters(self) -> list[dict[str, int]]:
        return [vars(tracker) for each in self.progresses() for tracker in (each.total, each.current)]

    def course(self, batch_idx: int, accumulating: bool) -> tuple[object, ...]:
        """What decides, beside `hooks`, what the code in `loop_files` does under automatic optimization."""
        every = self._trainer.accumulate_grad_batches
        return batch_idx % every == 0, accumulating, every, self.automatic._skip_backward

    def hooks(self) -> list[object]:
        """What the code in `loop_files` looks up and calls."""
        trainer = self._trainer
        return [_OF_TRAINER(trainer), _OF_MODULE(self._module), *map(_OF_CALLBACK, trainer.callbacks)]

    def answer_ahead(self, stack: ExitStack, epoch: int, accumulating: bool) -> None:
        """The automatic loop takes these as given, and so reads no progress of the Trainer's."""
        trainer, progress = self._trainer, self.automatic.optim_progress.optimizer

        def step(batch_idx: int, closure: Callable[[], Any]) -> None:
            optimizer = trainer.strategy._lightning_optimizers[0]
            progress.step.increment_ready()
            self._call_hook(trainer, "optimizer_step", epoch, batch_idx, optimizer, closure)
            progress.step.increment_completed()

        def zero_grad(batch_idx: int, optimizer: Any) -> None:
            self._call_hook(trainer, "optimizer_zero_grad", epoch, batch_idx, optimizer)
            progress.zero_grad.increment_completed()

        stack.enter_context(
            overriding(vars(self.automatic), _optimizer_step=step, _optimizer_zero_grad=zero_grad)
        )
        stack.enter_context(overriding(vars(trainer.fit_loop), _should_accumulate=lambda: accumulating))

    @property
    def toggled(self) -> bool:
        return bool(self._module._param_requires_grad_state)

    @property
    def hook(self) -> str:
        """The hook that is running, which `self.log` takes its defaults from."""
        return self._module._current_fx_name

    @contextmanager
    def in_hook(self, name: str) -> Iterator[None]:
        with overriding(vars(self._module), _current_fx_name=name):
            yield

    def intercept_results(self, stack: ExitStack, log: Callable[..., None], read: Callable[[], None]) -> None:
        """`log` gets what `self.log` would store, after the function that stores it. `read` is called before
        `callback_metrics`, `logged_metrics` or `progress_bar_metrics` are brought up to date."""
        results, metrics = self._results, self._results.metrics

        def told(on_step: bool) -> Any:
            read()
            return metrics(on_step)

        stack.enter_context(overriding(vars(results), log=partial(log, results.log), metrics=told))

    @property
    def has_results(self) -> bool:
        """Until then, the Trainer's metrics are read without a look at the results."""
        return bool(self._results)

    def fix_batch_size(self) -> None:
        """As the batch's first log of an epoch's mean does. The rest of the step may edit the batch."""
        results = self._results
        if results.batch_size is None and results.batch is not None:
            results.batch_size = self._extract_batch_size(results.batch)

    def log_again(self, hook: str, name: str, value: Tensor, batch_size: Any) -> bool:
        """Store a float32 scalar under a name that `self.log` has taken before, with the same options.

        False if `self.log` must do it.
        """
        results, key = self._results, f"{hook}.{name}"
        metric = results.get(key)
        if metric is None:
            return False
        if self._connector._first_loop_iter is not False or metric.has_reset:
            if not metric.is_tensor or metric._defaults["value"].device != value.device:
                return False
            if self._connector.should_reset_tensors(hook):
                results.reset(metrics=False, fx=hook)
        if metric.has_reset or metric.meta.on_epoch or metric.meta.sync.should:
            results.update_metrics(key, value, results._extract_batch_size(metric, batch_size, metric.meta))
        else:
            vars(metric).update(value=value, _forward_cache=value, _update_count=metric._update_count + 1)
        self._connector._current_fx = hook
        return True

    def validation_due(self) -> bool:
        return self._loop._should_check_val_fx(self._trainer.fit_loop._data_fetcher)

    def checkpoint(self) -> dict[str, Any]:
        return self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)

    def start_epoch_afresh(self, epochs_done: int) -> None:
        """After a checkpoint from between two epochs, on which Lightning would spend an empty one."""
        fit_loop = self._trainer.fit_loop
        for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), epochs_done))
        fit_loop.on_iteration_done()
        fit_loop.restarting = False
        self._loop.on_iteration_done()
