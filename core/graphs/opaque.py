"""Host code of cgtop's own inside a step, which the doctor trusts and the CPU tape calls again as it is."""

import threading
from collections.abc import Callable

from .tape import recording

_thread = threading.local()


def in_opaque() -> bool:
    return getattr(_thread, "inside", False)


def opaque(fn: Callable[[], object]) -> None:
    """Run `fn`. On CUDA it must be capturable, and on the tape it must bind all the tensors it uses."""
    if (recorder := recording()) is not None:
        recorder.add(fn)
        return
    outer, _thread.inside = in_opaque(), True
    try:
        fn()
    finally:
        _thread.inside = outer
