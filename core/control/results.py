"""What one call of a step leaves for the host: results, metrics, and calls put off until after it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs.nesting import Constant, flatten, unflatten
from ..stepping.following import active


class Deferred(NamedTuple):
    """Host work that a step asks for, and that is done after each call of it, replayed or not."""

    fn: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class StepResult(Constant):
    """A replay gives the same object each time, with new values in its tensors."""

    def __init__(
        self,
        device: torch.device,
        result: object,
        deferred: list[Deferred],
        metrics: Mapping[str, Tensor],
        updated: frozenset[int],
        switches: tuple[bool, ...],
    ) -> None:
        self.updated, self.switches = updated, switches
        self._fns, self._names = [each.fn for each in deferred], tuple(metrics)
        leaves, self.node = flatten((result, *((each.args, each.kwargs) for each in deferred)))
        self.learns = any(leaf.requires_grad for leaf in flatten(result)[0])
        self.leaves = [leaf.detach() for leaf in (*leaves, *metrics.values())]
        self._packed: Tensor | None = None
        self._own = active.follower is not None  # copies cost nothing inside a followed graph
        if self._own:
            self.leaves[: len(leaves)] = [leaf.clone() for leaf in self.leaves[: len(leaves)]]
            return
        # Scalars share one tensor, so that a single copy keeps them all from the next replay.
        scalars = [
            index
            for index, leaf in enumerate(self.leaves)
            if type(leaf) is Tensor and (leaf.shape, leaf.dtype, leaf.device) == ((), torch.float32, device)
        ]
        self._packed = torch.stack([self.leaves[index] for index in scalars]) if len(scalars) > 1 else None
        self._places = {} if self._packed is None else {index: at for at, index in enumerate(scalars)}

    def deliver(self) -> tuple[Any, dict[str, Tensor]]:
        """Make the deferred calls. Gives copies of the result and the metrics, which stay valid."""
        rest = iter(self.leaves if self._own else self._copies())
        result, *calls = unflatten(self.node, rest)
        for fn, (args, kwargs) in zip(self._fns, calls, strict=True):
            fn(*args, **kwargs)
        return result, dict(zip(self._names, rest, strict=True))

    def _copies(self) -> list[Tensor]:
        scalars, places = () if self._packed is None else self._packed.clone().unbind(), self._places
        return [scalars[places[at]] if at in places else leaf.clone() for at, leaf in enumerate(self.leaves)]
