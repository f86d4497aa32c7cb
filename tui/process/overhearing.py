"""What a run process keeps of its own run's events, to print them and to raise alerts."""

from collections import deque

from ...core.protocol import events as ev
from ...core.protocol.history import Buckets
from ...core.protocol.state import Totals
from .alerts import RunAlerts

_UNPRINTED_LIMIT = 50_000  # events; a stalled terminal must not fill the memory


class Overhearer:
    """Hears the host in its thread, and queues for a RunPrinter in the main thread."""

    def __init__(self, queues: bool, alerts: RunAlerts | None, *, with_output: bool = True) -> None:
        self.alerts, self._with_output = alerts, with_output
        self.status = ev.StatusChanged("starting")
        self.has_trained = False
        self._queues, self._started = queues, False
        self._queue: deque[ev.Event] = deque()
        self._left_out = 0

    def __call__(self, events: list[ev.Event], totals: Totals) -> None:
        if self.alerts:
            self.alerts.hear(events)
        stalled = len(self._queue) > _UNPRINTED_LIMIT
        for event in events:
            if self._left_out and (not stalled or isinstance(event, ev.StatusChanged)):
                self._queue.append(ev.Message(f"{self._left_out:,} lines left out; `cgtop logs` has them"))
                self._left_out = 0
            if isinstance(event, ev.Steps | Buckets):
                self.has_trained |= self._started
                event = totals  # lines need no history, and folding one would take the engine's time
            elif isinstance(event, ev.StatusChanged) and self._started:
                self.status = event
                self._queue += [totals] if self._queues else []
            if not self._queues or (isinstance(event, ev.Output) and not self._with_output):
                continue
            if stalled and isinstance(event, ev.Output | ev.Timing | ev.Machine | Totals):
                self._left_out += isinstance(event, ev.Output)
            else:
                self._queue.append(event)
        self._started = True  # the first call brings the history

    def take(self) -> list[ev.Event]:
        return [self._queue.popleft() for _ in range(len(self._queue))]
