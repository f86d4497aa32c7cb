"""What every process that trains has in common: a slow start, signals, and a clean exit."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from typing import NoReturn

from ...core.config.errors import ConfigError
from ...core.config.schema import Config
from ...core.protocol import events as ev
from ...core.protocol.commands import Command
from ...core.protocol.driver import Driver, Sink
from .. import signals
from .workers import shelter_workers

_ONE_INTERRUPT = 0.04  # seconds; `timeout` signals its child and then the whole group
_START_UP_GRACE = 1.0  # seconds for a driver that has not trained yet to obey `stop`


def launch_driver(config: Config, sink: Sink, resume: bool) -> Driver:
    from ...core.launch.from_config import launch

    return launch(config, sink, resume=resume)


class Supervisor:
    """Imports torch and runs the driver away from the main thread, which stays free to print and to quit."""

    def __init__(self) -> None:
        self.signalled = False
        self.interrupts = 0
        self._interrupted = float("-inf")
        self._stop_asked: float | None = None
        self._driver: Driver | None = None
        self._waiting: deque[Command] = deque()
        self._done = threading.Event()

    def take_signals(self) -> None:
        for number in signals.SIGNALS:
            signal.signal(number, self._on_signal)
        signals.release()
        shelter_workers()
        atexit.register(_ignore_signals)

    def start(self, sink: Sink, make_driver: Callable[[], Driver]) -> None:
        sink.publish(ev.Phase("importing", "torch"))
        threading.Thread(target=self._run, args=(sink, make_driver), name="cgtop-launch", daemon=True).start()

    def send(self, command: Command) -> None:
        """From any thread, or a signal handler."""
        if command.action == "stop" and self._stop_asked is None:
            self._stop_asked = time.monotonic()
        self._waiting.append(command)
        self._deliver()

    def wait(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    @property
    def left_stuck(self) -> bool:
        return self._driver is not None and self._driver.abandoned

    @property
    def start_up_ignores_stop(self) -> bool:
        """Asked only before the first step, when there is nothing to save."""
        if self._stop_asked is None:
            return False
        return self._driver is None or time.monotonic() - self._stop_asked > _START_UP_GRACE

    def _deliver(self) -> None:
        with suppress(IndexError):
            while self._driver:
                self._driver.send(self._waiting.popleft())

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGUSR1:
            self.send(Command("checkpoint"))
        elif number != signal.SIGHUP:
            self.signalled = True
            if number == signal.SIGINT and time.monotonic() - self._interrupted > _ONE_INTERRUPT:
                self._interrupted = time.monotonic()
                self.interrupts += 1
            self.send(Command("stop"))

    def _run(self, sink: Sink, make_driver: Callable[[], Driver]) -> None:
        try:
            driver = make_driver()
            driver.start()
            self._driver = driver
            self._deliver()
            driver.join()
        except ConfigError as error:
            sink.publish(ev.StatusChanged("failed", str(error), bad_config=True))
        except BaseException as error:  # a broken torch install, for one
            cause = f"cannot start training: {type(error).__name__}: {error}"
            sink.publish(ev.StatusChanged("failed", cause, traceback.format_exc()))
        finally:
            self._done.set()


def _ignore_signals() -> None:
    """Python drops its handlers before it unloads torch, and a late signal would falsify the exit status."""
    for number in signals.SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def exit_now(status: int, spared: Container[int] = ()) -> NoReturn:
    """Leave while a thread may be inside an import or a collective.

    Every descendant ends too, but for those in the `spared` sessions.
    """
    import psutil

    with suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                if os.getsid(child.pid) not in spared:
                    child.kill()
    with suppress(OSError, ValueError):
        sys.stderr.flush()
    os._exit(status)
