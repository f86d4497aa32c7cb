"""The Feed for a run on another machine, through the system's ssh."""

import os
import select
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ...protocol.commands import Command
from ...protocol.events import Event, Message
from ...protocol.excerpts import Excerpt, Query
from ...protocol.frames import Decoder, VersionError, after_preamble, encode
from ...protocol.state import Heartbeat, LinkState
from ..errors import BadRequest, RunError
from ..feed import STALE_SECONDS, FeedQueue, Link
from .connection import explained

_OPTIONS = ("RemoteCommand=none", "ServerAliveInterval=5", "ServerAliveCountMax=3", "Compression=yes")
_QUIET_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10")  # a prompt would land in the dashboard
# A jump host's ssh gets none of those options. With no terminal to open, it would turn to an askpass program.
_QUIET_ENVIRONMENT = {"SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"}  # before 8.4, only the second
_MAX_GREETING = 1 << 20  # bytes of shell start-up text
_GIVE_UP = 30.0  # seconds of silence, after which a new connection is tried
_LONGEST_PAUSE = 10.0


class _Connection:
    def __init__(self, arguments: list[str], *, may_prompt: bool) -> None:
        # Not a pipe: a master process (ControlPersist) would hold it open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self._shown = 0
        try:
            self._ssh = subprocess.Popen(
                arguments,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                env=None if may_prompt else os.environ | _QUIET_ENVIRONMENT,
                start_new_session=not may_prompt,  # so that it has no /dev/tty
            )
        except OSError as error:
            self._errors.close()
            raise RunError(f"cannot run `{arguments[0]}`: {error.strerror}") from None
        assert self._ssh.stdin and self._ssh.stdout
        self._stdin, self._stdout = self._ssh.stdin, self._ssh.stdout
        os.set_blocking(self._stdin.fileno(), False)

    def read(self) -> bytes | None:
        """None after a quarter of a second of silence; empty at the end."""
        return self._stdout.read(1 << 16) if select.select([self._stdout], [], [], 0.25)[0] else None

    def write(self, data: bytes) -> bool:
        try:
            return self._stdin.write(data) == len(data)
        except (OSError, ValueError):
            return False

    def new_errors(self) -> str:
        data = os.pread(self._errors.fileno(), 1 << 16, self._shown)
        self._shown += len(data)
        return data.decode(errors="replace").strip()

    def hang_up(self, patience: float) -> int:
        """Returns ssh's exit status. Commands already written still arrive, given `patience`."""
        self._stdin.close()
        for end in (self._ssh.terminate, self._ssh.kill):
            with suppress(subprocess.TimeoutExpired):
                return self._ssh.wait(patience)
            end()
        return self._ssh.wait()

    def close(self) -> None:
        self.hang_up(0.5)
        self._stdout.close()
        self._errors.close()


class RemoteFeed:
    """Connects before it returns, so that ssh can ask for a passphrase; raises RunError if that fails."""

    def __init__(
        self,
        host: str,
        run: str,
        *,
        ssh: str = "ssh",
        remote_command: str = "cgtop",
        show: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`show` gets what ssh says while the first connection is waiting, such as a login link."""
        try:
            self._ssh = shlex.split(ssh) or ["ssh"]
        except ValueError as error:
            raise BadRequest(f"--ssh {ssh}: {error}") from None
        self.link = Link(host=host)
        self._host, self._run, self._remote_command = host, run, remote_command
        self._inbox = FeedQueue()
        self._answers_queries = True  # until a heartbeat says otherwise
        self._connection, first = self._connect(show)
        self._thread = threading.Thread(target=self._keep_up, args=(first,), name="cgtop-ssh", daemon=True)
        self._thread.start()

    def poll(self) -> list[Event]:
        return self._inbox.take()

    def send(self, command: Command) -> bool:
        return self.link.state == "live" and self._connection.write(encode(command))

    def ask(self, query: Query) -> None:
        if not self._answers_queries:
            problem = f"cgtop on {self._host} is too old to read its journal for a viewer. Update it there"
        elif not self._connection.write(encode(query)):
            problem = f"the link to {self._host} is down"
        else:
            return
        self._inbox.answer(Excerpt(query, problem=problem))

    def close(self) -> None:
        self._inbox.closed.set()
        self._thread.join(3)

    def _connect(self, show: Callable[[str], None] | None) -> tuple[_Connection, bytes]:
        """With no `show`, nobody is there to answer a prompt."""
        options = [word for option in _OPTIONS + (() if show else _QUIET_OPTIONS) for word in ("-o", option)]
        command = f"{self._remote_command} relay -- {shlex.quote(self._run)}"
        connection = _Connection(
            [*self._ssh, "-T", *options, "--", self._host, command], may_prompt=bool(show)
        )
        try:
            return connection, self._await_preamble(connection, show)
        except BaseException:
            connection.close()
            raise

    def _await_preamble(self, connection: _Connection, show: Callable[[str], None] | None) -> bytes:
        received, begun = b"", time.monotonic()
        while len(received) < _MAX_GREETING:
            waited = time.monotonic() - begun
            if self._inbox.closed.is_set() or (not show and waited > _GIVE_UP):
                raise RunError(f"no answer from {self._host}")
            if (data := connection.read()) == b"":
                raise self._explain(connection.hang_up(2), connection.new_errors())
            if data is None and show and waited > 3 and (said := connection.new_errors()):
                show(said)
            received += data or b""
            try:
                if (start := after_preamble(received)) is not None:
                    return received[start:]
            except VersionError as error:
                raise RunError(
                    f"version mismatch: the stream from {self._host} is {error}. "
                    "Install the same version of cgtop on both machines."
                ) from None
        raise RunError(f"`{self._remote_command}` on {self._host} does not answer as cgtop does")

    def _explain(self, status: int, said: str) -> RunError:
        stranger = RunError(f"`{self._remote_command}` on {self._host} does not answer as cgtop does")
        return explained(self._host, self._remote_command, status, said) or stranger

    def _keep_up(self, first: bytes) -> None:
        while True:
            self._listen(first)
            self._set_link("reconnecting", "the connection was lost")
            self._connection.close()
            pause = 0.25
            while True:
                if self._inbox.closed.wait(pause):
                    return
                try:
                    self._connection, first = self._connect(None)
                    break
                except BadRequest as error:  # the run was removed
                    self._inbox.put([Message(str(error), "error")])
                    self._set_link("ended", str(error))
                    return
                except RunError as error:
                    self._set_link("reconnecting", str(error).splitlines()[-1])
                    pause = min(2 * pause, _LONGEST_PAUSE)

    def _listen(self, first: bytes) -> None:
        decoder, heard, link = Decoder(), time.monotonic(), Link("connecting", host=self._host)
        data = first or None
        while data != b"" and not self._inbox.closed.is_set():
            if data:
                events = decoder.events(data)
                for beat in events:
                    if isinstance(beat, Heartbeat):
                        link, self._run = Link(beat.state, beat.detail, self._host), beat.folder or self._run
                        self._answers_queries = beat.answers_queries
                self._inbox.put(event for event in events if not isinstance(event, Heartbeat))
                heard, self.link = time.monotonic(), link
            elif (silence := time.monotonic() - heard) > _GIVE_UP:
                return
            elif silence > STALE_SECONDS:
                self._set_link("stale", f"nothing from {self._host} for {silence:.0f} s")
            data = self._connection.read()

    def _set_link(self, state: LinkState, detail: str) -> None:
        self.link = Link(state, detail, self._host)
