"""The private Lightning names that cgtop uses. Checked against lightning and pytorch_lightning 2.6."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial, partialmethod
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import Tensor

from ..stepping.failure import TrainingError
from ..stepping.overrides import overriding
from ..stepping.surveys import Source

_NEEDED = (
    "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop._data_source.is_defined",
    "fit_loop.epoch_loop._build_kwargs",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "fit_loop.on_iteration_done",
    "fit_loop._data_fetcher",
    "_logger_connector._first_loop_iter",
    "_logger_connector._callback_metrics",
    "_data_connector._datahook_selector",
    "_checkpoint_connector.dump_checkpoint",
    "lightning_module._param_requires_grad_state",
    "lightning_module._current_fx_name",
)


def package_of(thing: object) -> ModuleType:
    """Which of Lightning's two packages a Trainer or a LightningModule is from."""
    names = (kind.__module__ for kind in type(thing).__mro__)
    standalone = any(name.startswith("pytorch_lightning.") for name in names)
    return import_module("pytorch_lightning" if standalone else "lightning.pytorch")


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
        self.accumulating: Callable[[], bool] = loop._should_accumulate
        self.loop_files = os.path.dirname(self.package.loops.__file__) + os.sep
        self.takes_batch_idx = "batch_idx" in loop._build_kwargs(OrderedDict(), None, 0)

    def counters(self) -> list[dict[str, int]]:
        """The progress that is made inside a step."""
        optimizer = self.automatic.optim_progress.optimizer
        progresses = (optimizer.step, optimizer.zero_grad, self.manual.optim_step_progress)
        return [vars(tracker) for each in progresses for tracker in (each.total, each.current)]

    def sources(self) -> Iterator[Source]:
        """The numbers behind the Trainer's properties that change from batch to batch."""
        steps = self.automatic.optim_progress.optimizer.step
        if not self._module.automatic_optimization:
            steps = self.manual.optim_step_progress
        batches, epochs = self._loop.batch_progress, self._trainer.fit_loop.epoch_progress
        for label, tracker in (
            ("global_step", steps.total),
            ("current_epoch", epochs.current),
            ("batch_idx", batches.current),
            ("total_batch_idx", batches.total),
        ):
            yield from (Source(label, partial(vars, tracker), key) for key in vars(tracker))
        yield Source("is_last_batch", partial(vars, batches), "is_last_batch")
        yield Source("_batches_that_stepped", partial(vars, self._loop), "_batches_that_stepped")

    @property
    def hook(self) -> str:
        """The hook that is running, which `self.log` takes its defaults from."""
        return self._module._current_fx_name

    @contextmanager
    def in_hook(self, name: str) -> Iterator[None]:
        with overriding(vars(self._module), _current_fx_name=name):
            yield

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Keeps the module's bookkeeping as it was, or the doctor would search it for a trend."""
        module = self._module
        toggled = module._param_requires_grad_state
        with self.in_hook(self.hook):
            yield
        if not toggled and not module._param_requires_grad_state:  # `untoggle_optimizer` makes a new one
            module._param_requires_grad_state = toggled

    @contextmanager
    def results_replaced(self, log: Callable[..., None], read: Callable[[], None]) -> Iterator[None]:
        """`log` gets what `self.log` would store, after the function that stores it. `read` is called when
        `callback_metrics` or `logged_metrics` are looked into."""
        connector = vars(self._connector)
        tables = {name: _Telling(connector[name], read) for name in ("_callback_metrics", "_logged_metrics")}
        with (
            overriding(vars(self._results), log=partial(log, self._results.log)),
            overriding(connector, **tables),
        ):
            yield

    def log_again(self, hook: str, name: str, value: Tensor, batch_size: Any) -> bool:
        """Store a float32 scalar under a name that `self.log` has taken before, with the same options.

        False if `self.log` must do it: it also resets the epoch's sums.
        """
        results, key = self._results, f"{hook}.{name}"
        metric = results.get(key)
        if metric is None or self._connector._first_loop_iter is not False or metric.has_reset:
            return False
        if metric.meta.on_epoch or metric.meta.sync.should:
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

    def shorten_loop(self, stack: ExitStack) -> None:
        """Spare each batch the look-ups that give the same answer all through a fit, and needless syncs."""
        trainer, connector, takes_batch_idx = self._trainer, self._connector, self.takes_batch_idx

        def build_kwargs(kwargs: dict[str, Any], batch: Any, batch_idx: int) -> dict[str, Any]:
            return {"batch": batch, "batch_idx": batch_idx} if takes_batch_idx else {"batch": batch}

        selector = trainer._data_connector._datahook_selector
        stack.enter_context(overriding(vars(self._loop), _build_kwargs=build_kwargs))
        stack.enter_context(overriding(vars(selector), get_instance=cache(selector.get_instance)))
        on_batch_end = partial(self._end_batch, connector.on_batch_end)
        stack.enter_context(overriding(vars(connector), on_batch_end=on_batch_end))
        source = self._loop.val_loop._data_source
        stack.enter_context(overriding(vars(source), is_defined=cache(source.is_defined)))
        if not trainer.loggers:
            stack.enter_context(overriding(vars(connector), update_train_step_metrics=lambda: None))

    def _end_batch(self, on_batch_end: Callable[[], None]) -> None:
        """As `on_batch_end`, but it reads no `prog_bar` value: a bar that shows one asks for it again.

        Before validation and at an epoch's end it is too late to ask, so Lightning's own runs then.
        """
        connector, results, loop, trainer = self._connector, self._results, self._loop, self._trainer
        for_the_bar = False
        for metric in results.values():
            meta, value = metric.meta, metric._forward_cache
            if meta.on_step and not metric.has_reset and value is not None:
                if not metric.is_tensor:
                    return on_batch_end()
                name, for_the_bar = meta.forked_name(True), for_the_bar or meta.prog_bar
                connector._callback_metrics[meta.name] = connector._callback_metrics[name] = value
                if meta.logger:
                    connector._logged_metrics[name] = value
        if for_the_bar and (loop._is_training_done or trainer.should_stop or self.validation_due()):
            return on_batch_end()
        results.batch = results.batch_size = None
        return None


class _Telling(dict[str, Any]):
    def __init__(self, items: Mapping[str, Any], read: Callable[[], None]) -> None:
        super().__init__(items)
        self._read = read

    def _told(self, name: str, *args: Any) -> Any:
        self._read()
        return getattr(dict, name)(self, *args)

    __getitem__ = partialmethod(_told, "__getitem__")
    __contains__ = partialmethod(_told, "__contains__")
    get = partialmethod(_told, "get")
    items = partialmethod(_told, "items")
    values = partialmethod(_told, "values")
