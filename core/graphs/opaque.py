"""Host code of cgtop's own inside a step, which the doctor trusts and the CPU tape calls again as it is."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ._torch import dispatch_mode
from .tape import recording

_thread = threading.local()


def in_opaque() -> bool:
    return getattr(_thread, "inside", False)


def opaque(fn: Callable[[], object], uses: Sequence[Tensor] = ()) -> None:
    """Run `fn`. On CUDA it must be capturable, and on the tape it must bind all the tensors it uses.

    The tape does not run it now, so whoever watches the ops is told of `uses`.
    """
    if (recorder := recording()) is not None:
        recorder.add(fn)
        getattr(dispatch_mode(), "note_use", lambda tensors: None)(uses)
        return
    with own_ops():
        fn()


@contextmanager
def own_ops() -> Iterator[None]:
    """The ops inside are cgtop's. They are not judged, and may differ between a call and its capture."""
    outer, _thread.inside = in_opaque(), True
    try:
        yield
    finally:
        _thread.inside = outer
