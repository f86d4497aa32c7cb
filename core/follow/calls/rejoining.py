"""Paths that part before the model, as in a batch's augmentation, and would each record all of it again."""

from collections.abc import Hashable

from torch import nn

from .recorder import NewCall
from .recording import RecordedCall

MOST_APPROACHES = 2  # to one module or weight, that each get a graph of their own with it
MOST_KNOWN = 4096


class Rejoining:
    """Says when to end a stretch, so that what follows starts a recording that all paths can share."""

    def __init__(self) -> None:
        self._approaches: dict[Hashable, list[RecordedCall]] = {}
        self._answers: dict[tuple[Hashable, RecordedCall], bool] = {}

    def before_call(self, last: RecordedCall, new: NewCall) -> bool:
        weight = next((each for each in new.tensors if type(each) is nn.Parameter), None)
        return weight is not None and self.before(last, (new.func, id(weight), new.context))

    def before(self, last: RecordedCall, what: Hashable) -> bool:
        if not last.depth:
            return False
        if (answer := self._answers.get((what, last))) is None:
            if len(self._answers) >= MOST_KNOWN:
                self._answers.clear()
            answer = self._answers[what, last] = self._decide(last, what)
        return answer

    def _decide(self, last: RecordedCall, what: Hashable) -> bool:
        """Not after a weight: the model has begun, and a cut would split its backward too."""
        if last.has_met_weights:
            return False
        approaches = self._approaches.setdefault(what, [])
        if last not in approaches and len(approaches) < MOST_APPROACHES:
            approaches.append(last)
        return last not in approaches
