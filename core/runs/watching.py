"""A machine's runs and GPUs, kept up to date by a thread, so that no slow disk or host holds up a screen."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from ..protocol.events import Gpu
from ..system.gpus import all_gpus
from .errors import RunError
from .listing import Lister, RunEntry

_REFRESH_SECONDS, _LONGEST_PAUSE = 1.0, 5.0
_CPU_SHARE = 0.04  # of a core; thousands of runs are listed less often


@dataclass(frozen=True)
class HostReport:
    host: str = ""  # empty for this machine
    state: Literal["connecting", "live", "slow", "down"] = "connecting"
    detail: str = ""  # why it is slow or down
    runs: tuple[RunEntry, ...] = ()  # the last that were heard of
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str = ""
    older: bool = False  # its cgtop reports no settings, validation or speed


class HostWatcher(Protocol):
    @property
    def report(self) -> HostReport: ...

    def close(self) -> None: ...


class LocalWatcher:
    def __init__(self, *, once: bool = False) -> None:
        """With `once`, there is one whole report; otherwise each part shows as soon as it is known."""
        self.report = HostReport()
        self._closed = threading.Event()
        threading.Thread(target=self._run, args=(once,), name="cgtop-list", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, once: bool) -> None:
        lister = Lister()
        if not once:
            self.report = self._listed(lister, thorough=False)
        while True:
            gpus, problem = all_gpus()
            begun = time.thread_time()
            self.report = replace(self.report, gpus=gpus, gpu_problem=problem)
            self.report = self._listed(lister, thorough=True)
            pause = min(max((time.thread_time() - begun) / _CPU_SHARE, _REFRESH_SECONDS), _LONGEST_PAUSE)
            if once or self._closed.wait(pause):
                return

    def _listed(self, lister: Lister, thorough: bool) -> HostReport:
        try:
            return replace(self.report, state="live", detail="", runs=tuple(lister.runs(thorough=thorough)))
        except (OSError, RunError) as error:
            return replace(self.report, state="down", detail=str(error), runs=())
