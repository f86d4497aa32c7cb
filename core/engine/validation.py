"""The validation pass. It runs eagerly, between two steps."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch

from ..control.run_control import RunControl
from ..data import randomness
from ..data.blocks import moved
from ..data.feeder import with_tensors
from ..graphs.nesting import unflatten
from ..stepping.failure import TrainingError
from ..stepping.peers import Peers
from .options import Options
from .parts import Parts, Validation

_END = object()


def validate(
    parts: Parts,
    validation: Validation,
    options: Options,
    peers: Peers,
    control: RunControl,
) -> dict[str, float] | None:
    """Each metric's mean over the batches, weighted by the length of their first tensor.

    When a rank has commands, all obey between two batches, with the model and the generators as they
    were before the pass. After a `stop` they stay so, and the result is None.
    """
    sums: defaultdict[str, torch.Tensor | float] = defaultdict(float)
    weights: defaultdict[str, int] = defaultdict(int)
    generators = randomness.get_states(parts.device)
    with ExitStack() as mode:
        mode.enter_context(_evaluating(parts))
        validation.source.open(0)
        batches = islice(validation.source, validation.batches)
        while True:
            if (batch := next(batches, _END)) is not _END:
                scalars, size = _scored(parts, options, batch)
                for name, value in scalars.items():
                    sums[name] += value.double() * size
                    weights[name] += size
            # A rank whose data has ended keeps meeting the others.
            busy, asked = control.meet_in_validation(peers, batch is not _END)
            if not busy:
                break
            if asked:
                mode.close()
                midway = randomness.get_states(parts.device)
                randomness.set_states(generators, parts.device)
                control.obey(peers)
                if control.stopping:
                    return None
                randomness.set_states(midway, parts.device)
                mode.enter_context(_evaluating(parts))
    if not sums:
        raise TrainingError("The validation data gave no batches.")
    return {name: float(total) / weights[name] for name, total in sums.items()}


def _scored(parts: Parts, options: Options, batch: Any) -> tuple[dict[str, torch.Tensor], int]:
    leaves, node = with_tensors(batch)
    size = len(leaves[0]) if leaves and leaves[0].dim() else 1
    leaves = [leaf.to(parts.device, copy=not vars(leaf)) for leaf in leaves]
    # Compiling the model again for eval mode would cost more than a few batches gain.
    with torch.no_grad(), options.autocast(parts.device), torch.compiler.set_stance("force_eager"):
        return parts.objective(unflatten(node, leaves, lambda thing: moved(thing, parts.device))), size


@contextmanager
def _evaluating(parts: Parts) -> Iterator[None]:
    modes = {module: module.training for module in parts.objective.modules()}
    parts.objective.eval()
    try:
        yield
    finally:
        parts.objective.train()  # an override of `train` may undo what `eval` did
        for module, training in modes.items():
            module.training = training
            if parts.sharded and callable(reshard := getattr(module, "reshard", None)):
                reshard()  # no backward came to do it
