"""The processes of a distributed run: joining, hearing from each other, and noticing a death."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ..config.errors import ConfigError
from ..protocol.driver import Sink
from ..protocol.events import Event, Message, Setup, Timing
from ..stepping.failure import describe_failure
from ..stepping.peers import PeerLost, Peers
from ..system.sampler import Sampler

BEAT_SECONDS = 0.5
SILENT_SECONDS = 20  # a rank that has not answered for this long counts as dead


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


class OnLost(Protocol):
    def __call__(self, cause: str, /, failed_rank: int | None = None) -> None: ...


class RankPulse:
    """The Sink of one rank among several. Its thread meets the others' twice a second, whatever the engine
    is waiting for, to pass their readings to the first rank and to learn of a failure."""

    def __init__(self, sink: Sink, on_lost: OnLost) -> None:
        self._sink, self._on_lost = sink, on_lost
        self._peers = Peers.of_world(SILENT_SECONDS)
        self._outbox: deque[Event] = deque(maxlen=64)
        self._sampler: Sampler | None = None
        self._last_word: str | None = None  # "" for a good end
        self._thread = threading.Thread(target=self._beat, name="cgtop-heartbeat", daemon=True)
        self._thread.start()

    @property
    def folder(self) -> Path | None:
        return self._sink.folder

    def publish(self, event: Event) -> None:
        rank = self._peers.rank
        if rank == 0:
            self._sink.publish(event)
        elif isinstance(event, Setup):
            self._sampler = Sampler(event.gpu_uuid, rank)
        elif isinstance(event, Timing):
            self._outbox.append(event)
        elif isinstance(event, Message) and event.level == "error":
            self._outbox.append(replace(event, text=f"Rank {rank}: {event.text}"))

    def flush(self) -> None:
        self._sink.flush()

    def leave(self, failure: str = "") -> None:
        self._last_word = failure
        self._thread.join(SILENT_SECONDS if failure else None)

    def _beat(self) -> None:
        while True:
            events = [self._outbox.popleft() for _ in range(len(self._outbox))]
            events += [self._sampler.sample()] if self._sampler else []
            try:
                heard = self._peers.gather((self._last_word, events))
            except PeerLost as error:
                self._on_lost(str(error))
                return
            for event in (event for _, theirs in heard for event in theirs):
                self._sink.publish(event)
            failures = {rank: word for rank, (word, _) in enumerate(heard) if word}
            if failures and self._peers.rank not in failures:
                rank, cause = next(iter(failures.items()))
                self._on_lost(f"Rank {rank}: {cause}", failed_rank=rank)
            if failures or all(word is not None for word, _ in heard):
                return
            time.sleep(BEAT_SECONDS if self._last_word is None else 0.02)


@contextmanager
def joined(device: torch.device, sink: Sink, on_lost: OnLost) -> Iterator[tuple[Peers, Sink]]:
    """The process group that exists, or that torchrun describes, or one of this process alone."""
    backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    ours = not dist.is_initialized()
    if ours and "RANK" in os.environ:
        dist.init_process_group(backend, device_id=bound)
    elif ours:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=bound)
    peers = Peers.of_world()
    heartbeat = RankPulse(sink, on_lost) if peers.size > 1 else None
    try:
        yield peers, heartbeat or sink
    except BaseException as error:
        if heartbeat is not None:  # destroying the group would wait for the others
            heartbeat.leave(str(error) if isinstance(error, ConfigError) else describe_failure(error))
        elif ours:
            dist.destroy_process_group()
        raise
    if heartbeat is not None:
        heartbeat.leave()
    if ours:
        dist.destroy_process_group()
