"""All that a RunControl asks of a step."""

from collections.abc import Sequence
from typing import Protocol

from ..protocol.findings import Finding
from ..purity.subject import Subject
from ..stepping.optimizers import GraphedOptimizer
from ..stepping.peers import Peers


class SteeredStep(Protocol):
    subject: Subject
    peers: Peers
    verifying: bool  # set to have the next call verified first

    def hold(self, held: bool) -> None:
        """While it is held, calls run eagerly, with their Python, and the graphs are kept."""

    @property
    def optimizers(self) -> Sequence[GraphedOptimizer]: ...

    @property
    def findings(self) -> tuple[Finding, ...]: ...

    @property
    def fallback(self) -> str:
        """Why it runs eagerly even in graph mode, if it does."""

    def set_mode(self, wants_graph: bool) -> None: ...

    def recapture(self) -> bool:
        """True if it loaded an edit."""

    def release(self) -> None:
        """Free the graphs."""
