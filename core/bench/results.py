"""What the workers measure, and the report made of it."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median, pstdev

CHECKED_STEPS = 16


class CannotRun(Exception):
    """A row cannot be timed; the message says why."""


@dataclass(frozen=True)
class Card:
    device: str
    name: str
    torch: str

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"


@dataclass(frozen=True)
class Prepared:
    losses: tuple[float, ...]  # of the first CHECKED_STEPS steps
    draws_random: bool = False
    folder: str = ""  # an engine's run, for a viewer


@dataclass(frozen=True)
class RowTotals:
    peak_memory: int | None = None
    capture_seconds: float | None = None
    compile_seconds: float | None = None
    replayed: float | None = None  # an engine's share of timed steps
    data_wait: float | None = None  # seconds a step
    note: str = ""


@dataclass
class Result:
    name: str
    label: str
    problem: str = ""  # why the row has no time
    samples: list[float] = field(default_factory=list)  # seconds a step, one for each round
    prepared: Prepared | None = None
    totals: RowTotals = RowTotals()
    kernels: float | None = None  # a step
    loss_difference: float | None = None
    losses_agree: bool | None = None  # None for the reference, and without one

    @property
    def seconds(self) -> float:
        return median(self.samples)

    @property
    def spread(self) -> float:
        """Half the range of the rounds, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / 2 / self.seconds


@dataclass
class BenchReport:
    config: str
    precision: str
    results: dict[str, Result]
    card: Card | None = None
    dashboard: bool = False
    reference: str = ""  # the row that the others' losses were compared with
    notes: list[str] = field(default_factory=list)

    @property
    def timed(self) -> dict[str, Result]:
        return {name: result for name, result in self.results.items() if result.samples}

    @property
    def losses_agree(self) -> bool | None:
        verdicts = [r.losses_agree for r in self.timed.values() if r.losses_agree is not None]
        return all(verdicts) if verdicts else None

    def ratio(self, name: str, other: str) -> float | None:
        """The time of `name` over the time of `other`, if both were timed and trained alike."""
        pair = [self.timed.get(name), self.timed.get(other)]
        first, second = (r.seconds if r and r.losses_agree is not False else None for r in pair)
        return first / second if first and second else None

    def speedup(self, name: str) -> float | None:
        """Over plain eager PyTorch or, without that row, over the engine's eager mode."""
        return self.ratio("eager" if "eager" in self.timed else "cgtop-eager", name)


def loss_difference(losses: tuple[float, ...], reference: tuple[float, ...], noisy: bool = False) -> float:
    """The mean gap as a share of the reference's mean size. A step that overflowed in both is left out.

    If the two drew different random numbers, only the part of the gap that chance cannot explain counts.
    """
    pairs = [(a, b) for a, b in zip(losses, reference, strict=True) if math.isfinite(a) or math.isfinite(b)]
    gaps = [a - b for a, b in pairs]
    if not gaps or not all(map(math.isfinite, gaps)):
        return math.inf
    gap, size = fmean(map(abs, gaps)), fmean(abs(b) for _, b in pairs)
    if noisy:
        gap = max(0.0, abs(fmean(gaps)) - 3 * pstdev(gaps) / math.sqrt(len(gaps)))
    return gap / size if size else math.inf if gap else 0.0


def loss_tolerance(precision: str) -> float:
    """Fused and compiled kernels round differently."""
    return 0.005 if precision == "fp32" else 0.02
