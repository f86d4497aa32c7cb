"""Memory-bound chains of elementwise ops from transformer blocks, which a compiler fuses.

The large fp16 inputs are buffers, so they live on the device and a step times the pattern, not a
copy. A batch is one target row; the bias and the norm's weights learn to bring the mean row to it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset


class _Pattern(nn.Module):
    x: Tensor
    residual: Tensor

    def __init__(self, shape: Sequence[int], *inputs: str) -> None:
        super().__init__()
        for name in inputs:
            self.register_buffer(name, torch.randn(*shape).half(), persistent=False)


def _loss(out: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(out.flatten(0, -2).mean(0, keepdim=True).float(), target)


class _HalfNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):  # or it would run in fp32
            return F.layer_norm(input, self.normalized_shape, self.weight.half(), self.bias.half())


class BiasDropoutAdd(_Pattern):
    """dropout(x + bias) + residual. A `p` that comes with the batch replaces the constant."""

    def __init__(self, shape: Sequence[int] = (32, 196, 1024), p: float = 0.7) -> None:
        super().__init__(shape, "x", "residual")
        self.bias = nn.Parameter(torch.zeros(shape[-1]))
        self.p = p

    def pattern(self, p: float) -> Tensor:
        return F.dropout(self.x + self.bias.half(), p, self.training) + self.residual

    def forward(self, target: Tensor, p: float | None = None) -> Tensor:
        return _loss(self.pattern(self.p if p is None else p), target)


class BiasDropoutAddNorm(BiasDropoutAdd):
    """layer_norm(dropout(x + bias) + residual)"""

    def __init__(self, shape: Sequence[int] = (32, 196, 1024), p: float = 0.7) -> None:
        super().__init__(shape, p)
        self.norm = _HalfNorm(shape[-1])

    def pattern(self, p: float) -> Tensor:
        return self.norm(super().pattern(p))


class BiasReluDropout(_Pattern):
    """dropout(relu(x + bias))"""

    def __init__(self, shape: Sequence[int] = (32, 196, 4096), p: float = 0.6) -> None:
        super().__init__(shape, "x")
        self.bias = nn.Parameter(torch.zeros(shape[-1]))
        self.p = p

    def forward(self, target: Tensor) -> Tensor:
        return _loss(F.dropout(F.relu(self.x + self.bias.half()), self.p, self.training), target)


class NormSigmoid(_Pattern):
    """sigmoid(layer_norm(x))"""

    def __init__(self, shape: Sequence[int] = (8192, 512)) -> None:
        super().__init__(shape, "x")
        self.norm = _HalfNorm(shape[-1])

    def forward(self, target: Tensor) -> Tensor:
        return _loss(torch.sigmoid(self.norm(self.x)), target)


class Targets(TensorDataset):
    """Noisy copies of one row with values between 0.1 and 0.9, which every pattern can reach."""

    def __init__(self, width: int = 1024, samples: int = 4096, seed: int = 0) -> None:
        noise = torch.randn(samples, width, generator=torch.Generator().manual_seed(seed))
        super().__init__(torch.linspace(0.1, 0.9, width) + 0.02 * noise)


def targets_with(p: float, width: int = 1024) -> list[tuple[Tensor, float]]:
    """Ready batches of a target and a Python number."""
    return [(target, p) for target in Targets(width).tensors[0].split(1)]
