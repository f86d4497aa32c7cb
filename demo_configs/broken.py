"""A model whose step cannot be one graph, so it is followed. The comment above each fault is its fix."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        # self.centre.lerp_(x.mean(0), 0.01)
        self.centre = self.centre.lerp(x.mean(0), 0.01)

        error = (self.net(x - self.centre) - y).square()
        usable = y.abs() < 3

        # loss = torch.where(usable, error, 0).sum() / usable.sum()
        loss = error[usable].mean()

        # return loss.clamp(max=100)
        return loss if loss.item() < 100 else loss.clamp(max=100)
