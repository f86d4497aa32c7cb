"""The main program of a worker's process: it answers the schedule's requests, on the main thread."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from ..config.errors import ConfigError
from ..config.schema import Config
from ..control.devices import choose_device
from ..control.setup import setup_event
from ..doctor.explain import first_cause
from ..stepping.failure import describe_failure
from .endless import without_end
from .engine_row import EngineRow
from .plain_rows import PlainRows
from .results import CannotRun, Card, Prepared, RowTotals
from .rows import ROWS


class Worker:
    def open(self, name: str, config: Config) -> Card:
        try:
            self._device = device = choose_device(config.device)
        except ValueError as error:
            raise ConfigError(config.place("device"), str(error)) from None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.synchronize(device)  # makes the context
        elif ROWS[name].needs_cuda:
            raise CannotRun("needs a CUDA device")
        self._rows = (EngineRow if ROWS[name].engine else PlainRows)(name, without_end(config), device)
        card = setup_event(device, config.precision, [], None).device_name
        return Card(str(device), card, str(torch.__version__))

    def prepare(self) -> Prepared:
        return self._rows.prepare()

    def time(self, row: str, settle: float, seconds: float) -> float:
        return self._rows.time(row, settle, seconds)

    def totals(self) -> RowTotals:
        peak = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None
        return replace(self._rows.totals(), peak_memory=peak)

    def kernels(self, rows: list[str]) -> dict[str, float]:
        return self._rows.kernels(rows)


def serve(connection: Connection) -> None:
    worker = Worker()
    with suppress(EOFError, OSError):
        while True:
            method, args = connection.recv()
            try:
                result = getattr(worker, method)(*args)
            except (CannotRun, ConfigError) as error:
                result = error
            except Exception as error:
                result = CannotRun(describe_failure(first_cause(error)))
            connection.send(result)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    os.killpg(os.getpid(), signal.SIGKILL)  # the schedule is gone; take the loader's processes along
