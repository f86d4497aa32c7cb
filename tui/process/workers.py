"""Keeps a run's worker processes alive through a signal to the whole group or job.

The last checkpoint may need one more batch. torch gives each loader worker a SIGTERM handler that dies,
whatever was set before, so a worker has the signals blocked from birth, and one thread takes them.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import cache, partial

from ...core.config._processes import (
    call_in_forked,
    call_in_spawned,
    start_children_within,
    terminate_children_with,
)
from .. import signals

_ORPHAN_CHECK = 1.0  # seconds
# A parent's SIGTERM would merge with one from outside that is still pending. A real-time signal cannot.
_TERMINATE = signal.SIGRTMIN + 1


@cache
def shelter_workers() -> None:
    """From now on, for whatever multiprocessing starts, by any method."""
    start_children_within(partial(signals.held, _TERMINATE))
    terminate_children_with(_TERMINATE)
    call_in_forked(_listen)
    call_in_spawned(_listen)
    os.register_at_fork(after_in_child=_drop_handlers)


def _drop_handlers() -> None:
    """The run's handlers would command a driver that a fork has no thread of."""
    for number in signals.SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)


def _listen() -> None:
    _listen_once(os.getpid())


@cache
def _listen_once(pid: int) -> None:
    signals.hold()
    shelter_workers()  # it may have workers of its own
    # A program that a dataset starts inherits the mask, and would never see the SIGTERM.
    subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]
    threading.Thread(target=_obey_only_the_parent, name="cgtop-signals", daemon=True).start()


def _obey_only_the_parent() -> None:
    # While a spawned worker unpickles its data it knows no parent, and the signals wait.
    while (parent := multiprocessing.parent_process()) is None:
        time.sleep(0.05)
    # torch's own check for an orphan looks at the fork server, which lives as long as its workers do.
    while parent.is_alive():
        heard = signal.sigtimedwait((*signals.SIGNALS, _TERMINATE), _ORPHAN_CHECK)
        if heard and heard.si_signo in (signal.SIGTERM, _TERMINATE) and heard.si_pid == parent.pid:
            _terminate()
    os._exit(1)


def _terminate() -> None:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info and worker_info():
        os._exit(0)  # as torch's handler does: the loader takes any other end for a crash
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)
    signals.hold()  # still alive: it has a handler of its own
