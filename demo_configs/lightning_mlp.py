"""An ordinary LightningModule. Nothing in it knows of graphs."""

import lightning
import torch
import torch.nn.functional as F

from cgtop.core.workloads import MLP


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 512, depth: int = 4, lr: float = 3e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = MLP(512, width, depth, 16)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.network(x)
        self.log("accuracy", (logits.argmax(1) == y).float().mean())
        return F.cross_entropy(logits, y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self.network(x)
        self.log("val_loss", F.cross_entropy(logits, y))
        self.log("accuracy", (logits.argmax(1) == y).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
