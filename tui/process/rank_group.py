"""Starting the ranks of `devices: N`."""

import logging
import os
import signal
import threading
import traceback
import uuid
from typing import TYPE_CHECKING

import msgspec

from ...core.config.schema import Config
from ...core.protocol import events as ev
from ...core.protocol.commands import Command
from ...core.runs.serving.host import RunHost
from ...core.runs.serving.rank_link import RankHub
from .. import signals
from .spawning import PARENT_RUN, own_command

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure


class RankGroup:
    """A Driver that is `config.devices` processes, started through torch.distributed.run."""

    abandoned = False

    def __init__(self, host: RunHost, config: Config, overrides: tuple[str, ...], resume: bool) -> None:
        from torch.distributed.run import parse_args

        # It warns that it cannot take signals off the main thread. The ranks' links do that job.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
        self._host = host
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # it would do the same, with a banner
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

        signals.hold()  # a rank inherits the mask, and keeps it until it has its handlers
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
            named = status.bad_config or status.failed_rank is not None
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
