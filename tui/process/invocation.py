"""The command that the user gave, handed on to a run process, whose own arguments are others."""

import json
import os
import sys
from collections.abc import Sequence

_VARIABLE = "CGTOP_INVOCATION"
_LONGEST = 100_000  # bytes; Linux starts no program with a variable of over 128 KiB


def remember(arguments: Sequence[str]) -> None:
    words = ["cgtop", *arguments]
    while len(json.dumps(words)) > _LONGEST:
        words[-2:] = ["…"]
    os.environ[_VARIABLE] = json.dumps(words)


def take() -> list[str]:
    """The user's code does not see the variable."""
    return json.loads(os.environ.pop(_VARIABLE, "null")) or sys.orig_argv


def own_rank() -> int | None:
    """None outside torchrun. Some clusters set RANK for every job, so that alone says nothing."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None
