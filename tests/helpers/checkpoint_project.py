"""One small model with faults to choose from, as a plain module and as a LightningModule."""

import itertools

import lightning.pytorch as pl
import torch
from torch import nn

HOOKS = {}  # by the number of a validation batch, counted over all passes
VALIDATED = []


class Net(nn.Module):
    def __init__(self, masked=False, width=64):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.Dropout(0.1))
        self.head = nn.Linear(width, 4)
        mask = torch.tensor([0, 0, 0, -torch.inf if masked else 0.0])
        self.frozen = nn.Parameter(mask.clone(), requires_grad=False)
        self.trained = nn.Parameter(mask.clone())
        self.register_buffer("mask", mask)

    def forward(self, x, y):
        logits = self.head(self.layers(x)) + self.frozen + self.trained + self.mask
        return nn.functional.mse_loss(logits.float().softmax(-1), y[:, :4]) * y[0, 4]


class Lit(Net, pl.LightningModule):
    def __init__(self, masked=False, width=64, plateau=False):
        super().__init__(masked, width)
        self.plateau = plateau

    def training_step(self, batch):
        return self(*batch)

    def validation_step(self, batch):
        self.log("val_loss", self(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        if self.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        else:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def batches(count=40, huge_input=None, weight=1.0, weight_from=0):
    """Step `huge_input` overflows in fp16. From step `weight_from` on, the loss is multiplied by `weight`."""
    generator, made = torch.Generator().manual_seed(0), []
    for step in range(1, count + 1):
        x, y = torch.randn(8, 16, generator=generator), torch.rand(8, 5, generator=generator)
        y[0, 4] = weight if step >= weight_from else 1
        made.append((x * (1e6 if step == huge_input else 1), y))
    return made


def held_out(count=None):
    """It draws from the generator that dropout uses."""
    for _ in itertools.islice(itertools.count(), count):
        VALIDATED.append(None)
        HOOKS.pop(len(VALIDATED), lambda: None)()
        assert len(VALIDATED) < 500, "no command was heard"
        yield torch.randn(8, 16), torch.ones(8, 5)


def weighted(weights):
    """One batch a validation, whose loss is multiplied by the next of `weights`."""
    VALIDATED.append(None)
    yield batches(1, weight=weights[len(VALIDATED) - 1])[0]
