"""Lightning's loop costs more than a small model's replay. These skip the parts of it that do nothing."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor

from ..stepping.overrides import overriding
from ._lightning import package_of
from ._loop import shorten_loop
from .stand_ins import is_stock

_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")
_TENSORS = {Tensor}
_hooks_of = attrgetter(*_TRANSFER_HOOKS)


def take_shortcuts(trainer: Any, stack: ExitStack) -> None:
    package, strategy = package_of(trainer), trainer.strategy
    shorten_loop(trainer, stack)
    if type(trainer.profiler) is package.profilers.PassThroughProfiler:
        stack.enter_context(overriding(vars(trainer.profiler), profile=nullcontext))
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    stock = [(each, package.core.hooks.DataHooks, name) for each in owners for name in _TRANSFER_HOOKS]
    stock.append((strategy, package.strategies.Strategy, "batch_to_device"))
    if all(is_stock(*each) for each in stock):
        stack.enter_context(overriding(vars(strategy), batch_to_device=_mover(strategy, owners)))


def _mover(strategy: Any, owners: list[object]) -> Callable[..., Any]:
    general, root, stock = strategy.batch_to_device, strategy.root_device, [*map(_hooks_of, owners)]
    to_root = methodcaller("to", root, non_blocking=root.type == "cuda")

    def move(batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        kind = type(batch)
        parts = batch.values() if kind is dict else batch if kind in (list, tuple) else ()
        if device is not None or {*map(type, parts)} != _TENSORS or [*map(_hooks_of, owners)] != stock:
            return general(batch, device, dataloader_idx)
        moved = map(to_root, parts)
        return dict(zip(batch, moved, strict=True)) if kind is dict else kind(moved)

    return move
