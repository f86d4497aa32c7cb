"""What a viewer can ask of a run."""

from typing import Literal

from msgspec import Struct

Action = Literal[
    "eager", "graph", "recapture", "pause", "resume", "checkpoint", "stop", "lr", "verify", "profile"
]

# A page that is open, and wants its figures more often for a while.
Interest = Literal["layers", "memory"]
INTEREST_SECONDS = 25.0


class Command(Struct, frozen=True, tag_field="type", tag="command"):
    action: Action | Interest | Literal["meet"]  # `meet` only brings the ranks together
    value: float | None = None  # for `lr`: the first group's new learning rate
