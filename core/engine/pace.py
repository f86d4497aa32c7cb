"""How many steps go into one launch, and into one fetch."""

import math
from typing import Literal

LAUNCH_SECONDS = 0.003  # long enough to hide a launch's fixed cost, short enough to capture quickly
LEAST_UNROLL = 4  # of a step that is shorter than that: a launch begins by casting every weight
ROUND_SECONDS = 0.02  # between two meetings of the ranks
FETCH_SECONDS = 0.05  # commands wait for a fetch
BLOCK_BYTES = 32 << 20
MAX_AUTO_UNROLL = 128
MAX_UNROLL = 1024
MEASURED_LAUNCHES = 6
SETTLED_STEPS = 256  # replays, after which a fetch may serve several launches


class Pace:
    """With `auto`, the unroll grows until a launch is long enough. It takes a try or two, since the time
    of a short launch is mostly the host's."""

    def __init__(self, unroll: int | Literal["auto"], cuda: bool, ranks: int) -> None:
        self._fixed = unroll != "auto" or not cuda  # the tape gains nothing from unrolling
        self.unroll = 1 if unroll == "auto" else min(unroll, MAX_UNROLL)
        self._ranks, self._longest_run, self._cuda = ranks, MAX_UNROLL, cuda
        self._since = 0
        self._fetch_seconds = self._row_bytes = 0.0

    def limit(self, steps: int | None) -> None:
        """No more than `steps` full-sized steps ever come without a stop between them."""
        self._longest_run = min(self._longest_run, steps or MAX_UNROLL)
        self.unroll = min(self.unroll, self._longest_run)

    def fetched(self, steps: int, seconds: float, row_bytes: int) -> None:
        self._fetch_seconds += 0.25 * (seconds / steps - self._fetch_seconds)
        self._row_bytes = row_bytes

    def proposal(self, replayed: int, step_seconds: float) -> int | None:
        """A larger unroll, if launches at this one have proved short. `replayed` counts from the start."""
        if self._fixed or replayed - self._since < MEASURED_LAUNCHES * self.unroll or not step_seconds:
            return None
        wanted = self._wanted(step_seconds)
        return wanted if wanted >= 2 * self.unroll else None

    def adopt(self, unroll: int, replayed: int) -> None:
        """`replayed` takes in the launches that are still on their way."""
        self.unroll, self._since = unroll, replayed

    def round_steps(self, step_seconds: float, replayed: int = 0, only_data: bool = False) -> int:
        """`only_data` says that a fetch runs none of the user's code, so no one can tell how early it is."""
        if not step_seconds:
            return self.unroll
        if self._ranks == 1:
            if not (self._cuda and self._fixed and only_data and replayed >= SETTLED_STEPS):
                return self.unroll
            return self.unroll * max(1, self._wanted(step_seconds) // self.unroll)
        launches = min(ROUND_SECONDS / step_seconds, self._most_steps()) // self.unroll
        return self.unroll * max(2, int(launches))

    def _wanted(self, step_seconds: float) -> int:
        wanted = 2 ** round(math.log2(max(1.0, LAUNCH_SECONDS / step_seconds)))
        wanted = max(wanted, LEAST_UNROLL) if wanted > 1 else 1
        return min(wanted, MAX_AUTO_UNROLL, self._longest_run, 2 ** int(math.log2(self._most_steps())))

    def _most_steps(self) -> float:
        return max(
            1.0, min(FETCH_SECONDS / max(self._fetch_seconds, 1e-9), BLOCK_BYTES / max(self._row_bytes, 1))
        )
