"""What the dashboard and the picker share: the terminal's own colours, and leaving it as it was found."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

from textual.app import App
from textual.binding import Binding
from textual.filter import LineFilter

from .drawing import ascii_only

_GRACE = 3.0  # seconds; a dead or stalled terminal can block an orderly exit for ever
_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

Result = TypeVar("Result")


def key(keys: str, action: str) -> Binding:
    """Priority bindings act in the order typed, even while a page is opening or closing."""
    return Binding(keys, action, priority=True)


class TerminalApp(App[Result], inherit_bindings=False):
    BINDINGS = [key("ctrl+z", "suspend_process")]  # noqa: RUF012
    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen { overflow: hidden hidden; }"

    def __init__(self) -> None:
        super().__init__(ansi_color=True)
        self.signal: int | None = None  # the one that ended the app
        self._fallback = [ascii_only.AsciiOnly()] if ascii_only.wanted() else []

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._fallback]

    def take_terminal(self) -> Result | None:
        """Run until the user leaves, the terminal hangs up or a signal says so."""
        # Without mouse reporting, the terminal's own selection copies paths and tracebacks.
        with _watching(self._leave):
            result = self.run(mouse=False)
        if self.return_code and self.signal is None:
            raise SystemExit(self.return_code)  # Textual has printed the traceback
        return result

    def on_mount(self) -> None:
        if not self.is_headless:
            self._follow_job_control()

    def _follow_job_control(self) -> None:
        """Textual takes every SIGCONT for the end of a Ctrl-Z. After a bare SIGSTOP it would start a second
        input thread, and remember raw mode as the state to restore."""
        on_stop, on_continue = signal.getsignal(signal.SIGTSTP), signal.getsignal(signal.SIGCONT)
        released = False

        def stop(number: int, frame: FrameType | None) -> None:
            nonlocal released
            released = True
            if callable(on_stop):
                on_stop(number, frame)

        def go_on(number: int, frame: FrameType | None) -> None:
            if released and callable(on_continue):
                on_continue(number, frame)
            else:
                self.call_later(self._retake_terminal)

        def repaint(_: object) -> None:
            nonlocal released
            released = False
            self.screen.refresh(layout=True)

        signal.signal(signal.SIGTSTP, stop)
        signal.signal(signal.SIGCONT, go_on)
        self.app_resume_signal.subscribe(self, repaint)

    def _retake_terminal(self) -> None:
        """A shell may have used it meanwhile."""
        if self.signal is None and os.isatty(0):
            with self.suspend():
                pass

    def _leave(self, number: int) -> None:
        self.signal = number
        self.call_later(self.exit)


@contextmanager
def _watching(leave: Callable[[int], None]) -> Iterator[None]:
    """Call `leave` on a signal or a hang-up, and end the process if that does not help."""
    wake, waker = os.pipe()
    done = threading.Event()

    def watch() -> None:
        poller = select.poll()
        poller.register(wake, select.POLLIN)
        if os.isatty(0):
            poller.register(0, select.POLLHUP)  # SIGHUP never comes under nohup, or to a disowned job
        number = os.read(wake, 1)[0] if wake in dict(poller.poll()) else signal.SIGHUP
        if done.is_set():
            return
        if not os.isatty(0):
            _drop_terminal()
        leave(number)
        if not done.wait(_GRACE):
            os._exit(128 + number)

    previous = {each: signal.signal(each, lambda n, _: os.write(waker, bytes([n]))) for each in _SIGNALS}
    watcher = threading.Thread(target=watch, name="cgtop-hangup", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
        done.set()
        os.write(waker, b"\0")
        watcher.join()
        os.close(wake)
        os.close(waker)


def _drop_terminal() -> None:
    """Writing to a terminal that has hung up raises; from here on, output goes nowhere."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, ValueError):
            os.dup2(nowhere, stream.fileno())  # type: ignore[union-attr]
    os.close(nowhere)
