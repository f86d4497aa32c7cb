"""A model with one layer that overflows in fp16 after a while. The comment above the fault is its fix."""

import math

import torch
from torch import Tensor, nn


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        # squares = x.float() * x.float()
        squares = x * x  # float16 ends at 65,504, so this is inf from 256 up

        scale = squares.mean(-1, keepdim=True) + 1e-3
        return x * scale.sqrt() / scale * self.weight


class Block(nn.Module):
    """From step `loud_from` on, every fourth batch makes large values here, as a new source of data might."""

    def __init__(self, width: int, loud_from: float = math.inf) -> None:
        super().__init__()
        self.linear, self.norm, self.loud_from = nn.Linear(width, width), RMSNorm(width), loud_from
        self.register_buffer("step", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        self.step.add_(1)
        gain = torch.where((self.step >= self.loud_from) & (self.step % 4 == 0), 500.0, 1.0)
        return x + self.norm(self.linear(x) * gain).relu()


class Model(nn.Module):
    def __init__(self, loud_from: int, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Linear(16, width)
        self.blocks = nn.Sequential(Block(width), Block(width, loud_from), Block(width))
        self.head = nn.Linear(width, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))
