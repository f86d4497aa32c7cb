"""A model with one layer that overflows in fp16 after a while. The comment above the fault is its fix."""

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
    """Its values grow by `drift` at each step, as a deep network's do over days."""

    def __init__(self, width: int, drift: float) -> None:
        super().__init__()
        self.linear, self.norm, self.drift = nn.Linear(width, width), RMSNorm(width), drift
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.gain.mul_(1 + self.drift).clamp_(max=1000)
        return x + self.norm(self.linear(x) * self.gain).relu()


class Model(nn.Module):
    def __init__(self, width: int = 64, drift: float = 1e-4) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(16, width), nn.Linear(width, 4)
        self.blocks = nn.Sequential(Block(width, 0), Block(width, drift), Block(width, 0))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))
