"""`driven_project` under Lightning, which is too slow to import where it is not needed."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from driven_project import LR, Plain


class Module(pl.LightningModule):
    def __init__(self, fault=""):
        super().__init__()
        self.plain = Plain(fault)

    def training_step(self, batch):
        return F.mse_loss(self.plain(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)
