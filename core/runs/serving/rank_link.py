"""The socket between a run process and the ranks that it started."""

import os
import select
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...protocol import events as ev
from ...protocol.blocks import coalesce
from ...protocol.commands import Command
from ...protocol.frames import Decoder, Flush, Joined, encode
from ...system.sampler import Sampler
from ..sockets import connect, listen
from .host import RunHost

_SOCKET = "ranks"
_TICK = 0.03
_GRACE = 8.0  # seconds that the other ranks get to end by themselves, once one has failed


class RankSink:
    """A rank's end. Only rank 0's events cross it, and every rank's last status."""

    def __init__(
        self, folder: Path, rank: int, on_command: Callable[[Command], None], on_orphaned: Callable[[], None]
    ) -> None:
        self.folder = None if rank else folder
        self._on_command, self._on_orphaned = on_command, on_orphaned
        self._sock = connect(folder / _SOCKET, None)
        self._queue: deque[ev.Event] = deque([Joined(rank, os.getpid())])
        self._flushes: deque[threading.Event] = deque()
        os.register_at_fork(after_in_child=self._sock.close)
        threading.Thread(target=self._serve, name="cgtop-rank-link", daemon=True).start()

    def publish(self, event: ev.Event) -> None:
        if self.folder or isinstance(event, ev.StatusChanged):
            self._queue.append(event)

    def flush(self) -> None:
        done = threading.Event()
        self._flushes.append(done)
        self._queue.append(Flush())
        done.wait()

    def _serve(self) -> None:
        decoder, ready = Decoder(), select.poll()
        ready.register(self._sock, select.POLLIN)
        with suppress(OSError):
            while True:
                if events := [self._queue.popleft() for _ in range(len(self._queue))]:
                    self._sock.sendall(b"".join(map(encode, coalesce(events))))
                if ready.poll(_TICK * 1000):
                    if not (data := self._sock.recv(1 << 16)):
                        break
                    for frame in decoder.feed(data):
                        if isinstance(frame, Command):
                            self._on_command(frame)
                        else:
                            self._flushes.popleft().set()
        self._on_orphaned()


@dataclass(eq=False)
class _Rank:
    sock: socket.socket
    decoder: Decoder = field(default_factory=Decoder)
    number: int | None = None
    ended: bool = False


class RankHub:
    """The run process's end. It keeps the ranks' last statuses back, for whoever started them to judge."""

    def __init__(self, host: RunHost) -> None:
        self.endings: list[tuple[int, ev.StatusChanged]] = []  # with the rank, in order of arrival
        self.lost: int | None = None  # the first rank that went with no last status
        self._host = host
        self._listener = listen(host.folder / _SOCKET)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._commands: deque[Command] = deque()
        self._leader: _Rank | None = None
        self._deadline = float("inf")
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="cgtop-rank-hub", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.append(command)

    def close(self) -> None:
        self._closing = True
        self._thread.join()

    def _serve(self) -> None:
        while time.monotonic() < self._deadline:
            ready = self._selector.select(_TICK)
            if self._closing and not ready:
                break
            for key, _ in ready:
                if key.data:
                    self._read(key.data)
                else:
                    sock, _ = self._listener.accept()
                    self._selector.register(sock, selectors.EVENT_READ, _Rank(sock))
            while self._leader and self._commands:
                with suppress(OSError):
                    self._leader.sock.sendall(encode(self._commands.popleft()))
        # A rank exits when its link closes, even from inside a collective that will never finish.
        for key in self._selector.get_map().values():
            (key.data.sock if key.data else self._listener).close()
        self._selector.close()
        (self._host.folder / _SOCKET).unlink(missing_ok=True)

    def _read(self, rank: _Rank) -> None:
        data = b""
        with suppress(OSError):
            data = rank.sock.recv(1 << 20)
        if not data:
            self._selector.unregister(rank.sock)
            rank.sock.close()
            if not rank.ended and self.lost is None:
                self.lost = rank.number
                self._start_countdown()
        for event in rank.decoder.events(data):
            self._take(rank, event)

    def _take(self, rank: _Rank, event: ev.Event) -> None:
        match event:
            case Joined():
                rank.number = event.rank
                if event.rank == 0:
                    self._leader, self._host.sampler = rank, Sampler(pid=event.pid)
            case Flush():
                if rank is self._leader:
                    self._host.flush()
                with suppress(OSError):
                    rank.sock.sendall(encode(event))
            case ev.StatusChanged() if event.status in ev.ENDED:
                rank.ended = True
                self.endings.append((rank.number or 0, event))
                if event.status == "failed":
                    self._start_countdown()
            case _ if rank is self._leader:
                self._host.publish(event)

    def _start_countdown(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _GRACE)
