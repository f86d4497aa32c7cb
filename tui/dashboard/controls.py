"""The conversation with the run: events come in, commands go out, and each gets an answer on screen."""

from ...core.protocol import events as ev
from ...core.protocol.commands import Action, Command
from ...core.runs.feed import Feed
from ..text import describe
from .ink import GREEN, RED, YELLOW
from .view import View

_REPEAT = 0.5  # seconds within which a held key does not queue the same job again
_PATIENCE = 2.0  # seconds after which the run's word overrules what was asked
_OPPOSITE = {"eager": "graph", "graph": "eager", "pause": "resume", "resume": "pause"}
_SENT: dict[Action, str] = {
    "eager": "Switching to eager mode",
    "graph": "Switching to graph mode",
    "pause": "Pausing",
    "resume": "Resuming",
    "recapture": "Reloading edits and recapturing",
    "checkpoint": "Writing a checkpoint",
    "verify": "Running the next batches both ways",
    "profile": "Profiling a few steps",
    "stop": "Stopping",
}


class Controls:
    def __init__(self, feed: Feed, view: View) -> None:
        self._feed, self._view = feed, view

    def receive(self) -> None:
        # The link is read first: a feed says `ended` only once its last events can be polled.
        link = self._feed.link
        for event in self._feed.poll():
            self._view.apply(event)
            self._answer(event)
        self._view.link = link

    def toggle_mode(self) -> None:
        self._toggle("eager", self._view.state.mode.wanted == "eager", "graph")

    def toggle_pause(self) -> None:
        self._toggle("pause", self._view.state.status.status == "paused", "resume")

    def _toggle(self, on: Action, is_on: bool, off: Action) -> None:
        # Two quick presses cancel out, though the run has answered neither.
        awaited = self._view.awaited
        self.send(off if on in awaited or (is_on and off not in awaited) else on)

    def send(self, action: Action) -> bool:
        view = self._view
        if view.clock() - view.awaited.get(action, -_REPEAT) < _REPEAT:
            return True
        if view.over:
            view.say("The run has ended.", YELLOW)
        elif view.link.state == "read-only":
            view.say(f"Read-only: {view.link.detail}", YELLOW)
        elif not self._feed.send(Command(action)):
            view.say(f"Not sent: the link is {view.link.state}.", RED)
        else:
            view.awaited.pop(_OPPOSITE.get(action, ""), None)
            view.awaited[action] = view.clock()
            view.say(f"{_SENT[action]}…")
            return True
        return False

    def _answer(self, event: ev.Event) -> None:
        view = self._view
        if not view.awaited:
            return
        match event:
            case ev.ModeChanged():
                self._settle(event.wanted)
                if event.fallback and self._answers("recapture"):
                    view.say(f"Still running eagerly: {event.fallback}", YELLOW)
            case ev.StatusChanged(status="paused"):
                self._settle("pause")
            case ev.StatusChanged(status="running"):
                self._settle("resume")
            case ev.Captured() if self._answers("recapture"):
                view.say(describe(event) or "", GREEN)
            case ev.Checkpointed() if self._answers("checkpoint"):
                view.say(describe(event) or "", GREEN)
            case ev.Profiled():
                self._answers("profile")
            case ev.Verified() if self._answers("verify"):
                view.verified_at = view.clock()
            case ev.Message(level="warning" | "error"):
                view.say(event.text, RED if event.level == "error" else YELLOW)

    def _answers(self, action: Action) -> bool:
        return self._view.awaited.pop(action, None) is not None

    def _settle(self, action: Action) -> None:
        view, opposite = self._view, _OPPOSITE[action]
        self._answers(action)
        if view.clock() - view.awaited.get(opposite, view.clock()) > _PATIENCE:
            del view.awaited[opposite]
