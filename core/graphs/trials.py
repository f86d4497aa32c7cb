"""Toy captures that show, once in a process, what this torch and driver can replay."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from .conditional import cond
from .cuda import CudaBackend, CudaGraph
from .features import Feature, TorchLimit, counting_draws, uses
from .undo import set_generator_state

T = TypeVar("T")

_REPLAYS = 2


class TriedBackend(CudaBackend):
    """Refuses to capture if its eager steps have used something whose toy fails."""

    def __init__(self, device: torch.device, used: Set[Feature] = frozenset()) -> None:
        super().__init__(device)
        self._used = {Feature.CAPTURE, *used}

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        before = uses.copy()
        with super().on_own_stream(), counting_draws(self.device, Feature.RANDOM):
            yield
        self._used.update(uses - before)

    def capture(self, fn: Callable[[], T], generators: Sequence[torch.Generator] = ()) -> tuple[CudaGraph, T]:
        needed = self._used | ({Feature.OWN_GENERATOR} if generators else set())
        for feature in (each for each in Feature if each in needed):
            if why := failure_of(feature, self.device):
                self._used = {Feature.CAPTURE}  # the step may be edited
                raise TorchLimit(
                    f"torch {torch.__version__} cannot replay {feature.value} on this machine: "
                    f"a toy that tries it {why}."
                )
        return super().capture(fn, generators)


@cache
def failure_of(feature: Feature, device: torch.device) -> str:
    """Empty if the toy works. Running out of memory is no verdict, and is raised."""
    default = torch.cuda.default_generators[device.index]
    state, counts = default.get_state(), uses.copy()
    try:
        # Another priority means another pool of streams, whose graphs can be destroyed alone.
        with torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
            return "" if _replays_rightly(feature, device) else "gave wrong values"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"raised {type(error).__name__}: {(str(error).splitlines() or [''])[0].rstrip('.')}"
    finally:
        set_generator_state(default, state)
        uses.subtract(uses - counts)


def _replays_rightly(feature: Feature, device: torch.device) -> bool:
    own = [torch.Generator(device)] if feature is Feature.OWN_GENERATOR else []
    generator = own[0] if own else torch.cuda.default_generators[device.index]
    ones, flag = torch.ones(4, device=device), torch.ones((), dtype=torch.bool, device=device)

    def draw() -> Tensor:
        return torch.rand(4, device=device, generator=generator)

    toys: dict[Feature, Callable[[], Tensor]] = {
        Feature.CAPTURE: lambda: ones * flag.logical_not_(),
        Feature.RANDOM: draw,
        Feature.OWN_GENERATOR: draw,
        Feature.COND: lambda: cond(flag.logical_not_(), lambda: ones * 2, lambda: ones * 3),
        Feature.RANDOM_IN_COND: lambda: cond(flag, draw, ones.clone),
    }
    state, backend = generator.get_state(), CudaBackend(device)
    expected = [toys[feature]() for _ in range(_REPLAYS)]  # an even count leaves `flag` as it was
    set_generator_state(generator, state)
    try:
        graph, result = backend.capture(toys[feature], own)
        for each in expected:
            graph.replay()
            if not torch.equal(result, each):
                return False
        return True
    finally:
        backend.release()
