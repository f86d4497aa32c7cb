"""The run process: it owns the run folder, and trains or starts the ranks that do."""

from collections import deque
from functools import partial

from ...core.config.schema import Config
from ...core.protocol import events as ev
from ...core.protocol.history import Buckets
from ...core.runs.errors import RunError
from ...core.runs.folder import Claim
from ...core.runs.host import RunHost
from .launching import own_rank
from .process import Supervisor, exit_now, launch_driver
from .ranks import RankGroup
from .report import Report, exit_status

_UNPRINTED_LIMIT = 50_000  # events; a stalled terminal must not fill the memory


class _Observer:
    """Hears the host in its thread, and queues for a Report in the main thread."""

    def __init__(self, queues: bool) -> None:
        self.status = ev.StatusChanged("starting")
        self.has_trained = False
        self._queues, self._live = queues, False
        self._queue: deque[ev.Event] = deque()

    def __call__(self, events: list[ev.Event]) -> None:
        for event in events if self._live else ():
            self.has_trained |= isinstance(event, ev.Steps | Buckets)
            if isinstance(event, ev.StatusChanged):
                self.status = event
        self._live = True  # the first call brings the history
        if self._queues and len(self._queue) < _UNPRINTED_LIMIT:
            self._queue += events
        elif self._queues:
            self._queue += [event for event in events if isinstance(event, ev.StatusChanged)]

    def take(self) -> list[ev.Event]:
        return [self._queue.popleft() for _ in range(len(self._queue))]


def host_run(
    supervisor: Supervisor,
    claim: Claim,
    config: Config,
    overrides: tuple[str, ...],
    resume: bool,
    report: Report | None,
) -> int:
    """Train to the end, and return the exit status."""
    observer, limit = _Observer(queues=report is not None), config.journal.max_mb
    try:
        host = RunHost(claim, str(config.path), max_mb=limit, capture_prints=True, listener=observer)
    except OSError as error:
        raise RunError(f"cannot open {claim.folder}: {error.strerror}") from None
    host.on_command = supervisor.send
    if config.devices > 1 and own_rank() is None:
        supervisor.start(host, partial(RankGroup, host, config, overrides, resume))
    else:
        supervisor.start(host, partial(launch_driver, config, host, resume))

    abandoned = _wait(supervisor, host, observer, report)
    host.close()
    status = exit_status(observer.status)
    if report:
        report.show(observer.take())
        if report.state.totals.step != host.state.totals.step:  # the terminal stalled, and missed some
            report.state = host.state
        report.finish()
    if abandoned or (status and own_rank() is not None):
        exit_now(status)
    return status


def _wait(supervisor: Supervisor, host: RunHost, observer: _Observer, report: Report | None) -> bool:
    """True if the driver was left unfinished."""
    told = False
    while not supervisor.wait(0.05):
        if report:
            report.show(observer.take())
        if observer.status.status in ev.ENDED and supervisor.interrupts < 2:
            continue
        # Under torchrun, a signal reaches every rank; leaving on a command would strand the others.
        may_leave = supervisor.signalled or own_rank() is None
        if may_leave and not observer.has_trained and supervisor.start_up_ignores_stop:
            host.publish(ev.StatusChanged("stopped", "during start-up"))
            return True
        if supervisor.interrupts > 1:
            host.publish(ev.Message("interrupted twice: not waiting for a checkpoint", "warning"))
            return True
        if supervisor.interrupts and observer.has_trained and not told:
            host.publish(ev.Message("stopping after a checkpoint; Ctrl-C again to quit without one"))
            told = True
    return False
