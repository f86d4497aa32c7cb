"""Train an unchanged LightningModule by replay: `Trainer(callbacks=[GraphCallback()])`."""

from .callback import GraphCallback

__all__ = ["GraphCallback"]
