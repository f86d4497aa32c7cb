"""Calls of a step function whose Python runs: on which stream, on which thread, and under what follower."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..graphs.backend import Backend
from ..stepping.memory import backward_on_this_thread
from ..stepping.optimizer_set import OptimizerSet
from .followed_step import FollowedStep

_NOTHING = nullcontext()


class PythonCalls:
    """`parallel` is for DDP and FSDP. Their autograd nodes outlive a call, as any may that is `forced`, and
    so must be made on the stream that sealing uses."""

    def __init__(
        self, fn: Callable[..., Any], optimizers: OptimizerSet, backend: Backend, parallel: bool, forced: bool
    ) -> None:
        self._fn, self._attached, self._backend = fn, optimizers.call_attached, backend
        self._has_lasting_nodes = parallel or forced
        self._backward_thread = nullcontext if parallel else backward_on_this_thread

    def for_sealing(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._backend.on_own_stream(), self._backward_thread():
            return self._attached(self._fn, args, kwargs)

    def eagerly(self, args: Sequence[Any], kwargs: dict[str, Any], plainly: bool = False) -> Any:
        """`plainly` leaves backward to autograd's thread, as a measure of what plain PyTorch does."""
        with self._stream(), _NOTHING if plainly else self._backward_thread():
            return self._attached(self._fn, args, kwargs)

    def followed(
        self, step: FollowedStep, args: Sequence[Any], kwargs: dict[str, Any], may_watch: bool = True
    ) -> Any:
        with self._stream():
            return step(self._attached, self._fn, args, kwargs, may_watch=may_watch)

    def _stream(self) -> AbstractContextManager[None]:
        return self._backend.on_own_stream() if self._has_lasting_nodes else _NOTHING
