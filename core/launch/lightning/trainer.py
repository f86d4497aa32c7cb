"""The Trainer that a config describes."""

import os
from importlib import import_module
from typing import Any

import torch

from ...config.errors import ConfigError
from ...config.schema import Config, LossScale
from ...lightning._lightning import package_of

_OWN_BUSINESS = {
    "optimizer": "makes its own in configure_optimizers",
    "scheduler": "makes its own in configure_optimizers",
    "loss": "computes its own in training_step",
    "step": "has its own training_step",
}


def refuse_keys(config: Config, module: Any) -> None:
    """Raises ConfigError for the first key that would have no effect."""

    def refuse(key: str, why: str) -> None:
        raise ConfigError(config.place(key), f"`{key}` cannot apply to a LightningModule, {why}.")

    for key, why in _OWN_BUSINESS.items():
        if getattr(config, key) is not None:
            refuse(key, f"which {why}")
    if config.float8:
        refuse("float8", "whose layers are its own to convert, in configure_model")
    if config.parallel == "fsdp":
        refuse("parallel", "unless it is `ddp`")
    if config.graph.unroll not in ("auto", 1):
        refuse("graph.unroll", "since Lightning's hooks run between any two steps")
    if not module.automatic_optimization and config.accumulate > 1:
        refuse("accumulate", "when it optimizes manually")
    if not module.automatic_optimization and config.clip_grad_norm:
        refuse("clip_grad_norm", "when it optimizes manually")
    if (
        config.validate is not None
        and type(module).validation_step is package_of(module).LightningModule.validation_step
    ):
        refuse("validate", "unless it has a validation_step")
    if (scale := config.loss_scale) is not None:
        if config.precision != "fp16":
            refuse("loss_scale", "unless `precision` is fp16")
        if (scale.min, scale.max) != (min(LossScale.min, scale.init), max(LossScale.max, scale.init)):
            refuse("loss_scale", "with `min` or `max`: torch's GradScaler has neither")
        if 1 in (scale.growth, scale.backoff):
            refuse("loss_scale", "with a `growth` or `backoff` of 1, which torch's GradScaler refuses")


def prepare(config: Config, module: Any, compiling: bool) -> None:
    if config.channels_last:
        module.to(memory_format=torch.channels_last)
    if compiling:
        for child in module.children():  # training_step calls these, and seldom the module itself
            if next(child.parameters(), None) is not None:
                child.compile(dynamic=False)


def trainer_for(config: Config, module: Any, device: torch.device, callback: Any, parallel: bool) -> Any:
    package = package_of(module)
    options: dict[str, Any] = {"precision": "bf16-mixed" if config.precision == "bf16" else "32-true"}
    if config.precision == "fp16":  # by name, Lightning would make it bf16 on the CPU
        scale = config.loss_scale or LossScale()
        settings = (scale.init, scale.growth, scale.backoff, scale.growth_interval)
        scaler = torch.amp.GradScaler(device.type, *settings, enabled=config.loss_scale is not None)
        options = {"plugins": [package.plugins.MixedPrecision("16-mixed", device.type, scaler)]}
    if (validate := config.validate) is not None:
        options["limit_val_batches"] = validate.batches
        if validate.every is not None:
            options |= {
                "val_check_interval": validate.every * config.accumulate,
                "check_val_every_n_epoch": None,
            }
    environments = import_module(f"{package.__name__}.plugins.environments")
    # The ranks are there already, so a cluster's own variables must not make Lightning start or expect more.
    options["plugins"] = [*options.get("plugins", ()), environments.LightningEnvironment()]
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if parallel else 1
    first = (device.index or 0) - int(os.environ.get("LOCAL_RANK", 0)) * parallel
    return package.Trainer(
        accelerator=device.type,
        devices=list(range(first, first + here)) if device.type == "cuda" else here,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // here if parallel else 1,
        strategy="ddp" if parallel else "auto",
        max_steps=(module.automatic_optimization and config.steps) or -1,
        max_epochs=config.epochs or -1,
        accumulate_grad_batches=config.accumulate,
        gradient_clip_val=config.clip_grad_norm,
        num_sanity_val_steps=0,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
