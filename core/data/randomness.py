"""The global generators of torch, numpy and Python, as values that a `weights_only` load can read."""

import random
from typing import Any

import numpy as np
import torch


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence([number % 2**64 for number in numbers]).generate_state(1)[0])


def get_states(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    name, keys, *rest = states["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)


def device_state(device: torch.device) -> torch.Tensor:
    """Of the generator that dropout draws from."""
    cuda = device.type == "cuda"
    return (torch.cuda.default_generators[device.index] if cuda else torch.default_generator).get_state()
