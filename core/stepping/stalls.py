"""Notices replays that stop finishing. NCCL's own watchdog ignores the collectives in a graph."""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from ..graphs._torch import current_stream_of
from ..graphs.driver import DriverError, cu
from ..protocol.driver import Publish
from ..protocol.events import Stalled

WARN_SECONDS = 30.0  # or a quarter of the timeout, if that is less
_POLL_SECONDS = 0.25

_looking = threading.Lock()


@cache
def _stop_looking_at_exit() -> None:
    """Python ends a daemon thread wherever it is, and inside torch that aborts the process."""
    atexit.register(_looking.acquire, timeout=1)


class StallWatch:
    """Wrap each replay in it. The training thread may be stuck in any wait, so another one keeps the time."""

    def __init__(
        self,
        device: torch.device,
        timeout: float | None,
        publish: Publish,
        position: Callable[[], int],
        give_up: Callable[[str], None],
    ) -> None:
        self._device, self._timeout = device, timeout
        self._publish, self._position, self._give_up = publish, position, give_up
        self._done = torch.Event(device) if device.type == "cuda" else None
        self._current_stream, self._handle = current_stream_of(device), -1
        self._launches, self._launching = 0, False
        self._idle = threading.Lock()  # held while a thread watches

    def __enter__(self) -> None:
        self._launching = True
        self._launches += 1
        if self._idle.acquire(False):
            _stop_looking_at_exit()
            with suppress(RuntimeError):  # Python is ending, and starts no more threads
                threading.Thread(target=self._watch, name="cgtop-stalls", daemon=True).start()

    def __exit__(self, kind: object, *_: Any) -> None:
        if self._done is not None and kind is None:
            if (handle := self._current_stream()) != self._handle:
                self._handle, self._stream = handle, torch.accelerator.current_stream(self._device.index)
            self._done.record(self._stream)
        self._launching = False

    def _watch(self) -> None:
        if self._done is not None:
            with _looking, suppress(DriverError):  # or a look would break a capture of the user's own
                cu().cuThreadExchangeStreamCaptureMode(
                    cu().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                )
        while True:
            seen = self._until_idle()
            self._idle.release()
            if seen is None or seen == self._launches or not self._idle.acquire(blocking=False):
                return

    def _until_idle(self) -> int | None:
        """Gives the number of launches that have finished; None after giving up."""
        timeout = self._timeout or float("inf")
        warning, poll = min(WARN_SECONDS, timeout / 4), min(_POLL_SECONDS, timeout / 16)
        seen, waited = -1, 0.0  # in polls, so that a suspended process does not count as stalled
        while True:
            time.sleep(poll)
            launches = self._launches
            if launches != seen or not self._busy():
                if waited >= warning:
                    self._publish(Stalled(self._position(), waited, self._timeout, over=True))
                if launches == seen:
                    return seen
                seen, waited = launches, 0.0
                continue
            waited, before = waited + poll, waited
            if before < warning <= waited:
                self._publish(Stalled(self._position(), waited, self._timeout))
            if waited >= timeout:
                self._give_up(
                    f"Stalled: no replay has finished for {timeout:g} s. A rank may have died or fallen "
                    "out of step, or a kernel hangs. If a step can take that long, raise `timeout`."
                )
                return None

    def _busy(self) -> bool:
        with _looking, suppress(RuntimeError):  # a lost device is for the training thread to report
            return self._launching or (self._done is not None and not self._done.query())
        return False
