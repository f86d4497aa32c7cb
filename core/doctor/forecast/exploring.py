"""Finds the host values that a replay would freeze, by probing the step with their later values.

A value is a fault only if some probe shows that it changes the device's work.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...graphs.undo import storage_id, tensors_in
from ...protocol.findings import Finding
from ...purity.places import Site
from ...purity.variables import Contents, HostValues, RandomState, Variable
from . import extreme_draws
from .candidates import DISTANT, candidates
from .later_steps import AskedQuestions, Trend, plain, track, trend
from .probe import Prober, ProbeResult, State
from .statements import awaits_one_draw, only_counts, only_reports, readers
from .trace import Difference
from .wording import Suspect, When, Wording

# The search ends after this many probes, or ops, whichever is more. A step that will not capture gets less.
_BUDGET, _BLOCKED_BUDGET = (64, 30_000), (12, 10_000)
_NEXT_STEPS = 3  # always run one after the other
# Then the steps are run one by one: as many as this many ops allow, within these bounds.
_WALK_OPS, WALK_STEPS = 8_000, (12, 100)


class Exploration:
    def __init__(self, prober: Prober, base: ProbeResult) -> None:
        self.suspects: dict[Variable, Suspect] = {}
        self._prober, self._base = prober, base
        self._wording = Wording(prober, base)
        self._guilty: set[Variable] = set()
        self._implicated: set[Variable] = set()  # they lead to a change in a guilty one
        self._findings: dict[tuple[str, int, str], Finding] = {}
        self._blocked = any(found.severity == "error" for _, found in base.findings.values())
        probes, ops = _BLOCKED_BUDGET if self._blocked else _BUDGET
        self._budget = min(max(probes, ops // max(base.ops, 1)), 4 * probes)
        self._failures = 0
        self._searched: set[frozenset[Variable]] = set()

    def run(self) -> list[Finding]:
        self._meet(self._base, {}, steady=True)
        again = self._prober.run({}, self.suspects)
        self._locate(again)
        self._rebound()
        if (difference := self._differs(again)) is not None:
            # Kernels that vary from run to run reach the host through a read, which has its own finding.
            if not self._blocked:
                self._report([], again, difference, When(1))
        elif any(map(self._matters, self.suspects)):
            latest = self._next_steps()
            self._rare_draws(steady=True)
            self._later_steps()
            self._rare_draws(steady=False)
            if self._spent and not self._blocked and not self._guilty:
                self._add(self._wording.unfinished())
            self._walk(latest)
        for variable, suspect in self.suspects.items():
            if self._is_hyperparameter(variable):
                self._add(self._wording.hyperparameter(self._located(suspect)))
            elif variable not in self._guilty and variable not in self._implicated:
                self._add(self._wording.harmless(self._located(suspect)))
        return list(self._findings.values())

    @property
    def _spent(self) -> bool:
        return self._prober.probes >= self._budget or self._prober.spoiled

    def _add(self, findings: Iterable[Finding]) -> None:
        for found in findings:
            self._findings.setdefault((found.file, found.line, found.code), found)

    def _meet(self, outcome: ProbeResult, state: State, steady: bool) -> list[Variable]:
        new = [variable for variable in outcome.state if variable not in self.suspects]
        for variable in new:
            values = [self._prober.start[variable], outcome.state[variable]]
            self.suspects[variable] = Suspect(
                variable, values, state, steady, outcome.writes.get(variable), steady
            )
        self._guilty.update(filter(self._is_hyperparameter, new))
        return new

    def _is_hyperparameter(self, variable: Variable) -> bool:
        in_group = any(variable.holder is group for group in self._prober.groups)
        return in_group and isinstance(self._prober.start[variable], (float, tuple))

    def _locate(self, outcome: ProbeResult) -> None:
        for variable, site in outcome.writes.items():
            if variable in self.suspects:
                self.suspects[variable].site = self.suspects[variable].site or site

    def _located(self, suspect: Suspect) -> Suspect:
        """For a variable that changes only later: which line changes it, and which branch leads there."""
        if not suspect.located:
            alike = [one for one in self.suspects.values() if one.origin is suspect.origin]
            outcome = self._prober.run(suspect.origin, [one.variable for one in alike])
            self._locate(outcome)
            for one in alike:
                one.located = True
                if one.site in outcome.lines.log:
                    one.trigger = self._decision(outcome, outcome.lines.log.index(one.site))
        return suspect

    def _decision(self, outcome: ProbeResult, moment: int) -> Site | None:
        return self._base.lines.decision(outcome.lines, moment, lambda site: not only_reports(site))

    def _matters(self, variable: Variable) -> bool:
        """A tensor that the step stashes and never reads, as weight norm does, needs no more probes."""
        value = self._prober.start[variable]
        on_device = isinstance(value, Tensor) and not self._prober.placement.is_host(value)
        return variable not in self._guilty and (isinstance(variable, HostValues) or not on_device)

    def _rebound(self) -> None:
        for variable, suspect in self.suspects.items():
            if not isinstance(variable, (Contents, HostValues, RandomState)):
                old, new = ({storage_id(t) for t in tensors_in(value)} for value in suspect.values[:2])
                if (old - new) & self._base.trace.read:
                    self._guilty.add(variable)
                    self._add(self._wording.rebound(suspect))

    def _differs(self, outcome: ProbeResult) -> Difference | None:
        if outcome.error is not None or self._prober.spoiled:
            return None
        return self._base.trace.difference(outcome.trace)

    def _innocent(self, state: State) -> dict[Variable, Any]:
        return {variable: value for variable, value in state.items() if variable not in self._guilty}

    def _try(self, state: State, when: When, length: Any = None) -> ProbeResult:
        """Probe one state, and report whatever it shows."""
        outcome = self._prober.run(state, length=length)
        self._judge(state, outcome, when, length)
        return outcome

    def _judge(self, state: State, outcome: ProbeResult, when: When, length: Any = None) -> None:
        if outcome.error is not None:
            self._failures += 1
            self._add(self._wording.raised(outcome.error, when))
        for key, (site, found) in outcome.findings.items():
            if key not in self._base.findings:
                reports = only_reports(site, set(outcome.lines.log))
                self._add(
                    [self._wording.gated(found, when, harmless=reports and not when.within(_NEXT_STEPS))]
                )
        if (difference := self._differs(outcome)) is not None:
            self._blame(state, outcome, difference, when, length)

    def _blame(
        self, state: State, outcome: ProbeResult, difference: Difference, when: When, length: Any
    ) -> None:
        groups = self._groups(state)
        found = False
        for group in groups[: self._budget // 4] if len(groups) > 1 else ():
            own = length if any(isinstance(variable, Contents) for variable in group) else None
            alone = self._prober.run({variable: state[variable] for variable in group}, length=own)
            if (shown := self._differs(alone)) is not None:
                self._report(group, alone, shown, when, state)
                found = True
        if not found:
            self._report(list(state), outcome, difference, when, state)

    def _groups(self, variables: Iterable[Variable]) -> list[list[Variable]]:
        """A counter in each of 48 layers is one suspect: the same line writes them all."""
        groups = defaultdict(list)
        for variable in variables:
            site = self.suspects[variable].site
            groups[(site.place, variable.key) if site else variable].append(variable)
        return list(groups.values())

    def _report(
        self,
        group: list[Variable],
        outcome: ProbeResult,
        difference: Difference,
        when: When,
        state: State | None = None,
    ) -> None:
        self._guilty.update(group)
        decision = self._decision(outcome, difference.moment)
        suspect = self._located(self.suspects[group[0]]) if group else None
        self._implicated.update(suspect.origin if suspect else ())
        value = plain(state[group[0]]) if state and group else None
        self._add(self._wording.frozen(suspect, value, difference, decision, when))
        if suspect is not None and decision is None:
            self._add(
                self._wording.passed_on(suspect, outcome.lines.log[: difference.moment], difference.site)
            )

    def _next_steps(self) -> ProbeResult:
        """The first few steps all run before any is judged, so that a finding can list the values."""
        outcome = self._base
        state: State
        ahead: list[tuple[State, ProbeResult]] = []
        while len(ahead) < _NEXT_STEPS and outcome.error is None:
            state, outcome = outcome.state, self._prober.run(outcome.state)
            ahead.append((state, outcome))
            for variable, suspect in self.suspects.items():
                if suspect.steady and outcome.error is None:
                    suspect.values.append(outcome.state.get(variable, self._prober.start[variable]))
            self._meet(outcome, state, steady=False)
        for steps, (state, outcome) in enumerate(ahead, 1):
            if self._guilty.isdisjoint(state):
                self._judge(state, outcome, When(steps))
            elif state := self._innocent(state):
                self._try(state, When(steps))
        return outcome

    def _walk(self, outcome: ProbeResult) -> None:
        """Goes on step by step, which follows any logic at all, if not far."""
        least, most = WALK_STEPS
        last = min(max(_WALK_OPS // max(self._base.ops, 1), least), most)
        known, lines = len(self.suspects), set(self._base.lines.log)
        for steps in range(_NEXT_STEPS + 1, last + 1):
            if steps > least and (
                self._blocked or any(f.severity == "error" for f in self._findings.values())
            ):
                break  # the step will run eagerly in any case
            open_ = (one for one in self.suspects.values() if self._matters(one.variable))
            if outcome.error is not None or not any(self._is_used(one, lines) for one in open_):
                break
            state = self._innocent(outcome.state)
            self._meet(outcome := self._try(state, When(steps)), state, steady=False)
        if len(self.suspects) > known:
            self._budget += self._prober.probes
            self._later_steps()

    def _is_used(self, suspect: Suspect, lines: set[Site]) -> bool:
        """False for what is only counted up, appended to or printed."""
        if suspect.site is not None and only_reports(suspect.site, lines):
            return False
        if suspect.site is None or not only_counts(suspect.site):
            return True
        return any(site.place != suspect.site.place for site in readers(lines, suspect.variable.label))

    def _trend(self, variable: Variable) -> Trend | None:
        if variable is self._prober.luck_variable or isinstance(variable, RandomState):
            return None
        return trend(self.suspects[variable].values) if self._matters(variable) else None

    def _rare_draws(self, steady: bool) -> None:
        for variable, suspect in [pair for pair in self.suspects.items() if pair[1].steady == steady]:
            extremes: list[Any] = []
            if variable is self._prober.luck_variable:
                extremes = ["low", "high"]
            elif isinstance(variable, RandomState) and not isinstance(variable.holder, torch.Generator):
                extremes = extreme_draws.extreme_states(self._prober.start[variable])
            if not extremes:
                continue
            # The draw may matter only once a counter has passed some mark.
            later = self._state_at(list(self.suspects), DISTANT[-1], AskedQuestions())
            for others, extreme in product((suspect.origin, later) if later else (suspect.origin,), extremes):
                if variable not in self._guilty and not self._spent:
                    state = {variable: extreme} | self._innocent(others) | {variable: extreme}
                    self._try_and_follow(state, When(None, rare=True))
            if (
                variable not in self._guilty
                and (site := self._located(suspect).site)
                and awaits_one_draw(site)
            ):
                self._guilty.add(variable)
                self._add(self._wording.awaited(suspect, site))

    def _try_and_follow(self, state: State, when: When, length: Any = None) -> None:
        """If the step changes something new in this state, run the step after it too."""
        outcome = self._try(state, when, length)
        plain_state = {variable: plain(value) for variable, value in state.items()}
        if outcome.error is None and self._meet(outcome, plain_state, steady=False):
            self._try(self._innocent(outcome.state), When(None))

    def _later_steps(self) -> None:
        searched = self._searched
        while not self._spent:
            moving = [one for one in self.suspects if self._trend(one) is not None or self._growth(one)]
            # The clock keeps no pace with the counters. One value out of its range would hide the others.
            alone = [
                group
                for group in self._groups(moving)
                if self._failures or self._prober.clock.variable in group
            ]
            group = next((one for one in (moving, *alone) if one and frozenset(one) not in searched), None)
            if group is None:
                return
            searched.add(frozenset(group))
            self._search(group)

    def _growth(self, variable: Variable) -> int:
        values = self.suspects[variable].values
        grows = isinstance(variable, Contents) and variable not in self._guilty
        return len(values[1]) - len(values[0]) if grows else 0

    def _search(self, group: list[Variable]) -> None:
        """Ends at the first fault: the caller searches again without the guilty."""
        timed = all(self.suspects[variable].steady for variable in group)
        histories = [self.suspects[variable].values for variable in group]
        for steps, exact, questions in candidates(self._prober.snapshot.inventory, histories):
            state = self._state_at(group, steps, questions)
            state |= {one: self._prober.start[one] for one in group if one not in state}
            length = self._length(group, state, steps, questions)
            self._try_and_follow(state, When(steps if timed else None, exact=exact), length)
            if self._guilty.intersection(group) or self._spent:
                return

    def _state_at(self, group: list[Variable], steps: int, questions: AskedQuestions) -> dict[Variable, Any]:
        state = {}
        for variable in group:
            if (course := self._trend(variable)) is not None:
                with suppress(OverflowError):
                    state[variable] = _tracked(course, steps, questions)
        for value in state.values():
            if isinstance(value, Tensor):
                self._prober.placement.put_on_host(value)
        return state

    def _length(self, group: list[Variable], state: State, steps: int, questions: AskedQuestions) -> Any:
        """A `len` that knows how the group's containers grow."""
        growing = {
            id(one.holder): (len(self._prober.start[one]) - len(state[one]), growth)
            for one in group
            if (growth := self._growth(one)) and getattr(one.holder, "maxlen", None) is None
        }

        def length(thing: Any) -> int:
            if id(thing) not in growing:
                return len(thing)
            offset, growth = growing[id(thing)]
            now = len(thing) + (offset + growth * steps if growth > 0 else 0)
            return track(now, lambda later: max(now + growth * later, 0), questions)

        return length if growing else None


def _tracked(course: Trend, steps: int, questions: AskedQuestions) -> Any:
    return track(course(steps), lambda later: course(steps + later), questions)
