"""The run's end of the socket. It never waits for a viewer."""

import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...protocol.commands import Command
from ...protocol.events import Event
from ...protocol.frames import PREAMBLE, Decoder, encode
from ...protocol.state import RunState
from ..sockets import listen

_UNSENT_LIMIT = 2 << 20
_FAREWELL = 0.3  # seconds; a viewer that misses the end reads it from the journal


@dataclass(eq=False)
class _Viewer:
    sock: socket.socket
    unsent: bytearray = field(default_factory=lambda: bytearray(PREAMBLE))
    decoder: Decoder = field(default_factory=Decoder)
    behind: bool = True  # it gets nothing new until it has read what it has; then the state afresh
    limit: int = _UNSENT_LIMIT


class Server:
    """Everything but `wake` is called from the thread that owns `state`."""

    def __init__(self, state: RunState, on_command: Callable[[Command], None]) -> None:
        self._state, self._on_command = state, on_command
        self._selector = selectors.PollSelector()  # an epoll object would be shared with forked workers
        self._viewers: list[_Viewer] = []
        self._listener: socket.socket | None = None
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)

    def listen(self, path: Path) -> None:
        self._listener = listen(path)
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def wake(self) -> None:
        with suppress(OSError):
            self._clapper.send(b"!")

    def serve(self, seconds: float) -> None:
        """Accept, read and write for that long, or until a command arrives or `wake` is called."""
        deadline, woken = time.monotonic() + seconds, False
        while not woken and (left := deadline - time.monotonic()) > 0:
            for key, ready in self._selector.select(left):
                if key.fileobj is self._bell:
                    woken = bool(self._bell.recv(4096))
                elif key.fileobj is self._listener:
                    woken |= not self._accept()
                elif ready & selectors.EVENT_READ:
                    woken |= self._read(key.data)
                else:
                    self._write(key.data)

    def broadcast(self, events: list[Event]) -> None:
        """`events` are already folded into the state."""
        current = [viewer for viewer in self._viewers if not viewer.behind]
        if current and events:
            data = b"".join(map(encode, events))
            for viewer in current:
                viewer.unsent += data
                viewer.behind = len(viewer.unsent) > viewer.limit
                self._write(viewer)

    def say_farewell(self) -> None:
        deadline = time.monotonic() + _FAREWELL
        while any(viewer.unsent for viewer in self._viewers) and time.monotonic() < deadline:
            self.serve(0.01)

    def close(self) -> None:
        for sock in (self._listener, self._bell, self._clapper, *(viewer.sock for viewer in self._viewers)):
            if sock:
                sock.close()

    def _accept(self) -> bool:
        assert self._listener
        try:
            sock, _ = self._listener.accept()
        except OSError:  # out of file descriptors: the listener stays ready, so do not spin on it
            time.sleep(0.05)
            return False
        sock.setblocking(False)
        viewer = _Viewer(sock)
        self._viewers.append(viewer)
        self._selector.register(sock, selectors.EVENT_READ | selectors.EVENT_WRITE, viewer)
        return True

    def _read(self, viewer: _Viewer) -> bool:
        try:
            data = viewer.sock.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._selector.unregister(viewer.sock)
            self._viewers.remove(viewer)
            viewer.sock.close()
        commands = [frame for frame in viewer.decoder.feed(data) if isinstance(frame, Command)]
        for command in commands:
            self._on_command(command)
        return bool(commands)

    def _write(self, viewer: _Viewer) -> None:
        try:
            del viewer.unsent[: viewer.sock.send(viewer.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it is gone; reading takes its last commands, then drops it
            viewer.unsent.clear()
            viewer.behind = False
        if viewer.behind and not viewer.unsent:
            viewer.unsent += b"".join(map(encode, self._state.replay()))
            viewer.behind, viewer.limit = False, len(viewer.unsent) + _UNSENT_LIMIT
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if viewer.unsent else 0)
        self._selector.modify(viewer.sock, wanted, viewer)
