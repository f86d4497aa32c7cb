"""The thread's settings that a torch call depends on: reading them, and putting them back to run it later."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import torch

from ...graphs._torch import current_stream_of, without_dispatch_modes
from .. import _torch

# Grad mode, autocast (dtype and caching, or False), inference mode, stream, and whether anything else is on.
Context = tuple[bool, Any, bool, int, bool]
GRAD: Final = 0
AUTOCAST: Final = 1
INFERENCE: Final = 2
STREAM: Final = 3
UNUSUAL: Final = 4


def context_reader(device: torch.device) -> Callable[[], Context]:
    """It runs before every call, so its names are bound once."""
    kind, stream = device.type, current_stream_of(device)
    grad, inference, casts = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled
    dtype, caches = torch.get_autocast_dtype, torch.is_autocast_cache_enabled
    modes, hooks, transforms = _torch.dispatch_modes, _torch.saved_tensor_hooks, _torch.in_functorch
    forward_ad, tracing = _torch.forward_ad_level, _torch.is_tracing

    outside_function = _torch.outside_function

    def read() -> Context:
        return (
            grad(),
            casts(kind) and (dtype(kind), caches()),
            inference(),
            stream(),
            bool(modes() or hooks(False) or transforms() or forward_ad() >= 0 or tracing())
            or not (outside_function() or inference()),
        )

    return read


@contextmanager
def nothing_unusual() -> Iterator[None]:
    """The script has entered a mode or a transform since the pending calls were made."""
    with ExitStack() as stack:
        stack.enter_context(without_dispatch_modes())
        if _torch.in_functorch():
            stack.enter_context(_torch.outside_functorch())
        if _torch.saved_tensor_hooks(False):
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept)
            )
        yield


@contextmanager
def on_stream(device: torch.device, handle: int) -> Iterator[None]:
    """The current stream then waits, since the script may have made it wait for that one too early."""
    stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream(device).wait_stream(stream)


class ContextSetter:
    """Sets each call's context in turn. Leaving puts the thread's own back."""

    def __init__(self, device: torch.device, clear_casts: Callable[[], None]) -> None:
        self._kind, self._clear_casts = device.type, clear_casts
        self._context: Context | None = None
        self._clears = 0
        self._inference = ExitStack()

    def __enter__(self) -> "ContextSetter":
        kind = self._kind
        self._own = (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind),
            torch.get_autocast_dtype(kind),
            torch.is_autocast_cache_enabled(),
        )
        # As inside `with autocast`, so that an inner one's end does not clear the cached casts.
        torch.autocast_increment_nesting()
        return self

    def __exit__(self, *_: object) -> None:
        self._inference.close()
        torch.autocast_decrement_nesting()
        self._apply(*self._own)

    def set(self, context: Context, clears: int) -> None:
        """`clears` counts how often autocast had dropped its cached casts."""
        self.clear_to(clears)
        if context == self._context:
            return
        self._context = context
        self._inference.close()
        if context[INFERENCE] != torch.is_inference_mode_enabled():
            self._inference.enter_context(torch.inference_mode(context[INFERENCE]))
        self._apply(context[GRAD], bool(context[AUTOCAST]), *(context[AUTOCAST] or self._own[2:]))

    def clear_to(self, clears: int) -> None:
        if clears != self._clears:
            self._clears = clears
            self._clear_casts()

    def _apply(self, grad: bool, casts: bool, dtype: torch.dtype, caches: bool) -> None:
        _torch.set_grad_enabled(grad)
        torch.set_autocast_enabled(self._kind, casts)
        torch.set_autocast_dtype(self._kind, dtype)
        torch.set_autocast_cache_enabled(caches)
