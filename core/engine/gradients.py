"""The gradients that the last launch has left, for whoever samples their norms between two launches."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from ..stepping.following import active
from ..stepping.replay import Replay

MOST_BYTES = 64 << 20  # each graph keeps its own


class Gradients(NamedTuple):
    pairs: list[tuple[Tensor, Tensor]]  # each parameter with its gradient, of any float dtype
    scaled: bool  # they are still multiplied by their step's loss scale


class LastGradients:
    def __init__(self) -> None:
        self.wanted = True  # False: they outlive the step as `.grad`, and to hold one would unseal it
        self.latest: Gradients | None = None  # valid until the next launch. None: they were not kept
        self._noted: Gradients | None = None
        self._of_graphs: WeakKeyDictionary[Replay, dict[int, Gradients]] = WeakKeyDictionary()

    def forget(self) -> None:
        """Before a step's Python, which can then use their memory."""
        self.latest = self._noted = None

    def note(self, pairs: Iterable[tuple[Tensor, Tensor | None]], scaled: bool) -> None:
        if active.follower is not None or not self.wanted:
            return
        given = [(weight, grad) for weight, grad in pairs if grad is not None]
        plain = all(type(grad) is Tensor and not grad.is_sparse for _, grad in given)
        if plain and sum(grad.nbytes for _, grad in given) <= MOST_BYTES:
            self._noted = Gradients(given, scaled)

    def launched(self, replay: Replay | None, steps: int) -> None:
        """`replay` is the one-step graph of a sealed launch. If Python has run, it was for a capture."""
        noted, self._noted = self._noted, None
        if replay is None:
            self.latest = noted
            return
        known = self._of_graphs.setdefault(replay, {})
        if noted is not None:
            known[steps] = noted
        self.latest = known.get(steps)
