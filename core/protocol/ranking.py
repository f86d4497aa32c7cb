"""Which of a run's validations is its best."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec import Struct

from .events import Validated


class Criterion(Struct, frozen=True):
    metric: str = "loss"
    highest: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """METRIC or max:METRIC."""
        return cls(text.removeprefix("max:").removeprefix("min:"), text.startswith("max:"))

    def __str__(self) -> str:
        return f"max:{self.metric}" if self.highest else self.metric

    def cost(self, value: float | None) -> float:
        """Lower is better. What is missing or not finite is worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.highest else value


def criterion_of(config: Mapping[str, Any] | None, validations: Sequence[Validated]) -> Criterion:
    """`checkpoint.best` where the config has it, else the lowest validation loss."""
    names = list(validations[-1].metrics) if validations else []
    match config:
        case {"checkpoint": {"best": str(best)}} if best:
            return Criterion.parse(best)
    losses = [name for name in names if "loss" in name.lower()]
    return Criterion(losses[0] if losses and "loss" not in losses else "loss")


def best_of(validations: Sequence[Validated], criterion: Criterion) -> Validated | None:
    """The earliest, among equals."""

    def cost(validation: Validated) -> float:
        return criterion.cost(validation.metrics.get(criterion.metric))

    best = min(validations, key=cost, default=None)
    return best if best is not None and cost(best) < math.inf else None
