"""The keeping process's end of a script's socket."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ...protocol import events as ev
from ...protocol.commands import Command
from ...protocol.driver import Publish
from ...protocol.frames import Decoder
from .wire import Note, Unpacker, packed


class ScriptListener:
    """It keeps the last status back, so that the script's last prints can go before it."""

    def __init__(self, sock: socket.socket, publish: Publish, flush: Callable[[], None]) -> None:
        self.ending: ev.StatusChanged | None = None
        self.over = threading.Event()  # the script waits for `dismiss`, or the socket has closed
        self._sock, self._publish, self._flush = sock, publish, flush
        self._decoder, self._sending = Decoder(), threading.Lock()
        threading.Thread(target=self._serve, name="cgtop-script", daemon=True).start()

    def send(self, command: Command) -> None:
        self._write({"note": "command", "action": command.action, "value": command.value})

    def dismiss(self) -> None:
        """Let the script's process exit."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def _write(self, note: Note) -> None:
        # A script that is suspended reads nothing, and must not hold up the run's viewers.
        with self._sending, suppress(OSError):
            self._sock.send(packed(note), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        unpacker = Unpacker()
        try:
            with suppress(OSError):
                while not self.over.is_set() and (data := self._sock.recv(1 << 20)):
                    for packet in unpacker.feed(data):
                        if isinstance(packet, bytes):
                            self._take_frames(packet)
                        else:
                            self._take_note(packet)
        finally:
            self.over.set()

    def _take_frames(self, frames: bytes) -> None:
        for event in self._decoder.events(frames):
            if isinstance(event, ev.StatusChanged) and event.status in ev.ENDED:
                self.ending = self.ending or event
            else:
                self._publish(event)

    def _take_note(self, note: Note) -> None:
        match note["note"]:
            case "message":
                self._publish(ev.Message(note["text"], note["level"]))
            case "flush":
                self._flush()
                self._write(note)
            case "end":
                status, cause, details, exit_status = note["ending"]
                if self.ending and self.ending.status == "failed":  # cgtop gave up on a stuck step
                    status, cause, details = "failed", self.ending.cause, self.ending.traceback
                self.ending = ev.StatusChanged(status, cause, details, exit_status=exit_status)
                self.over.set()
