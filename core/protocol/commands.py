"""What a viewer can ask of a run."""

from typing import Literal

from msgspec import Struct

Action = Literal[
    "eager", "graph", "recapture", "pause", "resume", "checkpoint", "stop", "lr", "verify", "profile"
]


class Command(Struct, frozen=True, tag_field="type", tag="command"):
    action: Action
    value: float | None = None  # for `lr`: the first group's new learning rate
