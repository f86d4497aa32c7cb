"""Runs the same calls eagerly and by graphs, from one snapshot, and compares."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..doctor.verify import verify
from ..graphs.nesting import flatten
from ..purity.subject import Subject
from ..stepping.failure import describe_failure
from ..stepping.replay import StepArguments


def compare_ways(
    subject: Subject,
    calls: Sequence[StepArguments],
    eagerly: Callable[[StepArguments], Any],
    by_graphs: Callable[[StepArguments], Any],
    extra: Mapping[str, Tensor],
) -> tuple[bool, str]:
    """Whether they agree, and a message that says so. Nothing is left changed."""

    def losses(run: Callable[[StepArguments], Any]) -> list[Tensor]:
        firsts = (flatten(run(call.copied()))[0][:1] for call in calls)
        return [tensor.detach().flatten()[:1].clone() for first in firsts for tensor in first]

    try:
        return verify(subject, partial(losses, eagerly), partial(losses, by_graphs), extra)
    except RuntimeError as error:  # such as a shape that follows the data, on the tape
        return False, f"The replay raised: {describe_failure(error)}"
