"""The conversation with the run: events come in, commands go out, and each gets an answer on screen."""

from rich.style import Style

from ...core.protocol import events as ev
from ...core.protocol.commands import INTEREST_SECONDS, Action, Command, Interest
from ...core.protocol.state import Reset, Standing
from ...core.runs.feed import Feed
from ..text import describe
from .drawing.ink import GREEN, PLAIN, RED, YELLOW
from .view import Notice, View

_REPEAT = 0.5  # seconds within which a held key does not queue the same job again
_PATIENCE = 2.0  # seconds after which the run's word overrules what was asked
_LISTEN = 30.0  # seconds after a command in which the run's messages count as answers
_LEVELS = {"info": PLAIN, "warning": YELLOW, "error": RED}
_OPPOSITE = {"eager": "graph", "graph": "eager", "pause": "resume", "resume": "pause"}
_SENT: dict[Action, str] = {
    "eager": "Switching to eager mode",
    "graph": "Switching to {graph} mode",
    "pause": "Pausing",
    "resume": "Resuming",
    "recapture": "Reloading edits and recapturing",
    "checkpoint": "Writing a checkpoint",
    "verify": "Running the next batches both ways",
    "profile": "Profiling a few steps",
    "stop": "Stopping",
    "lr": "Setting the learning rate",
}


class Controls:
    def __init__(self, feed: Feed, view: View) -> None:
        self._feed, self._view = feed, view
        self._listening_until = 0.0
        self._complaint: Notice | None = None
        self._interest_due: dict[Interest, float] = {}

    def receive(self) -> None:
        # The link is read first: a feed says `ended` only once its last events can be polled.
        link = self._feed.link
        in_history = False
        for event in self._feed.poll():
            self._view.apply(event)
            in_history = isinstance(event, Reset) or (in_history and not isinstance(event, Standing))
            if isinstance(event, Standing):  # what was asked for before a reconnection may never be answered
                self._settle(event.mode.wanted)
                self._settle("pause" if event.status.status == "paused" else "resume")
            elif not in_history:
                self._answer(event)
        self._view.link = link
        # A run may refuse a job in words alone; its spinner must not turn for ever.
        if self._view.clock() > self._listening_until:
            self._answers("profile")

    def ask(self) -> None:
        """Pass the view's queries on to the journal."""
        outbox = self._view.closeups.outbox
        while outbox:
            self._feed.ask(outbox.pop(0))

    def show_interest(self, page: Interest) -> None:
        """Call it for as long as the page is open, to have its figures more often."""
        view = self._view
        if view.link.state == "live" and not view.over and view.clock() >= self._interest_due.get(page, 0):
            self._interest_due[page] = view.clock() + INTEREST_SECONDS / 2
            self._feed.send(Command(page))

    def toggle_mode(self) -> None:
        self._toggle("eager", self._view.state.mode.wanted == "eager", "graph")

    def toggle_pause(self) -> None:
        self._toggle("pause", self._view.state.status.status == "paused", "resume")

    def _toggle(self, on: Action, is_on: bool, off: Action) -> None:
        # Two quick presses cancel out, though the run has answered neither.
        awaited = self._view.awaited
        self.send(off if on in awaited or (is_on and off not in awaited) else on)

    def can_steer(self) -> bool:
        """If not, the user is told why."""
        view = self._view
        if view.over:
            view.say("The run has ended.", YELLOW)
        elif view.link.state == "read-only":
            view.say(f"Read-only: {view.link.detail}", YELLOW)
        return not view.over and view.link.state != "read-only"

    def send(self, action: Action, value: float | None = None) -> None:
        view = self._view
        repeated = value is None and view.clock() - view.awaited.get(action, -_REPEAT) < _REPEAT
        if repeated or not self.can_steer():
            return
        if not self._feed.send(Command(action, value)):
            view.say(f"Not sent: the link is {view.link.state}.", RED)
            return
        view.awaited.pop(_OPPOSITE.get(action, ""), None)
        view.awaited[action] = view.clock()
        self._listening_until = view.clock() + _LISTEN
        view.say(self._under_way(action))

    def _answer(self, event: ev.Event) -> None:
        view = self._view
        match event:
            case ev.ModeChanged():
                self._settle(event.wanted)
                if event.fallback and self._answers("recapture"):
                    self._report(f"Still running eagerly: {event.fallback}", YELLOW)
            case ev.StatusChanged(status="paused"):
                self._settle("pause")
            case ev.StatusChanged(status="running"):
                self._settle("resume")
            case ev.Captured() if self._answers("recapture"):
                self._report(describe(event, view.state.on_tape) or "", GREEN)
            case ev.Checkpointed() if self._answers("checkpoint"):
                self._report(describe(event) or "", GREEN)
            case ev.Profiled():
                self._answers("profile")
            case ev.Verified() if self._answers("verify"):
                view.verified_at = view.clock()
            case ev.Message() if view.clock() < self._listening_until:
                self._answers("lr")
                self._report(event.text, _LEVELS[event.level])
                if event.level != "info":
                    self._complaint = view.notice

    def _report(self, text: str, style: Style) -> None:
        """A complaint, such as an edit's syntax error, is not covered by the news that follows it."""
        if self._complaint is None or self._view.notice is not self._complaint:
            self._view.say(text, style)

    def _answers(self, action: Action) -> bool:
        view = self._view
        if view.notice and view.notice.text == self._under_way(action):
            view.hush()
        return view.awaited.pop(action, None) is not None

    def _under_way(self, action: Action) -> str:
        return _SENT[action].format(graph=self._view.mode_label("graph")) + "…"

    def _settle(self, action: Action) -> None:
        view, opposite = self._view, _OPPOSITE[action]
        self._answers(action)
        if view.clock() - view.awaited.get(opposite, view.clock()) > _PATIENCE:
            del view.awaited[opposite]
