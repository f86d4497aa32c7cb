"""Tells viewers of a run's findings and its mode, when those change."""

import sys
from collections.abc import Iterable

from ..protocol import events as ev
from ..protocol.driver import Publish
from ..protocol.findings import Finding, dearest_first, errors_first

_MEASURING_STEPS = 32  # the longest that a finding waits for its cost, so as to be told once and whole


class Announcer:
    def __init__(self, publish: Publish) -> None:
        self._publish = publish
        self._findings: tuple[Finding, ...] = ()
        self.due: int | None = None  # the step at which the findings that wait are to be published
        self._mode: tuple[object, ...] = ()
        self._printed: set[str] = set()

    def findings(self, step: int, overflow: Finding | None, found: Iterable[Finding], may_wait: bool) -> None:
        distinct = {} if overflow is None else {overflow: overflow}
        for each in dearest_first(found):
            distinct.setdefault(each.unmeasured, each)
        told = {each.unmeasured for each in self._findings}
        if may_wait and any(
            each.effect and each.seconds is None for each in distinct.values() if each not in told
        ):
            self.due = self.due or step + _MEASURING_STEPS
            return
        self.due = None
        if (findings := errors_first(distinct.values())) != self._findings:
            self._findings = findings
            self._publish(ev.Findings(step, findings))

    def mode(self, step: int, wants_graph: bool, fallbacks: list[str]) -> None:
        if (mode := (wants_graph, *fallbacks[:1])) != self._mode:
            self._mode = mode
            self._publish(ev.ModeChanged(step, "graph" if wants_graph else "eager", *fallbacks[:1]))

    def print_once(self, fallback: str) -> None:
        if fallback not in self._printed:
            self._printed.add(fallback)
            fix = next((each.fix for each in self._findings if each.fix and each.message in fallback), "")
            print(f"cgtop: running eagerly. {fallback}", *filter(None, [fix]), sep="\n  ", file=sys.stderr)
