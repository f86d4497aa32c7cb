"""`driven_project` under Lightning, which is too slow to import where it is not needed."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from driven_project import LR, Batches, Plain

from cgtop.core.lightning import GraphCallback


class Module(pl.LightningModule):
    def __init__(self, fault=""):
        super().__init__()
        self.plain = Plain(fault)

    def training_step(self, batch):
        return F.mse_loss(self.plain(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def callback(fault, steps, device, folder):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(
        accelerator=device, devices=1, max_steps=steps or 10**9, callbacks=[GraphCallback("run")], **quiet
    )
    trainer.fit(Module(fault), Batches(fault))
