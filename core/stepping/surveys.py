"""Which of its loop's changing numbers a step depends on, and so for which calls one graph is right.

A survey runs the step once, without effect, on spies. A graph captured on that path through the step's
code is right for any later call on which all of the survey's questions have the same answers.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..doctor.explain import site_of_error
from ..doctor.forecast.sandbox import mute
from ..doctor.patches import Patches
from ..graphs.conditional import all_branches
from ..graphs.nesting import constants
from ..graphs.undo import Undo
from ..protocol.findings import Finding
from ..purity.places import Site, fenced
from ..purity.snapshot import Snapshot
from ..purity.subject import Subject
from .outcome import StepResult
from .overrides import overriding
from .spies import Formula, Question, Questions, Spy, unforeseeable

# A path earns a graph with this score. It gains 2 on each call that takes it and loses 1 on any other, so
# a branch that runs every third call or less often, as logging does, stays eager and keeps its effects.
PATIENCE = 6
MOST_PATHS = 3  # for one kind of call
_FEW_CALLS = 32  # graphs that last less than this did not pay for their diagnosis

_VALUE_FIX = (
    "Keep the number in a device tensor that is filled outside the step, or pass it in with the batch. "
    "Comparing it, and logging it as it is, are fine."
)


class Source(NamedTuple):
    """A number that the loop changes. `holder` gives the dict or list that it is in now."""

    label: str
    holder: Callable[[], Any]
    key: Hashable

    def get(self) -> Any:
        return self.holder()[self.key]


class Miss(NamedTuple):
    question: Question
    answer: Any


def _answer(formula: Formula) -> Any:
    try:
        return formula()
    except (ArithmeticError, LookupError, TypeError):
        return None


class Survey:
    def __init__(self, questions: list[Question], live: dict[tuple[int, int], Formula]) -> None:
        self.questions = questions
        self.live = live  # by deferred call and argument: numbers that are only passed on
        self.earned = not questions

    def miss(self) -> Miss | None:
        for question in self.questions:
            if (answer := _answer(question.formula)) != question.answer:
                return Miss(question, answer)
        return None


def take_survey(
    subject: Subject, call: Callable[[], StepResult], sources: Iterable[Source], trusted: tuple[str, ...]
) -> Survey:
    """The optimizers make no update in it: theirs is the one use of the lr that a graph follows."""
    questions, snapshot = Questions(trusted), Snapshot(subject)
    undo = Undo(replace(subject, optimizers=()).precious(snapshot.inventory))
    sources = [source for source in sources if isinstance(source.get(), int | float)]
    live = {}
    try:
        with ExitStack() as stack:
            for source in sources:
                holder, value = source.holder(), source.get()
                stack.callback(holder.__setitem__, source.key, value)
                holder[source.key] = Spy(value, source.get, source.label, questions)
            placed = [source.get() for source in sources]
            for optimizer in subject.optimizers:
                stack.enter_context(overriding(vars(optimizer), step=_no_update))
            mute(stack.enter_context(Patches()), lambda effect: None)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for context in (torch.compiler.set_stance("force_eager"), all_branches(), undo):
                stack.enter_context(context)
            outcome = fenced(call)
            for source, spy in zip(sources, placed, strict=True):
                if source.get() is not spy:
                    questions.append(Question(unforeseeable, False, source.label, Site(), True))
        result, *deferred = outcome.node.children or ()
        spies = list(constants(result))
        for index, arguments in enumerate(deferred):
            positional, named = arguments.children or ()
            spies += constants(named)
            for position, node in enumerate(positional.children or ()):
                passed: Any = node.keys
                if node.kind is Spy and _answer(passed.formula) is not None:
                    live[index, position] = passed.formula
                else:
                    spies += constants(node)
        for spy in spies:
            if type(spy) is Spy:
                spy.reveal()
    except Exception as error:  # some code would not take a spy, so any of the numbers may matter
        site = site_of_error(error, {})
        questions[:] = [Question(each.get, each.get(), each.label, site, True) for each in sources]
    finally:
        undo.restore()
        snapshot.restore()
    return Survey(questions, live)


def _no_update(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


class Paths:
    """The surveys of one step function, by kind of call, and which of them have earned a graph."""

    def __init__(self, start_over: Callable[[], None]) -> None:
        """`start_over` drops the graphs, whose paths will not come back."""
        self._start_over = start_over
        self._surveys: dict[Hashable, list[Survey]] = {}
        self._scores: dict[Hashable, dict[Hashable, int]] = {}
        self._patience, self._age = PATIENCE, 0
        self.missed: Question | None = None  # why the last call fitted no survey

    def clear(self) -> None:
        self._surveys, self._scores, self._age, self.missed = {}, {}, 0, None

    def choose(self, kind: Hashable, survey: Callable[[], Survey]) -> Survey | None:
        """The survey that holds for this call. None if the call has to run eagerly."""
        surveys, misses, self.missed = self._surveys.get(kind), [], None
        self._age += 1
        if surveys is None:
            surveys = self._surveys[kind] = [survey()]
        for each in surveys:
            if (miss := each.miss()) is None:
                if not each.earned or self._scores.get(kind):
                    score = self._score(kind, None if each.earned else each)
                    each.earned |= score >= PATIENCE
                return each if each.earned else None
            misses.append(miss)
        key = tuple((id(miss.question), miss.answer) for miss in misses)
        if self._score(kind, key) < self._patience or misses[-1].answer is None:
            self.missed = misses[-1].question
            return None
        if len(surveys) >= MOST_PATHS or misses[-1].question.whole:
            self._patience = self._patience * 2 if self._age < _FEW_CALLS else PATIENCE
            self._start_over()
            self.clear()
        self._surveys.setdefault(kind, []).append(new := survey())
        new.earned = True
        return new if new.miss() is None else None

    def _score(self, kind: Hashable, taken: Hashable) -> int:
        old = self._scores.get(kind, {})
        scores = self._scores[kind] = {key: score - 1 for key, score in old.items() if score > 1}
        if taken is not None:
            scores[taken] = old.get(taken, 0) + 2
        return scores.get(taken, 0)


def explained(question: Question) -> Finding:
    if question.formula is unforeseeable and not question.site.file:
        message = f"The step itself assigns `{question.label}`. While it does, it runs eagerly."
        return question.site.finding("frozen-hyperparameter", message, fix="Assign it outside the step.")
    if question.whole:
        message = (
            f"This line uses the value of `{question.label}`. While that changes, the step runs eagerly."
        )
        return question.site.finding("changed-outside", message, fix=_VALUE_FIX)
    message = f"This line tests `{question.label}`. Steps on which that seldom turns out so run eagerly."
    return question.site.finding("not-graphed", message)
