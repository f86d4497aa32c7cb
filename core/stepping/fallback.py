"""What is known against one step function, and whether that keeps it from being replayed."""

from collections.abc import Callable, Iterable

from ..protocol.findings import Finding, errors_first


class Fallback:
    """Calls `changed` when `findings` or `cause` has."""

    def __init__(self, force: bool, changed: Callable[[], None]) -> None:
        self._force, self._changed = force, changed
        self._by_place: dict[tuple[object, ...], Finding] = {}
        self._hard: Finding | None = None
        self.findings: tuple[Finding, ...] = ()
        self.cause: Finding | None = None  # the error that makes the step run eagerly

    def add(self, findings: Iterable[Finding], *, hard: bool = False) -> None:
        """`hard` errors are those that `graph.force` cannot override, such as a capture that did fail."""
        for each in findings:
            where = (each.file, each.line, each.op) if each.line else each.message
            self._by_place.setdefault((each.code, where), each)
            if hard and each.severity == "error":
                self._hard = self._hard or each
        known = errors_first(self._by_place.values())
        errors = [] if self._force else [each for each in known if each.severity == "error"]
        cause = errors[0] if errors else self._hard
        if (known, cause) != (self.findings, self.cause):
            self.findings, self.cause = known, cause
            self._changed()

    def start_over(self, standing: Iterable[Finding]) -> None:
        """Forget all but `standing`."""
        self._by_place, self._hard = {}, None
        self.add(standing, hard=True)
