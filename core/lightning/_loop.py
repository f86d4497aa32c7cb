"""Shortcuts through the private parts of Lightning's loop. Checked against Lightning 2.6."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ..stepping.overrides import overriding
from ._lightning import package_of, remembering


def shorten_loop(trainer: Any, stack: ExitStack) -> None:
    """Spare each batch the look-ups whose answer is known, and needless syncs."""
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    selector, source = trainer._data_connector._datahook_selector, loop.val_loop._data_source

    def replace(owner: object, **methods: Callable[..., Any]) -> None:
        stack.enter_context(overriding(vars(owner), **methods))

    def of_both(name: str) -> object:
        return name, getattr(selector.model, name), getattr(selector.datamodule, name, None)

    def of_source() -> object:
        return id(source.instance), getattr(source.instance, source.name, None)

    def get_instance(name: str) -> object:
        return instances[name](name)

    if selector.datamodule is not None:
        instances = {name: remembering(selector.get_instance, of_both) for name in selector._valid_hooks}
        replace(selector, get_instance=get_instance)
    replace(source, is_defined=remembering(source.is_defined, of_source))
    replace(loop, _build_kwargs=lambda kwargs, batch, batch_idx: {"batch": batch, "batch_idx": batch_idx})
    if not trainer.loggers:
        update = connector.update_train_step_metrics
        replace(connector, update_train_step_metrics=lambda: trainer.loggers and update())
    if _is_known(trainer):
        replace(loop, **_quicker_methods(trainer))
        replace(connector, on_batch_start=_batch_starter(trainer))


class BarValues:
    """A batch's end reads no `prog_bar` value, which would wait for the GPU. A bar that shows one asks again.

    In a validation and after an epoch's last batch it is too late to ask, so they are read before those.
    """

    def __init__(self, trainer: Any, stack: ExitStack) -> None:
        connector, loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
        self._connector, self._results, self._on_batch_end = connector, loop._results, connector.on_batch_end
        self._state, self._training = trainer.state, package_of(trainer).trainer.states.RunningStage.TRAINING
        self._unread: dict[str, Tensor] = {}
        ended = partial(self._read_before, connector.epoch_end_reached)
        stack.enter_context(
            overriding(vars(connector), on_batch_end=self._end_batch, epoch_end_reached=ended)
        )
        stack.enter_context(
            overriding(vars(loop.val_loop), run=partial(self._read_before, loop.val_loop.run))
        )

    def read(self) -> None:
        unread, self._unread = self._unread, {}
        self._connector._progress_bar_metrics.update({name: value.item() for name, value in unread.items()})

    def _read_before(self, fn: Callable[[], Any]) -> Any:
        self.read()
        return fn()

    def _end_batch(self) -> None:
        connector, results = self._connector, self._results
        if self._state.stage is not self._training:
            return self._on_batch_end()
        for metric in results.values():
            meta, value = metric.meta, metric._forward_cache
            if meta.on_step and not metric.has_reset and value is not None:
                if not isinstance(value, Tensor) or value.dim():  # a Metric's, which Lightning judges
                    self._unread.clear()
                    return self._on_batch_end()
                value = value if metric.is_tensor or meta.enable_graph else value.detach()
                name = meta.forked_name(True) if meta.on_epoch else meta.name
                connector._callback_metrics[meta.name] = connector._callback_metrics[name] = value
                if meta.logger:
                    connector._logged_metrics[name] = value
                if meta.prog_bar:
                    self._unread[name] = value
        results.batch = results.batch_size = None
        return None


_CALLS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")
_METHODS = ("advance", "_update_learning_rates", "update_lr_schedulers", "_should_accumulate")


def _is_known(trainer: Any) -> bool:
    """Whether all that the two below stand in for is as it was checked, and tells nobody of a call."""
    package, loop = package_of(trainer), trainer.fit_loop.epoch_loop
    calls = import_module(f"{package.__name__}.trainer.call")
    loops = import_module(f"{package.__name__}.loops.training_epoch_loop")
    return (
        package.__version__.startswith("2.6.")
        and type(loop) is loops._TrainingEpochLoop
        and type(trainer.profiler) is package.profilers.PassThroughProfiler
        and type(trainer.lightning_module).__setattr__ is nn.Module.__setattr__
        and all(getattr(getattr(calls, name), "__globals__", None) is vars(calls) for name in _CALLS)
        and all(getattr(getattr(loop, name), "__globals__", None) is vars(loops) for name in _METHODS)
        and not calls.log.isEnabledFor(logging.DEBUG)
    )


def _batch_starter(trainer: Any) -> Callable[..., None]:
    """Lightning finds the training's results by comparing enums as strings."""
    connector, results = trainer._logger_connector, trainer.fit_loop.epoch_loop._results
    general, training = connector.on_batch_start, package_of(trainer).trainer.states.RunningStage.TRAINING

    def on_batch_start(batch: Any, dataloader_idx: int | None = None) -> None:
        if connector._first_loop_iter is False and trainer.state.stage is training:
            results.batch, results.batch_size, results.dataloader_idx = batch, None, dataloader_idx
        else:
            general(batch, dataloader_idx)

    return on_batch_start


def _quicker_methods(trainer: Any) -> dict[str, Callable[..., Any]]:
    """The loop's own code, with another `call` module: Lightning's names each hook through the module's slow
    `__setattr__`, and labels it for a profiler. Each hook is still looked up on each batch."""
    loop, module, profiler = trainer.fit_loop.epoch_loop, trainer.lightning_module, trainer.profiler
    scope, attributes = loop.advance.__globals__, vars(module)
    calls, should_accumulate, update = scope["call"], loop._should_accumulate, loop.update_lr_schedulers

    def of_callbacks(trainer: Any, name: str, *args: Any) -> None:
        if trainer.profiler is not profiler:
            return calls._call_callback_hooks(trainer, name, *args)
        before, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
        for callback in trainer.callbacks:
            if callable(hook := getattr(callback, name)):
                hook(trainer, module, *args)
        attributes["_current_fx_name"] = before
        return None

    def of(owner: object, general: Callable[..., Any], trainer: Any, name: str, *args: Any, **kw: Any) -> Any:
        if trainer.profiler is not profiler or not callable(hook := getattr(owner, name)):
            return general(trainer, name, *args, **kw)
        before, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
        result = hook(*args, **kw)
        attributes["_current_fx_name"] = before
        return result

    def update_lr_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
        if strategy.lr_scheduler_configs:
            update(interval, update_plateau_schedulers)

    strategy, quick = trainer.strategy, SimpleNamespace(**vars(calls))
    quick._call_callback_hooks = of_callbacks
    quick._call_lightning_module_hook = partial(of, module, calls._call_lightning_module_hook)
    quick._call_strategy_hook = partial(of, strategy, calls._call_strategy_hook)
    scope = scope | {"call": quick}
    return {
        "advance": MethodType(FunctionType(loop.advance.__code__, scope), loop),
        "_update_learning_rates": MethodType(FunctionType(loop._update_learning_rates.__code__, scope), loop),
        "update_lr_schedulers": update_lr_schedulers,
        "_should_accumulate": lambda: trainer.accumulate_grad_batches != 1 and should_accumulate(),
    }
