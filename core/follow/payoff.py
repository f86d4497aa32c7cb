"""Whether following pays. It is timed against eager calls now and then, and steps aside if it is slower."""

from collections.abc import Callable
from statistics import mean, median
from time import perf_counter

SLACK = 1.03
DOUBTFUL = 1.5  # a busy host can make a smaller loss up, so following is then timed once more
SETTLING = 48  # followed calls before the first trial
TIMED = 16  # calls each way
MOST_TIMED = 256  # eager calls, while a long one is awaited
MOST_UNTIMED = 64  # calls that recorded or captured, and are left out of a trial
LONG = 3  # times the usual call's time: a rollout or a validation falls in it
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
        self._left: int = 0  # calls in this stage
        self._fruitless = self._untimed = 0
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

    def followed(self, interrupted: bool, replayed: bool) -> None:
        """Recording and capturing interrupt a call. They are paid for once, unless they never end."""
        self._fruitless = self._fruitless + 1 if interrupted and not replayed else 0
        if self._fruitless >= FRUITLESS:
            self._step_aside(None)
        elif interrupted and self._stage == "time following" and self._untimed < MOST_UNTIMED:
            self._began, self._left, self._untimed = None, self._left + 1, self._untimed + 1

    def _plan(self, follow: int) -> None:
        self._stage, self._left, self._fruitless, self._untimed = "follow", follow, 0, 0
        self._times: list[float] | None = None
        self._followed: list[float] = []
        self._eager: list[float] = []  # while following is timed again
        self._began = None

    def _next_stage(self) -> None:
        times = self._times or []
        if self._stage == "rest":
            self.aside, self.ratio = False, None
            self._plan(follow=SETTLING)
        elif self._stage == "follow":
            self._stage, self._left, self._times = "time following", TIMED, []
        elif self._stage == "time following" and _long_share(times) > 0.5 and _lacks_long(times, 2):
            self._left = 1
        elif self._stage == "time following" and self._eager:
            self._judge(_ratio(times, self._eager))
        elif self._stage == "time following":
            self._stage, self._left, self._followed, self._times = "time eager", TIMED, times, []
        elif _has_period(self._followed) and _lacks_long(times, 1):
            self._left = 1
        elif SLACK < (ratio := _ratio(self._followed, times)) < DOUBTFUL:
            self._stage, self._left, self._eager, self._times = "time following", TIMED, times, []
        else:
            self._judge(ratio)

    def _judge(self, ratio: float) -> None:
        if ratio > SLACK:
            self._step_aside(ratio)
        else:  # the clearer the gain, the dearer a trial, and the less need of one
            self._plan(follow=self._longer_rest() if ratio > 0.7 else LONGEST_REST)

    def _step_aside(self, ratio: float | None) -> None:
        self.aside, self.ratio = True, ratio
        self._stage, self._left, self._times, self._fruitless = "rest", self._longer_rest(), None, 0

    def _longer_rest(self) -> int:
        rest, self._rest = self._rest, min(2 * self._rest, LONGEST_REST)
        return rest


def _split(times: list[float]) -> tuple[list[float], list[float]]:
    """The usual calls, and the long ones."""
    limit = LONG * median(times or [0.0])
    return [each for each in times if each <= limit], [each for each in times if each > limit]


def _long_share(times: list[float]) -> float:
    return sum(_split(times)[1]) / (sum(times) or 1)


def _lacks_long(times: list[float], count: int) -> bool:
    return len(_split(times)[1]) < count and len(times) < MOST_TIMED


def _has_period(times: list[float]) -> bool:
    return len(_split(times)[1]) > 1 and _long_share(times) > 0.25


def _ratio(followed: list[float], eager: list[float]) -> float:
    """Long calls count only if they keep coming, and then as often on both sides."""
    (usual, long), (usual_eager, long_eager) = _split(followed), _split(eager)
    if not (usual and usual_eager):
        return 1.0
    ours, theirs = sum(usual), len(usual) * mean(usual_eager)
    if _has_period(followed):
        ours += len(long) * median(long)
        theirs += len(long) * (median(long_eager) if long_eager else mean(usual_eager))
    return ours / theirs if theirs else 1.0
