"""The signals that steer a run. Imported before anything slow, so that they can be held back at once."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def hold() -> None:
    """In this thread, and in the threads and processes that it starts. One that comes meanwhile waits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextmanager
def held(*others: int) -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*SIGNALS, *others))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unwind_on_signals() -> None:
    """As on Ctrl-C, so that the processes and folders that a command made go too."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
