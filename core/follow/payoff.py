"""Whether following pays. It is timed against eager calls now and then, and steps aside if it is slower."""

from collections.abc import Callable
from statistics import mean
from time import perf_counter

SLACK = 1.03
SETTLING = 48  # followed calls before the first trial
TIMED = 16  # calls each way
FRUITLESS = 14  # calls in a row that were recorded, or captured, and hardly replayed
FIRST_REST, LONGEST_REST = 512, 65_536  # calls between two trials; each rest is twice the last


class Payoff:
    """A call's time runs to the start of the next, so that it takes in the device's and the script's."""

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self._clock = clock
        self.ratio: float | None = None  # of followed time to eager time, if it has stepped aside for that
        self.aside = False
        self._rest = FIRST_REST
        self._began: float | None = None
        self._fruitless = 0
        self._plan(follow=SETTLING)

    def follows(self) -> bool:
        """Ask at the start of each call."""
        now, last = self._clock(), self._began
        self._began = now
        if last is not None and self._times is not None:
            self._times.append(now - last)
        while not self._left:
            self._next_stage()
        self._left -= 1
        return self._stage in ("follow", "time following")

    def skip(self) -> None:
        """A call has run in some other way, so the time since the last one is not that one's."""
        self._began = None

    def followed(self, fruitless: bool) -> None:
        self._fruitless = self._fruitless + 1 if fruitless else 0
        if self._fruitless >= FRUITLESS:
            self._step_aside(None)

    def _plan(self, follow: int) -> None:
        self._stage, self._left, self._fruitless = "follow", follow, 0
        self._times: list[float] | None = None
        self._followed: list[float] = []
        self._began = None

    def _next_stage(self) -> None:
        if self._stage == "rest":
            self.aside, self.ratio = False, None
            self._plan(follow=SETTLING)
        elif self._stage == "follow":
            self._stage, self._left, self._times = "time following", TIMED, []
        elif self._stage == "time following":
            self._stage, self._left, self._followed, self._times = "time eager", TIMED, self._times or [], []
        elif (ratio := self._ratio()) > SLACK:
            self._step_aside(ratio)
        else:  # the clearer the gain, the dearer a trial, and the less need of one
            self._plan(follow=self._longer_rest() if ratio > 0.7 else LONGEST_REST)

    def _ratio(self) -> float:
        """The slowest quarter is left out: validation and checkpoints fall between two calls too."""
        followed, eager = (
            sorted(times)[: max(1, len(times) * 3 // 4)] for times in (self._followed, self._times or [])
        )
        return mean(followed) / mean(eager) if followed and eager and mean(eager) > 0 else 1.0

    def _step_aside(self, ratio: float | None) -> None:
        self.aside, self.ratio = True, ratio
        self._stage, self._left, self._times, self._fruitless = "rest", self._longer_rest(), None, 0

    def _longer_rest(self) -> int:
        rest, self._rest = self._rest, min(2 * self._rest, LONGEST_REST)
        return rest
