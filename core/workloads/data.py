"""Datasets that need no download.

Each is a plain TensorDataset, which the feeder gathers a block at a time, and draws from its own
generator, so the model's initial weights and dropout do not depend on it.
"""

import sysconfig
from pathlib import Path

import torch
from torch.utils.data import TensorDataset


def _teacher(in_features: int, out_features: int) -> torch.Tensor:
    """The map to learn. It ignores `seed`, so another seed gives held-out samples of the same task."""
    generator = torch.Generator().manual_seed(2**40)
    return torch.randn(in_features, out_features, generator=generator) / in_features**0.5


class RandomRegression(TensorDataset):
    """Normal inputs and a fixed linear map of them, plus noise: the best mean squared error is `noise`²."""

    def __init__(
        self,
        in_features: int = 16,
        out_features: int = 4,
        samples: int = 131_072,
        noise: float = 0.1,
        seed: int = 0,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(samples, in_features, generator=generator)
        error = noise * torch.randn(samples, out_features, generator=generator)
        super().__init__(x, x @ _teacher(in_features, out_features) + error)


class RandomClassification(TensorDataset):
    """Normal inputs, each labelled with the largest output of a fixed linear map."""

    def __init__(
        self, in_features: int = 512, classes: int = 16, samples: int = 262_144, seed: int = 0
    ) -> None:
        # Overlapping windows on one signal are uncorrelated feature by feature, and take 17 MB, not 537.
        stride = min(16, in_features)
        generator = torch.Generator().manual_seed(seed)
        signal = torch.randn(samples * stride + in_features, generator=generator)
        x = signal.unfold(0, in_features, stride)[:samples]
        teacher = _teacher(in_features, classes)
        super().__init__(x, torch.cat([(rows @ teacher).argmax(1) for rows in x.split(1024)]))


class LibrarySource(TensorDataset):
    """Windows of bytes from Python's own library, with each byte's successor as its target.

    `held_out` gives the last twentieth of the text, which the training windows never touch.
    """

    def __init__(self, context: int = 128, held_out: bool = False) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        text = b"".join(file.read_bytes() for file in sorted(library.glob("*.py")))
        split = len(text) * 19 // 20
        text = text[split:] if held_out else text[:split]
        stride, whole_batches = 32, 256
        count = (len(text) - context) // stride // whole_batches * whole_batches
        if count <= 0:
            raise ValueError(f"{library} has too little Python source for a context of {context}")
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
        windows = tokens.unfold(0, context + 1, stride)[:count]
        super().__init__(windows[:, :-1], windows[:, 1:])
