"""How one call runs, and why."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from .peers import Peers
from .replay import Replay


class Way(Enum):
    SEALED = auto()
    FOLLOWED = auto()
    WATCHED = auto()  # eagerly, to learn whether it can be sealed
    EAGER = auto()


class Why(Enum):
    PURE = auto()
    WARMUP = auto()
    ASKED = auto()  # the run is in eager mode
    NEW_SIGNATURE = auto()
    SPOT_CHECK = auto()
    RESTORING = auto()  # something has changed that the call itself may put back
    FINDING = auto()
    NO_ROOM = auto()  # `max_graphs` is reached
    OTHER_RANK = auto()
    DOES_NOT_PAY = auto()  # following does not, or is being timed against eager calls


class Route(NamedTuple):
    way: Way
    why: Why
    replay: Replay | None = None


class Ballot(NamedTuple):
    """What a rank would do with a call. All must capture together, and NCCL needs all to replay or none."""

    signature: int
    way: int
    stale: bool  # a guard has seen a change, or the call would lose something in a replay
    spot_check: bool


# Gives every rank's ballot.
Vote = Callable[[Ballot], list[Ballot]]


class Poll:
    """Without a `vote` the ranks run in lockstep, and meet only when something may have changed."""

    def __init__(self, peers: Peers, vote: Vote | None) -> None:
        self._peers, self._vote = peers, vote
        self.in_lockstep = peers.size > 1 and vote is None
        self.may_have_changed = True

    def ballots(self, own: Ballot, sealable: object) -> list[Ballot]:
        if self._vote is not None:
            return self._vote(own)
        if sealable is None or not self.may_have_changed:
            return [own]
        self.may_have_changed = False
        return self._peers.gather(own)


def agreed(own: Route, ballots: Sequence[Ballot]) -> Route:
    """Ranks replay together or not at all, and are watched together or not at all."""
    ways = {Way(each.way) for each in ballots}
    if own.way in (Way.FOLLOWED, Way.EAGER) or len(ways) == 1:
        return own
    if ways <= {Way.SEALED, Way.WATCHED}:
        return Route(Way.WATCHED, own.why if own.way is Way.WATCHED else Why.OTHER_RANK)
    return Route(Way.EAGER, own.why if own.why is Why.WARMUP else Why.OTHER_RANK)
