"""A script's end of the socket to the process that keeps its run. If that one dies, the script goes on."""

import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...system._python import start_unlisted
from .wire import Note, Unpacker, packed

if TYPE_CHECKING:
    from ...protocol.events import Event

_TICK_MS = 50
_GONE = b"cgtop: the process that kept this run has died. The script goes on, unrecorded.\n"


class ScriptLink:
    """A Sink, once `carry_events` has been called."""

    def __init__(
        self,
        file: int,
        folder: str | None,
        streams: tuple[tuple[int, int], ...],
        on_command: Callable[[str, float | None], None],
    ) -> None:
        self.folder = Path(folder) if folder else None
        self._sock, self._streams, self._on_command = socket.socket(fileno=file), streams, on_command
        self._inlets = [os.fstat(number) for number in range(1, len(streams) + 1)]
        self._queue: deque[Any] = deque()
        self._answers: deque[threading.Event] = deque()
        self._frames: Callable[[list[Event]], bytes] = lambda events: b""
        self._open, self._leaving = True, False
        for each in (file, *(number for pair in streams for number in pair)):
            os.set_inheritable(each, False)
        os.register_at_fork(after_in_child=self._disown)
        start_unlisted(self._serve)

    def carry_events(self) -> None:
        from ...protocol.blocks import coalesce
        from ...protocol.frames import encode

        self._frames = lambda events: b"".join(map(encode, coalesce(events)))

    def publish(self, event: "Event") -> None:
        self._queue.append(event)

    def tell(self, text: str, level: str = "info") -> None:
        self._queue.append({"note": "message", "text": text, "level": level})

    def flush(self) -> None:
        self._ask({"note": "flush"})

    def leave(self, ending: tuple[object, ...]) -> None:
        """Returns once the run is closed and all is printed. Later prints go straight out."""
        self._leaving = True
        self._ask({"note": "end", "ending": ending})
        self._print_directly()

    def _print_directly(self) -> None:
        for number, (_, real) in enumerate(self._streams, 1):
            with suppress(OSError):
                if os.path.samestat(os.fstat(number), self._inlets[number - 1]):  # or the script has its own
                    os.dup2(real, number)

    def _ask(self, note: Note) -> None:
        answered = threading.Event()
        self._answers.append(answered)
        self._queue.append(note)
        while self._open and not answered.wait(0.1):
            pass

    def _serve(self) -> None:
        unpacker, ready = Unpacker(), select.poll()
        ready.register(self._sock, select.POLLIN)
        try:
            while True:
                self._send()
                if not ready.poll(_TICK_MS):
                    continue
                if not (data := self._sock.recv(1 << 16)):
                    break
                for note in unpacker.feed(data):
                    assert not isinstance(note, bytes)
                    if note["note"] == "command":
                        self._on_command(note["action"], note["value"])
                    else:
                        self._answers.popleft().set()
        except OSError:
            pass
        finally:
            self._open, self._queue = False, deque(maxlen=0)
            for waiting in list(self._answers):
                waiting.set()
        if not self._leaving:
            self._on_command("resume", None)  # nobody else could
            self._pass_prints_on()

    def _send(self) -> None:
        items = [self._queue.popleft() for _ in range(len(self._queue))]
        packets: list[Note | bytes] = []
        for is_note, group in groupby(items, lambda each: isinstance(each, dict)):
            alike = list(group)
            try:
                packets += alike if is_note else [self._frames(alike)]
            except Exception as error:
                text = f"cgtop could not report part of this run: {error!r}"
                packets.append({"note": "message", "text": text, "level": "warning"})
        if packets:
            self._sock.sendall(b"".join(map(packed, packets)), socket.MSG_NOSIGNAL)

    def _pass_prints_on(self) -> None:
        """The script's workers hold the same pipes, and would block on them once they are full."""
        self._print_directly()
        with suppress(OSError):
            os.write(2, _GONE)
            targets = dict(self._streams)
            while targets:
                for source in select.select(list(targets), [], [])[0]:
                    if data := os.read(source, 1 << 16):
                        os.write(targets[source], data)
                    else:
                        del targets[source]

    def _disown(self) -> None:
        """In a forked child, which must not make a dead script look alive."""
        self._open, self._queue = False, deque(maxlen=0)
        self._sock.close()
        streams, self._streams = self._streams, ()
        for number in {number for pair in streams for number in pair}:
            with suppress(OSError):
                os.close(number)
