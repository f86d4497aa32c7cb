"""The runs on screen, and how the user has chosen to read their charts."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar, get_args

from ...core.protocol import events as ev
from ...core.protocol.excerpts import Query
from ...core.protocol.history import Series
from ...core.runs.feed import Feed
from ..text import count, one_line
from .controls import Controls
from .drawing.ink import YELLOW
from .drawing.plot import Smoothing, TimeScale, Window
from .prompt import Prompt
from .reading.closeups import StepClock
from .reading.seeking import Found, Search, Target, seek
from .reading.values import Metric, Readout, last_report, validation_series
from .reading.viewport import Viewport
from .view import View

SETTINGS = ("loss_scale", "lr", "skipped")  # exact values, not noisy measurements
_LOOK_BACK = 127  # steps before the cursor, for a metric that is logged now and then
_CLOCK_EVERY = 2.0  # seconds between two readings of a live run's times

Choice = TypeVar("Choice")


class Board:
    def __init__(self, feeds: Sequence[Feed], clock: Callable[[], float]) -> None:
        self.views = [View(feed.link, clock) for feed in feeds]
        self._controls = [Controls(feed, view) for feed, view in zip(feeds, self.views, strict=True)]
        self.selected = 0  # the run that the keys steer
        self.alone = len(feeds) == 1  # whether only that run is shown
        self.viewport = Viewport()
        self.log_axes: dict[Metric, bool] = {}  # once chosen
        self.smoothing: Smoothing = "light"
        self.by_time = False
        self.target: Target = "spike"
        self.prompt: Prompt | None = None
        self._metric = Metric("loss")
        self._clocks: dict[View, StepClock] = {}  # of every run shown, or empty while the axis is steps
        self._clocks_asked: tuple[object, float] = None, 0.0
        self._jumps: deque[bool] = deque()  # whether each goes forward
        self._search: tuple[Search, Query | None] | None = None

    @property
    def view(self) -> View:
        return self.views[self.selected]

    @property
    def controls(self) -> Controls:
        return self._controls[self.selected]

    @property
    def shown(self) -> list[View]:
        return [self.view] if self.alone else self.views

    @property
    def waiting(self) -> bool:
        """Whether a journal's answer is on its way."""
        return any(view.closeups.waiting for view in self.views)

    def receive(self, only_selected: bool = False) -> None:
        for controls in [self.controls] if only_selected else self._controls:
            controls.receive()
        self.measure()
        self._go_on_seeking()

    def ask_for_detail(self) -> None:
        viewport, clock_due = self.viewport, self.by_time and self._clocks_are_due()
        for view in self.shown:
            history, closeups = view.state.history.series(), view.closeups
            first, last = self._steps_shown(view)
            # The latest steps of a run that goes on would be old by the time that they were read.
            if viewport.span and (viewport.end or view.over or view.state.status.status == "paused"):
                closeups.want("window", history, first, last)
            if cursor := self.cursor(view):
                closeups.want("cursor", history, max(cursor - _LOOK_BACK, 1), cursor)
            if self.by_time and not closeups.awaits("clock") and (clock_due or view not in self._clocks):
                # The width means nothing to a clock, but makes it a new query once the run has gone on.
                closeups.ask(Query("clock", first, last, width=max(history.last, 1)))
        for controls in self._controls:
            controls.ask()

    def select(self, index: int) -> None:
        if index < len(self.views):
            before, viewport = self._clocks.get(self.view), self.viewport
            self.selected, self._search = index, None
            self._jumps.clear()
            if before and (after := self._clocks.get(self.view)):  # the same times are other steps
                first, last, cursor = (
                    after.step_at(float(before.seconds_at(step)))
                    for step in (*viewport.shown, viewport.cursor or 0)
                )
                viewport.span = viewport.span and max(last - first + 1, 2)
                viewport.end, viewport.cursor = viewport.end and last, viewport.cursor and cursor
            self.measure()

    @property
    def metrics(self) -> list[Metric]:
        """What can be charted, loss first."""
        states = [view.state for view in self.shown]
        stepped = [Metric(name) for state in states for name in state.history.series().names]
        latest = [each for state in states for each in state.validations[-8:]]  # loaders may take turns
        validated = [Metric(name, not self.alone) for each in latest for name in each.metrics]
        metrics = dict.fromkeys([*stepped, *validated])
        return sorted(metrics, key=lambda each: (each.name != "loss", each.name in ev.STEP_COLUMNS))

    @property
    def metric(self) -> Metric:
        """The one in the large chart."""
        metrics = self.metrics
        choices = (self._metric, Metric(self._metric.name), *metrics)
        return next((each for each in choices if each in metrics), self._metric)

    @metric.setter
    def metric(self, metric: Metric) -> None:
        self._metric = metric

    def next_metric(self, by: int) -> None:
        if metrics := self.metrics:
            self._metric = metrics[(metrics.index(self.metric) + by) % len(metrics)]

    def next_smoothing(self) -> None:
        self.smoothing = _after(self.smoothing, get_args(Smoothing))

    def next_target(self) -> None:
        self.target = _after(self.target, get_args(Target))

    def history(self, view: View, metric: Metric) -> Series:
        state = view.state
        return (
            validation_series(state.validations, metric.name) if metric.validated else state.history.series()
        )

    def window(self, view: View, metric: Metric) -> Window:
        (first, last), history = self._steps_shown(view), self.history(view, metric)
        series = (
            history.between(first, last) if metric.validated else view.closeups.finest(history, first, last)
        )
        clock = self._clocks.get(view)
        return Window(
            first, last, series, TimeScale(clock.seconds_at, *self._seconds_shown()) if clock else None
        )

    def cursor(self, view: View) -> int | None:
        """The step of `view` that the cursor is on."""
        cursor = self.viewport.cursor
        if cursor and view in self._clocks and view is not self.view:
            return self._clocks[view].step_at(float(self._clocks[self.view].seconds_at(cursor)))
        return cursor

    def readout(self, view: View, metric: Metric) -> Readout | None:
        """The report at the cursor, or the last one before it."""
        cursor, history = self.cursor(view), self.history(view, metric)
        if not (cursor := min(cursor or 0, view.state.totals.step)):
            return None
        starts = () if metric.validated else (cursor, cursor - _LOOK_BACK, self._steps_shown(view)[0])
        for start in starts:
            if report := last_report(view.closeups.finest(history, max(start, 1), cursor), metric.name):
                return report
        return last_report(history.between(0, cursor), metric.name)

    def jump(self, forward: bool) -> None:
        self._jumps.append(forward)
        self._go_on_seeking()

    def measure(self) -> None:
        """Tell the viewport what steps there are. With time as the axis, it counts the selected run's."""
        histories = {view: view.state.history.series() for view in self.shown}
        histories = {view: history for view, history in histories.items() if len(history)}
        self._clocks = {}
        if self.by_time and self.view in histories:
            clocks = {view: clock for view in histories if (clock := view.closeups.clock(view.state.totals))}
            self._clocks = clocks if len(clocks) == len(histories) else {}
            self.by_time = not [view for view in histories if view.closeups.drop_refusal("clock")]
        lasts = [history.last for history in histories.values()]
        if self._clocks:
            longest = max(float(self._clocks[view].seconds_at(each.last)) for view, each in histories.items())
            lasts = [histories[self.view].last, self._clocks[self.view].step_at(longest)]
        first = min((int(history.records["first"][0]) for history in histories.values()), default=1)
        viewport = self.viewport
        viewport.whole = first, max(lasts, default=first)
        viewport.cursor = viewport.cursor and min(max(viewport.cursor, first), viewport.whole[1])

    def _seconds_shown(self) -> tuple[float, float]:
        first, last = self.viewport.shown
        start, end = self._clocks[self.view].seconds_at([first if first > 1 else 0, last]).tolist()
        return start, end

    def _steps_shown(self, view: View) -> tuple[int, int]:
        if view is self.view or view not in self._clocks:
            return self.viewport.shown
        first, last = map(self._clocks[view].step_at, self._seconds_shown())
        return first, last

    def _clocks_are_due(self) -> bool:
        now, chosen = self.view.clock(), (self.viewport.span, self.viewport.end, self.selected)
        if due := chosen != self._clocks_asked[0] or now - self._clocks_asked[1] > _CLOCK_EVERY:
            self._clocks_asked = chosen, now
        return due

    def _go_on_seeking(self) -> None:
        while self._jumps:
            search, query = self._search or (self._begin_search(self._jumps[0]), None)
            self._search = search, query
            answer = self.view.closeups.answer(query) if query else None
            if query and answer is None:
                return
            try:
                self._search = search, next(search) if answer is None else search.send(answer)
            except StopIteration as done:
                self._search = None
                self._arrive(done.value, self._jumps.popleft())

    def _sought(self) -> Metric:
        metric = self.metric
        return Metric("loss") if self.target == "skip" or metric.name in SETTINGS else metric

    def _begin_search(self, forward: bool) -> Search:
        view, metric, (first, last) = self.view, self._sought(), self.viewport.shown
        start = self.viewport.cursor or (first - 1 if forward else last + 1)
        if self.target == "capture":
            steps = [step + 1 for step in view.state.capture_steps]
            beyond = [Found(step, step) for step in steps if (step > start if forward else step < start)]
            return (min if forward else max)(beyond, default=None)
        shown = self.window(view, metric).series if self.viewport.span else Series.empty()
        history = self.history(view, metric)
        return (yield from seek(self.target, metric.name, history, shown, start, forward))

    def _arrive(self, found: Found | None, forward: bool) -> None:
        what = self.target + (
            f" of {one_line(self._sought().name)}" if self.target in ("spike", "NaN") else ""
        )
        if found is None:
            self.view.say(f"No {'later' if forward else 'earlier'} {what}. Press f to find something else.")
            return
        self.view.hush()
        self.viewport.go_to(found.first)
        if found.first != found.last:
            why = self.view.closeups.problem or "the journal kept no single steps there (journal.max_mb)"
            self.view.say(f"A {what} in steps {count(found.first)} to {count(found.last)}: {why}.", YELLOW)


def _after(choice: Choice, choices: Sequence[Choice]) -> Choice:
    return choices[(choices.index(choice) + 1) % len(choices)]
