"""Lightning's loop costs more than a small model's replay. These skip the parts of it that do nothing."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..stepping.overrides import overriding
from ._lightning import Internals

_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")


def take_shortcuts(trainer: Any, internals: Internals, stack: ExitStack) -> None:
    package, strategy = internals.package, trainer.strategy
    internals.shorten_loop(stack)
    if type(trainer.profiler) is package.profilers.PassThroughProfiler:
        stack.enter_context(overriding(vars(trainer.profiler), profile=nullcontext))
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    stock = [(each, package.core.hooks.DataHooks, name) for each in owners for name in _TRANSFER_HOOKS]
    stock.append((strategy, package.strategies.Strategy, "batch_to_device"))
    if all(
        getattr(getattr(each, name), "__func__", None) is getattr(base, name) for each, base, name in stock
    ):
        move = partial(_move, strategy.batch_to_device, strategy.root_device)
        stack.enter_context(overriding(vars(strategy), batch_to_device=move))


def _move(
    general: Callable[..., Any], root: torch.device, batch: Any, device: Any = None, dataloader_idx: int = 0
) -> Any:
    kind = type(batch)
    parts = batch.values() if kind is dict else batch if kind in (list, tuple) else None
    if device is not None or parts is None or not all(type(part) is Tensor for part in parts):
        return general(batch, device, dataloader_idx)
    moved = [part.to(root, non_blocking=root.type == "cuda") for part in parts]
    return dict(zip(batch, moved, strict=True)) if kind is dict else kind(moved)
