"""Runs the same calls eagerly and by graphs, from one snapshot, and compares."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..doctor.verify import verify
from ..graphs.nesting import flatten
from ..protocol.events import Verified
from ..purity.subject import Subject
from ..stepping.failure import describe_failure
from ..stepping.replay import StepArguments


def like_the_first(calls: Sequence[StepArguments]) -> list[StepArguments]:
    return [call for call in calls if call.signature == calls[0].signature]


def not_verified(position: int, in_eager_mode: bool) -> Verified:
    why = "the run is in eager mode" if in_eager_mode else "no graph has run a batch of this shape yet"
    return Verified(position, False, f"Not verified: {why}.", False)


def compare_ways(
    subject: Subject,
    calls: Sequence[StepArguments],
    step: Callable[..., Any],
    by_graphs: Callable[[StepArguments], Any],
    extra: Mapping[str, Tensor],
) -> tuple[bool, str]:
    """Whether they agree, and a message that says so. Nothing is left changed."""

    def losses(run: Callable[[StepArguments], Any]) -> list[Tensor]:
        firsts = (flatten(run(call.copied()))[0][:1] for call in calls)
        return [tensor.detach().flatten()[:1].clone() for first in firsts for tensor in first]

    try:
        return verify(
            subject, partial(losses, lambda call: call.apply(step)), partial(losses, by_graphs), extra
        )
    except RuntimeError as error:  # such as a shape that follows the data, on the tape
        return False, f"The replay raised: {describe_failure(error)}"
