"""Another machine's runs and GPUs, through one ssh connection that is made again whenever it is lost."""

import csv
import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ...protocol.events import Gpu
from ..errors import RunError
from ..listing import RunEntry, in_usual_order
from ..watching import HostReport
from .asking import ECHO, ECHOED, OlderHost, await_answer
from .connection import SshProcess, SshRoute

SLOW_SECONDS = 5.0  # a host says something every two
_GIVE_UP = 30.0  # seconds of silence, after which a new connection is tried
_OLDER_EVERY = 10.0  # seconds; each question to version 0.1.0 is a login
_LONGEST_PAUSE = 30.0
_LONGEST_LINE = 256 << 20
_NVIDIA_SMI = (
    "nvidia-smi --format=csv,noheader,nounits "
    "--query-gpu=index,name,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw"
)


class _Survey(msgspec.Struct):
    time: float
    changed: list[RunEntry]
    removed: list[str]
    gpus: tuple[Gpu, ...]
    gpu_problem: str


class RemoteWatcher:
    def __init__(self, route: SshRoute) -> None:
        self._route, self._report = route, HostReport(route.host)
        self._waiting_since: float | None = time.monotonic()
        self._closed = threading.Event()
        self._process: SshProcess | None = None
        self._thread = threading.Thread(target=self._keep_up, name="cgtop-host", daemon=True)
        self._thread.start()

    @property
    def report(self) -> HostReport:
        since, report = self._waiting_since, self._report
        if since and report.state != "down" and (silence := time.monotonic() - since) > SLOW_SECONDS:
            return replace(report, state="slow", detail=f"no answer for {silence:.0f} s")
        return report

    def close(self) -> None:
        self._closed.set()
        if process := self._process:
            process.interrupt()
        self._thread.join(0.1)

    def _keep_up(self) -> None:
        pause = 1.0
        while True:
            try:
                with suppress(OlderHost):
                    self._listen()
                self._poll_older()
            except (RunError, OSError) as error:
                pause = 1.0 if self._report.state == "live" else min(2 * pause, _LONGEST_PAUSE)
                self._report = replace(self._report, state="down", detail=str(error))
            self._route = replace(self._route, show=None)  # only the first connection may prompt
            if self._closed.wait(pause):
                return

    @contextmanager
    def _running(self, command: str) -> Iterator[SshProcess]:
        with SshProcess(self._route, command) as self._process:
            if self._closed.is_set():
                self._process.interrupt()
            yield self._process

    def _lines(self, process: SshProcess) -> Iterator[bytes]:
        pending, heard = bytearray(), time.monotonic()
        while (data := process.read()) != b"":
            if data:
                pending += data
                heard = time.monotonic()
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    yield from map(bytes, lines)
            if time.monotonic() - heard > _GIVE_UP or len(pending) > _LONGEST_LINE:
                raise RunError(f"no answer from {self._route.host} in {_GIVE_UP:.0f} s")

    def _decoded(self, line: bytes, kind: type) -> Any:
        try:
            return msgspec.convert(json.loads(line), kind, strict=False, dec_hook=lambda _, text: Path(text))
        except (ValueError, RecursionError) as error:
            raise RunError(f"the answer from {self._route.host} cannot be read: {error}") from None

    def _listen(self) -> None:
        """Ends only by raising."""
        host = self._route.host
        runs: dict[str, RunEntry] = {}
        with self._running(self._route.cgtop("answer", "--about", "runs")) as process:
            await_answer(process)
            for line in self._lines(process):
                survey = self._decoded(line, _Survey)
                behind = time.time() - survey.time  # clocks differ, and a live run must not look old
                behind = behind if abs(behind) > SLOW_SECONDS else 0
                for run in survey.changed:
                    runs[run.name] = replace(run, remote=host, updated=run.updated and run.updated + behind)
                for name in survey.removed:
                    runs.pop(name, None)
                listed = tuple(in_usual_order(sorted(runs.values(), key=lambda run: run.name)))
                self._waiting_since = time.monotonic()
                self._report = HostReport(host, "live", "", listed, survey.gpus, survey.gpu_problem)
            raise process.failure()

    def _poll_older(self) -> None:
        host, command = self._route.host, self._route.cgtop("ls", "--json")
        while True:
            with self._running(f"{ECHO} && {command} && {ECHO} && {_NVIDIA_SMI}") as process:
                process.skip_to(ECHOED)
                lines = list(self._lines(process))
                if ECHOED.strip() not in lines:
                    raise process.failure()
            end = lines.index(ECHOED.strip())
            runs = [self._decoded(line, RunEntry) for line in lines[:end] if line.startswith(b"{")]
            gpus = _gpus_of(lines[end + 1 :])
            listed = tuple(replace(run, remote=host) for run in runs)
            self._waiting_since = None
            self._report = HostReport(host, "live", "", listed, gpus, "" if gpus else "no GPU readings", True)
            self._route = replace(self._route, show=None)
            if self._closed.wait(_OLDER_EVERY):
                return
            self._waiting_since = time.monotonic()


def _gpus_of(lines: list[bytes]) -> tuple[Gpu, ...]:
    """From nvidia-smi, which counts memory in MiB and prints `[N/A]` for what it cannot read."""
    gpus = []
    for row in csv.reader((line.decode(errors="replace") for line in lines), skipinitialspace=True):
        if len(row) == 7 and row[0].isdecimal():
            load, used, total, temperature, power = map(_reading, row[2:])
            used, total = (None if each is None else int(each * 2**20) for each in (used, total))
            gpus.append(Gpu(int(row[0]), "", row[1], load, used, total, temperature, power))
    return tuple(gpus)


def _reading(text: str) -> float | None:
    return float(text) if text.replace(".", "", 1).isdecimal() else None
