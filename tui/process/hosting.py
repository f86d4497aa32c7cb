"""The run process: it owns the run folder, and trains or starts the ranks that do."""

from functools import partial

from ...core.config.resolved import resolved
from ...core.config.schema import Config
from ...core.protocol import events as ev
from ...core.runs.errors import RunError
from ...core.runs.folder import Claim
from ...core.runs.serving.host import RunHost
from ...core.runs.serving.recorder import Recorder
from ..printing.lines import exit_status
from ..printing.printer import RunPrinter
from . import invocation
from .alerts import RunAlerts
from .invocation import own_rank
from .overhearing import Overhearer
from .rank_group import RankGroup
from .supervisor import Supervisor, exit_now, launch_driver


def host_run(
    supervisor: Supervisor,
    claim: Claim,
    config: Config,
    overrides: tuple[str, ...],
    resume: bool,
    printer: RunPrinter | None,
    on_alert: str | None,
) -> int:
    """Train to the end, and return the exit status."""
    alerts = RunAlerts(on_alert, claim.folder) if on_alert else None
    observer, limit = Overhearer(printer is not None, alerts), config.journal.max_mb
    try:
        host = RunHost(claim, str(config.path), max_mb=limit, capture_prints=True, listener=observer)
    except OSError as error:
        raise RunError(f"cannot open {claim.folder}: {error.strerror}") from None
    recorder = Recorder(host, invocation.take(), str(config.path), resolved(config))
    host.on_command = supervisor.send
    if config.devices > 1 and own_rank() is None:
        supervisor.start(host, partial(RankGroup, host, config, overrides, resume))
    else:
        supervisor.start(host, partial(launch_driver, config, host, resume))

    abandoned = _wait(supervisor, host, observer, printer)
    recorder.finish()
    host.close()
    status = exit_status(observer.status)
    if printer:
        printer.show(observer.take())
        printer.finish()
    for report in alerts.finish() if alerts else ():
        if printer:
            printer.warn(report.text)
    if abandoned or supervisor.left_stuck or (status and own_rank() is not None):
        exit_now(status, alerts.command.sessions if alerts else ())
    return status


def _wait(supervisor: Supervisor, host: RunHost, observer: Overhearer, printer: RunPrinter | None) -> bool:
    """True if the driver was left unfinished."""
    told = False
    while not supervisor.wait(0.05):
        if printer:
            printer.show(observer.take())
        for report in observer.alerts.command.take_reports() if observer.alerts else ():
            host.publish(report)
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
