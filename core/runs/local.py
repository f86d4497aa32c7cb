"""The Feed for a run folder: its socket while there is one, and its journal otherwise."""

import socket
import threading
import time
from pathlib import Path

from ..protocol.commands import Command
from ..protocol.events import Event, Message
from ..protocol.excerpts import Query
from ..protocol.frames import Decoder, VersionError, after_preamble, encode
from .errors import RunError
from .feed import STALE_SECONDS, FeedQueue, Link
from .folder import SOCKET, is_foreign, is_owned
from .journal_reader import JournalReader, final_state, fold, is_over, read_state
from .journal_search import Searcher
from .sockets import connect
from .summary import read_summary

_FOREIGN_STALE = 30.0


class LocalFeed:
    """Raises RunError at once for a journal that it cannot read."""

    def __init__(self, folder: Path) -> None:
        self.link = Link()
        self._folder = folder
        self._inbox = FeedQueue()
        self._searcher = Searcher(folder, self._inbox.answer, self._inbox.closed)
        self._sock: socket.socket | None = None
        list(JournalReader(folder).read(end=0))
        threading.Thread(target=self._run, name="cgtop-feed", daemon=True).start()

    def poll(self) -> list[Event]:
        return self._inbox.take()

    def send(self, command: Command) -> bool:
        sock, data = self._sock, encode(command)
        try:
            return sock is not None and sock.send(data) == len(data)
        except OSError:
            return False

    def ask(self, query: Query) -> None:
        self._searcher.ask(query)

    def close(self) -> None:
        self._inbox.closed.set()

    def _run(self) -> None:
        try:
            while not self._inbox.closed.is_set():
                if self._connect():
                    self._listen()
                elif is_over(self._folder):
                    self._show_end()
                elif is_foreign(summary := read_summary(self._folder)) or summary.status != "starting":
                    self._follow_journal()
                else:  # its process is on its way, and the journal still ends as the one before it did
                    self.link = Link("connecting")
                    self._inbox.closed.wait(0.02)
        except (RunError, VersionError) as error:
            self._inbox.put([Message(str(error), "error")])
            self.link = Link("ended", str(error))

    def _connect(self) -> bool:
        try:
            self._sock = self._sock or connect(self._folder / SOCKET, 0.25)
        except OSError:
            return False
        return True

    def _listen(self) -> None:
        assert self._sock
        decoder, heard, greeted = Decoder(), time.monotonic(), False
        with self._sock as sock:
            while not self._inbox.closed.is_set():
                try:
                    data = sock.recv(1 << 20)
                except TimeoutError:
                    if (silence := time.monotonic() - heard) > STALE_SECONDS:
                        self.link = Link("stale", f"nothing from the run for {silence:.0f} s")
                    continue
                except OSError:
                    break
                if not data:
                    break
                greeted = greeted or after_preamble(data) is not None
                self._inbox.put(decoder.events(data))
                heard, self.link = time.monotonic(), Link("live")
        self._sock = None
        self._inbox.closed.wait(0.2)  # if the process died, its last words are being written

    def _show_end(self) -> None:
        """Returns if the run is resumed."""
        summary = read_summary(self._folder)
        self._inbox.put(final_state(self._folder).replay())
        self.link = Link("ended")
        while not self._inbox.closed.wait(0.5):
            if is_owned(self._folder) or read_summary(self._folder).updated > summary.updated:
                return

    def _follow_journal(self) -> None:
        state, reader = read_state(self._folder)
        self._inbox.put(state.replay())
        updated, heard = 0.0, time.monotonic()
        while not self._connect() and not is_over(self._folder):
            self._inbox.put(part for event in reader.read() for part in fold(state, event))
            summary = read_summary(self._folder)
            if summary.updated != updated:
                updated, heard = summary.updated, time.monotonic()
            host = summary.host if is_foreign(summary) else ""
            if (silence := time.monotonic() - heard) > _FOREIGN_STALE:
                self.link = Link("stale", f"the journal has not changed for {silence:.0f} s", host)
            elif host:
                self.link = Link("read-only", f"to control it: cgtop attach {host}:{self._folder.name}", host)
            elif not summary.ended:
                self.link = Link("read-only", "the run has no socket")
            if self._inbox.closed.wait(0.5):
                return
