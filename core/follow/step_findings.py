"""What a step says of itself: why it is not sealed, what its lines cost, and why it runs eagerly."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..protocol.findings import Finding, dearest_first
from ..stepping.optimizers import GraphedOptimizer
from .followed_step import FollowedStep


def findings_and_fallback(
    against_sealing: Sequence[Finding],
    unfollowable: Finding | None,
    sharded: bool,
    followed: FollowedStep,
    optimizers: Sequence[GraphedOptimizer],
) -> tuple[tuple[Finding, ...], str]:
    lines = {each.place for each in followed.findings if each.place}
    python = [
        replace(each, severity="note", effect="python", seconds=followed.seconds) for each in against_sealing
    ]
    found = [*followed.findings, *(each for each in python if each.place not in lines)]
    found += [one for each in optimizers for one in each.findings if one.severity == "note"]
    cause = python[0] if python and sharded else followed.fallback
    cause = (python and unfollowable) or cause
    found += [cause] if cause is not None and cause not in found else []
    return dearest_first(list(dict.fromkeys(found))), "" if cause is None else cause.headline
