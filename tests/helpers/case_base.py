"""What the doctor's shorter cases share: a small regression model and its data."""

import torch
from torch import nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.calls = 0
        self.setup()

    def setup(self):
        pass

    def loss(self, x, y):
        return nn.functional.mse_loss(self.net(x), y)


def batches():
    g = torch.Generator().manual_seed(1)
    return [(torch.randn(16, 8, generator=g), torch.randn(16, 1, generator=g)) for _ in range(8)]
