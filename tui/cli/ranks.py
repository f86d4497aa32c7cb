"""Starting the ranks of `devices: N`, and being a rank that does not own the run."""

import logging
import os
import signal
import sys
import threading
import traceback
import uuid
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from ...core.config.schema import Config
from ...core.protocol import events as ev
from ...core.protocol.commands import Command
from ...core.runs.host import RunHost
from ...core.runs.rank_link import RankHub, RankSink
from ..text import plain
from .launching import PARENT_RUN, own_command
from .process import Supervisor, exit_now, launch_driver
from .report import exit_status

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure


class RankGroup:
    """A Driver that is `config.devices` processes, started through torch.distributed.run."""

    def __init__(self, host: RunHost, config: Config, overrides: tuple[str, ...], resume: bool) -> None:
        from torch.distributed.run import parse_args

        # It warns that it cannot take signals off the main thread. The ranks' links do that job.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
        self._host = host
        os.environ[PARENT_RUN] = str(host.folder)
        self._arguments = parse_args(
            [
                f"--nproc-per-node={config.devices}",
                *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
                f"--rdzv-id={uuid.uuid4()}",
                "--no-python",
                *own_command("run", str(config.path), *overrides, *(["--resume"] if resume else [])),
            ]
        )
        self._hub = RankHub(host)
        self._thread = threading.Thread(target=self._run, name="cgtop-ranks", daemon=True)

    def start(self) -> None:
        self._host.publish(ev.Phase("importing", f"starting {self._arguments.nproc_per_node} ranks"))
        self._thread.start()

    def send(self, command: Command) -> None:
        self._hub.send(command)

    def join(self, timeout: float | None = None) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.run import run

        failures: dict[int, ProcessFailure] = {}
        try:
            run(self._arguments)
        except ChildFailedError as error:
            failures = error.failures
        except Exception as error:
            self._hub.close()
            self._host.publish(ev.StatusChanged("failed", f"torchrun: {error}", traceback.format_exc()))
            return
        self._hub.close()
        self._host.publish(self._verdict({rank: each.exitcode for rank, each in failures.items()}))

    def _verdict(self, exit_codes: dict[int, int]) -> ev.StatusChanged:
        """One rank's end makes the others fail too: the first is the cause."""
        endings, lost = self._hub.endings, self._hub.lost
        failed = [(rank, status) for rank, status in endings if status.status == "failed"]
        if lost is None and not failed:  # a rank can die before it has joined
            lost = next((rank for rank in exit_codes if rank not in dict(endings)), None)
        if lost is not None:
            return ev.StatusChanged("failed", f"Rank {lost} {_how_it_ended(exit_codes.get(lost))}")
        if failed:
            rank, status = min(failed, key=lambda pair: pair[1].time)
            named = status.bad_config or status.cause.startswith("Rank ")
            return status if named else msgspec.structs.replace(status, cause=f"Rank {rank}: {status.cause}")
        return dict(endings).get(0) or ev.StatusChanged("failed", "Rank 0 ended without a status")


def _how_it_ended(exit_code: int | None) -> str:
    if exit_code is None:
        return "exited abruptly"
    if exit_code >= 0:
        return f"exited abruptly with status {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    hint = " (kill -9, or the out-of-memory killer)" if exit_code == -signal.SIGKILL else ""
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}{hint}"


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
            sink.publish(ev.StatusChanged("stopped", "during start-up"))
            break
    sink.flush()
    status = exit_status(sink.status)
    # Rank 0 may know only that a peer went away.
    if status == 1 and not link and not sink.status.cause.startswith("Rank "):
        print(plain(f"Rank {rank}: {sink.status.cause}"), file=sys.stderr)
    if status or not done:
        exit_now(status)
    sys.exit(0)
