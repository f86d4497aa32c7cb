"""Checks that work on a side stream forks from the step's stream and joins it again."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ...purity.places import Site
from ..patches import Patches
from ..rules import Verdict

_UNFORKED = Verdict(
    "wrong-stream",
    "runs on a stream that has not waited for the step's own, so it would be left out of the graph",
)
_DEFAULT = Verdict("wrong-stream", "runs on the default stream, which cannot be part of a capture")
_UNJOINED = Verdict(
    "wrong-stream", "runs on a side stream that the step's own never waits for, so the capture cannot end"
)


class Streams:
    """Each stream knows how much of every other stream's work it comes after."""

    def __init__(self, device: torch.device, patches: Patches) -> None:
        self._module: Any = torch.get_device_module(device)
        self._main: int | None = None
        self._default = _key(torch.cuda.default_stream()) if device.type == "cuda" else None
        self._known: dict[int, dict[int, int]] = defaultdict(dict)
        self._events: dict[int, tuple[Any, dict[int, int]]] = {}
        self._last: dict[int, Site] = {}
        patches.wrap(self._module.Event, "record", self._record)
        patches.wrap(self._module.Event, "wait", self._wait)
        patches.wrap(self._module.Stream, "wait_stream", self._wait_stream)
        patches.wrap(self._module.Stream, "wait_event", self._wait_event)
        patches.wrap(self._module.Stream, "record_event", self._record_event)

    def begin(self) -> int:
        """The step's own stream is the one that is current at its first line or op."""
        if self._main is None:
            self._main = self._current()
            self._known[self._main][self._main] = 1
        return self._main

    def work(self, site: Site, by_user: Callable[[], bool]) -> Verdict | None:
        """An op was launched on the current stream."""
        stream = self._current()
        if stream == self.begin() or not by_user():
            return None
        known = self._known[stream]
        if stream == self._default or self._main not in known:
            return _DEFAULT if stream == self._default else _UNFORKED
        known[stream] = known.get(stream, 0) + 1
        self._last[stream] = site
        return None

    def unjoined(self) -> list[tuple[Site, Verdict]]:
        joined = self._known[self.begin()]
        return [(site, _UNJOINED) for s, site in self._last.items() if joined.get(s, 0) < self._known[s][s]]

    def _current(self) -> int:
        return _key(self._module.current_stream())

    def _stream(self, stream: Any) -> int:
        return self._current() if stream is None else _key(stream)

    def _merge(self, stream: int, other: dict[int, int]) -> None:
        known = self._known[stream]
        known.update({key: max(count, known.get(key, 0)) for key, count in other.items()})

    def _record(self, original: Any, event: Any, stream: Any = None) -> Any:
        self._events[id(event)] = event, dict(self._known[self._stream(stream)])
        return original(event, stream)

    def _record_event(self, original: Any, stream: Any, *args: Any, **kwargs: Any) -> Any:
        event = original(stream, *args, **kwargs)
        self._events[id(event)] = event, dict(self._known[_key(stream)])
        return event

    def _wait(self, original: Any, event: Any, stream: Any = None) -> Any:
        self._merge(self._stream(stream), self._events.get(id(event), (None, {}))[1])
        return original(event, stream)

    def _wait_event(self, original: Any, stream: Any, event: Any) -> Any:
        self._merge(_key(stream), self._events.get(id(event), (None, {}))[1])
        return original(stream, event)

    def _wait_stream(self, original: Any, waiter: Any, stream: Any) -> Any:
        self._merge(_key(waiter), self._known[_key(stream)])
        return original(waiter, stream)


def _key(stream: Any) -> int:
    return getattr(stream, "stream_id", id(stream))
