"""Runs a step's Python under a follower, and says what each of its lines costs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

import torch
from msgspec.structs import replace

from ..protocol.codes import finding
from ..protocol.events import Captured
from ..protocol.findings import Finding
from ..purity.places import fenced
from ..stepping.memory import backward_on_this_thread
from .follower import Follower
from .modules.sealed_modules import SealedModules
from .payoff import Payoff

REPORTS = (4, 16, 64, 256, 1024)  # the followed calls after which the costs are taken again; then every 4,096
SMALL_GRAPHS = 64 << 20  # bytes, that are not worth capturing again to save
_EAGER_CALLS = 8  # in a row, before that is called a fallback


class FollowedStep:
    def __init__(
        self, device: torch.device, stream: Any, modules: Iterable[torch.nn.Module], around_launch: Any = None
    ) -> None:
        self.follower = Follower(device, stream)
        if around_launch is not None:
            self.follower.store.around_launch = around_launch
        self.modules = SealedModules(self.follower, modules)
        # The CPU tape stands in for a GPU, so it never steps aside for speed.
        self.payoff = Payoff() if device.type == "cuda" else None
        self.replayed = False  # graphs did most of the last call's ops
        self.findings: list[Finding] = []
        self.news = False  # the last call changed the findings or the fallback
        self.seconds: float | None = None  # of Python in a call
        self._calls = self._eager_calls = self._timed = 0
        self._seconds = self._start = 0.0
        self._was_followed = False  # the last call
        self._watching = ExitStack()
        self._fell_back = False  # after the last followed call

    @property
    def fallback(self) -> Finding | None:
        """Why the calls run eagerly, if they do."""
        if self.payoff is not None and self.payoff.aside:
            ratio = self.payoff.ratio
            how = (
                "its calls keep changing"
                if ratio is None
                else f"it took {ratio:.2f} times as long as eager calls"
            )
            message = f"Following this step does not pay: {how}. cgtop will try again later."
            return replace(finding("not-graphed", message), effect="eager")
        if self._eager_calls < _EAGER_CALLS:
            return None
        dearest = max(self.findings, key=lambda each: each.seconds or 0, default=None)
        return dearest or replace(
            finding("not-graphed", "Most of this step's ops are in no graph."), effect="eager"
        )

    @property
    def has_new_graphs(self) -> bool:
        """Since `take_captured`, and the last call needed no more."""
        return self.follower.store.seconds > 0 and not self.follower.interrupted

    def take_captured(self, position: int) -> Captured:
        store = self.follower.store
        seconds, store.seconds = store.seconds, 0.0
        return Captured(position, store.nodes, store.memory, seconds, store.graphs)

    def __call__(self, run: Callable[..., Any], *args: Any, may_watch: bool = True) -> Any:
        if may_watch and self.modules.due(self.replayed):
            with self._watched():
                return fenced(run, *args)
        self._begin()
        try:
            with self.follower:
                result = fenced(run, *args)
        finally:
            self.modules.close()
        self._end()
        return result

    def enter(self, resumes: bool) -> None:
        """One step, until `leave`. A script calls both from inside its own loop.

        It `resumes` if none of the script has run since the last one.
        """
        if resumes and self._was_followed:
            self.follower.keep_early_reads()
        self._was_followed = False
        if self.modules.due(self.replayed):
            self._watching.enter_context(self._watched())
            return
        self._begin()
        self.follower.__enter__()

    def leave(self) -> None:
        if self.modules.watching is not None:
            self._watching.close()
            return
        try:
            self.follower.__exit__(None)
        finally:
            self.modules.close()
        self._end()

    def release(self) -> None:
        if self.follower.store.graphs:
            self.follower.release()

    def make_room(self) -> None:
        """For an eager call, which would need its memory beside the graphs'."""
        if self.follower.store.memory > SMALL_GRAPHS:
            self.follower.release()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self.make_room()
        self.news, self.replayed, self.follower.interrupted = False, False, True
        if self.payoff is not None:
            self.payoff.skip()
        with self.modules.watched(), backward_on_this_thread():
            yield

    def _begin(self) -> None:
        follower = self.follower
        follower.store.replayed_ops = follower.store.eager_ops = 0
        self.news = follower.interrupted = False
        self._start = perf_counter()
        self.modules.open()

    def _end(self) -> None:
        follower, store = self.follower, self.follower.store
        if not follower.interrupted:
            self._seconds, self._timed = self._seconds + perf_counter() - self._start, self._timed + 1
        self.replayed = store.replayed_ops > store.eager_ops
        self._eager_calls = 0 if self.replayed else self._eager_calls + 1
        self._calls, self._was_followed = self._calls + 1, True
        if self.payoff is not None:
            self.payoff.followed(follower.interrupted, self.replayed)
        due = self._calls in REPORTS or self._calls % 4096 == 0 or self._eager_calls == _EAGER_CALLS
        if due := due or (follower.costs.news and self._calls > REPORTS[0]):
            self.findings = follower.costs.findings() + self.modules.findings
            self.seconds = self._seconds / self._timed if self._timed else self.seconds
            self._seconds, self._timed = 0.0, 0
        was, self._fell_back = self._fell_back, self._falls_back()
        self.news = due or was != self._fell_back

    def _falls_back(self) -> bool:
        return self._eager_calls >= _EAGER_CALLS or (self.payoff is not None and self.payoff.aside)
