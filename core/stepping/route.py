"""How one call runs, and why."""

from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import NamedTuple

from .replay import Replay, StepArguments


class WhyEager(Enum):
    WARMUP = auto()
    ASKED = auto()  # the run is in eager mode
    FINDING = auto()
    NEW_SIGNATURE = auto()  # it runs eagerly once, before its capture
    NO_ROOM = auto()  # `max_graphs` is reached
    RARE_PATH = auto()  # the loop's numbers send this call a way that has no graph
    OTHER_RANK = auto()


class Route(NamedTuple):
    """Has either a `replay` or a `why`."""

    call: StepArguments
    replay: Replay | None
    why: WhyEager | None


# A driver's say in a route. It gets the step's own reason, if any, and gives the final one, with the
# variant: whatever else, beside the arguments, chooses the graph.
Consult = Callable[[WhyEager | None], tuple[WhyEager | None, Hashable]]
