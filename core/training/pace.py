"""How many steps go into one launch, and into one fetch."""

import math
from typing import Literal

LAUNCH_SECONDS = 0.005  # hides a launch's fixed cost, about 20 µs on the device and 300 µs on the host
ROUND_SECONDS = 0.02  # between two meetings of the ranks
FETCH_SECONDS = 0.05  # commands wait for a fetch
BLOCK_BYTES = 32 << 20
MAX_AUTO_UNROLL = 128
MAX_UNROLL = 1024
MEASURED_STEPS = 8


class Pace:
    """With `auto`, launches take one step until that has been timed, and then a fixed number."""

    def __init__(
        self, unroll: int | Literal["auto"], cuda: bool, ranks: int, longest_run: int | None
    ) -> None:
        """`longest_run` is the most steps that ever come without a stop between them."""
        self.settled = unroll != "auto" or not cuda  # the tape gains nothing from unrolling
        self.unroll = 1 if unroll == "auto" else min(unroll, MAX_UNROLL)
        self._ranks, self._longest_run = ranks, longest_run or MAX_UNROLL
        self._fetch_seconds = self._row_bytes = 0.0

    def fetched(self, steps: int, seconds: float, row_bytes: int) -> None:
        self._fetch_seconds += 0.25 * (seconds / steps - self._fetch_seconds)
        self._row_bytes = row_bytes

    def proposal(self, replayed: int, step_seconds: float) -> int | None:
        """The unroll to settle on, once `replayed` steps are enough to tell."""
        if self.settled or replayed < MEASURED_STEPS or not step_seconds:
            return None
        wanted = 2 ** round(math.log2(max(1.0, LAUNCH_SECONDS / step_seconds)))
        return max(
            1, min(wanted, MAX_AUTO_UNROLL, self._longest_run, 2 ** int(math.log2(self._most_steps())))
        )

    def settle(self, unroll: int) -> None:
        self.unroll, self.settled = unroll, True

    def round_steps(self, step_seconds: float) -> int:
        if self._ranks == 1 or not step_seconds:
            return self.unroll
        launches = min(ROUND_SECONDS / step_seconds, self._most_steps()) // self.unroll
        return self.unroll * max(2, int(launches))

    def _most_steps(self) -> float:
        return max(
            1.0, min(FETCH_SECONDS / max(self._fetch_seconds, 1e-9), BLOCK_BYTES / max(self._row_bytes, 1))
        )
