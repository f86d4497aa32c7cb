"""Being a rank that does not own the run."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

from ...core.config.schema import Config
from ...core.protocol import events as ev
from ...core.runs.serving.rank_link import RankSink
from ..printing.lines import exit_status
from ..text import plain
from .spawning import PARENT_RUN
from .supervisor import Supervisor, exit_now, launch_driver

_PARENT_GRACE = 3.0  # seconds for a run process, signalled too, to end all its ranks at once


class _StatusKeeper:
    """Remembers the status. With no link to a run process, it drops every event."""

    def __init__(self, link: RankSink | None) -> None:
        self.folder = link.folder if link else None
        self.status = ev.StatusChanged("starting")
        self._link = link

    def publish(self, event: ev.Event) -> None:
        if type(event) is ev.StatusChanged:
            self.status = event
        if self._link:
            self._link.publish(event)

    def flush(self) -> None:
        if self._link:
            self._link.flush()


def serve_as_rank(supervisor: Supervisor, rank: int, config: Config, resume: bool) -> NoReturn:
    if rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    parent = os.environ.pop(PARENT_RUN, None)
    try:
        link = RankSink(Path(parent), rank, supervisor.send, partial(exit_now, 1)) if parent else None
    except OSError:  # the run process has gone already
        exit_now(1)
    sink = _StatusKeeper(link)
    supervisor.start(sink, partial(launch_driver, config, sink, resume))
    while not (done := supervisor.wait(0.1)):
        if sink.status.status == "starting" and supervisor.start_up_ignores_stop and supervisor.signalled:
            # Leaving first would look like a failure to the other ranks.
            if link and (supervisor.wait(_PARENT_GRACE) or sink.status.status != "starting"):
                continue
            sink.publish(ev.StatusChanged("stopped", "during start-up"))
            break
    sink.flush()
    status = exit_status(sink.status)
    # Rank 0 may know only that a peer went away.
    if status == 1 and not link and sink.status.failed_rank is None:
        print(plain(f"Rank {rank}: {sink.status.cause}"), file=sys.stderr)
    if status or not done:
        exit_now(status)
    sys.exit(0)
