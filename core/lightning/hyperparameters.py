"""A fit's settings in the shape of a config, for the run's record."""

from typing import Any

_TRAINER_SETTINGS = (
    *("max_epochs", "max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val"),
    *("num_devices", "num_nodes"),
)


def config_of(trainer: Any) -> dict[str, Any]:
    """A module's arguments are known only if it calls `save_hyperparameters`."""
    module, data = trainer.lightning_module, trainer.datamodule
    optimizers = [_spec(each, getattr(each, "defaults", {})) for each in trainer.optimizers]
    return {
        "model": _spec(module, module.hparams),
        "data": None if data is None else _spec(data, getattr(data, "hparams", {})),
        "batch_size": getattr(trainer.train_dataloader, "batch_size", None),
        "optimizer": optimizers[0] if len(optimizers) == 1 else optimizers,
        "trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS},
    }


def _spec(built: object, arguments: object) -> dict[str, Any]:
    return {"class_path": type(built), "init_args": arguments}
