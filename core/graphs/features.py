"""What a capture may ask of torch. Each is tried on a toy before a step that uses it is captured."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

import torch


class Feature(Enum):
    CAPTURE = "a CUDA graph"
    RANDOM = "random numbers"
    OWN_GENERATOR = "random numbers from a generator of the step's own"
    COND = "a conditional node"
    RANDOM_IN_COND = "random numbers inside a branch of `cond`"


class TorchLimit(RuntimeError):
    """This torch, or this driver, cannot do it: no line of the user's is at fault."""


# How often eager code has used each. Autograd's threads count too, so this is not kept by thread.
uses: Counter[Feature] = Counter()


@contextmanager
def counting_draws(device: torch.device, feature: Feature) -> Iterator[None]:
    """A draw from the default generator inside is a use of `feature`."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    before = generator.get_offset()
    try:
        yield
    finally:
        uses[feature] += generator.get_offset() != before
