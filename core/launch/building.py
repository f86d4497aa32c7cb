"""A config's model, loss, optimizer and data, as live objects."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..checkpoints.files import Warn, to_stderr
from ..checkpoints.weights import load_initial_weights
from ..config.errors import ConfigError
from ..config.hydra import all_remarks
from ..config.objects import build, resolve
from ..config.parameters import parameters_of
from ..config.schema import Config, Data
from ..data.randomness import seed_all
from ..data.source import Loading, Source
from ..data.sources import source_of
from ..engine.objective import Objective
from ..engine.parts import placed


def build_model(config: Config, warn: Warn = to_stderr) -> nn.Module:
    """Seeded, on the CPU unless it places itself, with the weights of `init_from`. `tf32` holds from here."""
    for remark in dict.fromkeys(all_remarks(config)):
        warn(f"{remark.place}: {remark.cause}")
    resolve(config.model)  # importing may draw random numbers
    seed_all(config.seed)
    model = build(config.model)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            config.model.place, f"the model must be an nn.Module, not a {type(model).__name__}."
        )
    if config.init_from is not None:
        load_initial_weights(model, config.init_from, config.place("init_from"), warn)
    if config.tf32:
        torch.set_float32_matmul_precision("high")
    return model


def build_objective(config: Config, model: nn.Module, device: torch.device) -> Objective:
    """On the device and in training mode; neither compiled nor wrapped."""
    loss, step = (None if spec is None else build(spec) for spec in (config.loss, config.step))
    return placed(Objective(model, loss, step), device, config.channels_last)


def build_optimizer(config: Config, objective: Objective) -> tuple[Optimizer, Any]:
    """The optimizer, and its scheduler or None."""
    if config.optimizer is None:
        raise ConfigError(
            config.place("optimizer"), "`optimizer` is missing. Only a LightningModule needs none."
        )
    if _has_argument(resolve(config.optimizer), "model"):
        optimizer = build(config.optimizer, offer={"model": objective.model})
    else:
        optimizer = build(config.optimizer, list(objective.parameters()))  # the loss's too
    if not isinstance(optimizer, Optimizer):
        got = type(optimizer).__name__
        raise ConfigError(config.optimizer.place, f"this must give a torch.optim.Optimizer, not a {got}.")
    if config.scheduler is None:
        return optimizer, None
    spec = config.scheduler.source
    first = () if _has_argument(resolve(spec), "optimizer") else (optimizer,)
    scheduler = build(spec, *first, offer={"optimizer": optimizer})
    if not callable(getattr(scheduler, "step", None)):
        raise ConfigError(
            spec.place, f"a {type(scheduler).__name__} is no scheduler: it has no `step` method."
        )
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) and config.validate is None:
        raise ConfigError(spec.place, "ReduceLROnPlateau follows the validation loss. Add `validate:`.")
    return optimizer, scheduler


def build_source(data: Data, seed: int, rank: int = 0, ranks: int = 1) -> Source:
    loading = replace(build_loading(data), seed=seed, rank=rank, ranks=ranks)
    return as_source(build(data.source), data, loading)


def build_loading(data: Data) -> Loading:
    collate = None if data.collate_fn is None else build(data.collate_fn)
    return Loading(data.batch_size, data.shuffle, data.num_workers, collate, data.drop_last, data.pad)


def as_source(built: Any, data: Data, loading: Loading) -> Source:
    """`built` is what `data.source` gave."""
    try:
        return source_of(built, loading, partial(build, data.source))
    except TypeError as error:
        raise ConfigError(data.source.place, f"{error}.") from None


def _has_argument(target: Callable[..., Any], name: str) -> bool:
    try:
        return name in parameters_of(target)
    except (TypeError, ValueError):
        return False
