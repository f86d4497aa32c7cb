"""The validation pass. It runs eagerly, between two steps."""

from collections import defaultdict
from itertools import islice

import torch

from ..stepping.failure import TrainingError
from ..stepping.nesting import unflatten
from .blocks import moved
from .feeder import with_tensors
from .options import Options
from .parts import Parts, Validation


def validate(parts: Parts, validation: Validation, options: Options) -> dict[str, float]:
    """Each metric's mean over the batches, weighted by the length of their first tensor."""
    modes = {module: module.training for module in parts.objective.modules()}
    sums: defaultdict[str, torch.Tensor | float] = defaultdict(float)
    weights: defaultdict[str, int] = defaultdict(int)
    parts.objective.eval()
    try:
        validation.source.open(0)
        for batch in islice(validation.source, validation.batches):
            leaves, node = with_tensors(batch)
            size = len(leaves[0]) if leaves and leaves[0].dim() else 1
            leaves = [leaf.to(parts.device, copy=True) for leaf in leaves]
            # Compiling the model again for eval mode would cost more than a few batches gain.
            with torch.no_grad(), options.autocast(parts.device), torch.compiler.set_stance("force_eager"):
                scalars = parts.objective(unflatten(node, leaves, lambda thing: moved(thing, parts.device)))
            for name, value in scalars.items():
                sums[name] += value.double() * size
                weights[name] += size
    finally:
        parts.objective.train()  # an override of `train` may undo what `eval` did
        for module, training in modes.items():
            module.training = training
            if parts.sharded and callable(reshard := getattr(module, "reshard", None)):
                reshard()  # no backward came to do it
    if not sums:
        raise TrainingError("The validation data gave no batches.")
    return {name: float(total) / weights[name] for name, total in sums.items()}
