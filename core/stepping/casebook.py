"""What is known against one step function, and whether that keeps it from being replayed."""

from collections.abc import Callable, Iterable

from ..protocol.events import Event, Findings, ModeChanged
from ..protocol.findings import Finding, errors_first

Publish = Callable[[Event], None]


class Casebook:
    """Holds the findings and the wanted mode, and publishes each change to them."""

    def __init__(self, publish: Publish, position: Callable[[], int], wants_graph: bool, force: bool) -> None:
        self._publish, self._position, self._force = publish, position, force
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._hard: Finding | None = None
        self._shown: tuple[object, ...] = ()
        self._shown_mode: tuple[object, ...] = ()
        self.wants_graph = wants_graph
        self.blocker: Finding | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return errors_first(self._findings.values())

    def add(self, findings: Iterable[Finding], *, hard: bool = False) -> None:
        """`hard` errors are those that `graph.force` cannot override, such as a capture that did fail."""
        for each in findings:
            where = (each.file, each.line, each.op) if each.line else each.message
            self._findings.setdefault((each.code, where), each)
            if hard and each.severity == "error":
                self._hard = self._hard or each
        self.announce()

    def clear(self) -> None:
        """Forget all; the next announcement says what is left."""
        self._findings, self._hard, self.blocker = {}, None, None

    def announce(self) -> None:
        findings = self.findings
        errors = [] if self._force else [each for each in findings if each.severity == "error"]
        self.blocker = errors[0] if errors else self._hard
        if findings != self._shown:
            self._shown = findings
            self._publish(Findings(self._position(), findings))
        why = self.blocker if self.wants_graph else None
        fallback = "" if why is None else why.headline
        if (self.wants_graph, fallback) != self._shown_mode:
            self._shown_mode = (self.wants_graph, fallback)
            self._publish(ModeChanged(self._position(), "graph" if self.wants_graph else "eager", fallback))
