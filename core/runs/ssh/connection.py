"""One cgtop command on another machine, through the system's ssh."""

import os
import re
import select
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ..errors import BadRequest, RunError

_TARGET = re.compile(r"(?P<host>(?:[^/:@\[]*@)?\[[^]/]+\]|[^/:]+):(?P<run>.*)", re.DOTALL)
_OPTIONS = ("RemoteCommand=none", "ServerAliveInterval=5", "ServerAliveCountMax=3", "Compression=yes")
_QUIET_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10")  # a prompt would land in the screen
# A jump host's ssh gets none of those options. With no terminal to open, it would turn to an askpass program.
_QUIET_ENVIRONMENT = {"SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"}  # before 8.4, only the second
_MAX_GREETING = 1 << 20  # bytes of shell start-up text
_GIVE_UP = 30.0  # seconds of silence before an answer begins, if nobody can be typing a passphrase


def split_target(target: str) -> tuple[str, str]:
    """The host and the run of HOST:RUN. The host is empty for a run on this machine."""
    remote = None if os.path.isdir(target) else _TARGET.fullmatch(target)
    return (re.sub(r"[][]", "", remote["host"]), remote["run"]) if remote else ("", target)


def explained(host: str, remote_command: str, status: int, errors: str) -> RunError | None:
    """Why ssh or the command ended, if its exit status or its errors tell."""
    said = "\n".join(errors.splitlines()[-5:])
    if status in (126, 127):
        return RunError(
            f"{host} cannot run `{remote_command}`: {said or 'command not found'}\n"
            "ssh does not activate a virtual environment. Give the full path, "
            "as in --remote-command '~/project/.venv/bin/cgtop'."
        )
    if status == 255 or status < 0:
        return RunError(f"cannot reach {host}: {said or 'ssh gave no reason'}")
    return (BadRequest if status == 2 else RunError)(f"{host}: {said}") if said else None


@dataclass(frozen=True)
class SshRoute:
    """How to reach a host's cgtop."""

    host: str
    ssh: str = "ssh"
    remote_command: str = "cgtop"
    # Gets what ssh says while it waits, such as a login link. With None, nobody is there to answer a prompt.
    show: Callable[[str], None] | None = None

    def cgtop(self, *arguments: str) -> str:
        """Shell text in which the arguments stay text."""
        return f"{self.remote_command} {shlex.join(arguments)}"


class SshProcess:
    """Runs shell text on the host. Its standard input stays open until this is closed."""

    def __init__(self, route: SshRoute, command: str) -> None:
        try:
            ssh = shlex.split(route.ssh) or ["ssh"]
        except ValueError as error:
            raise BadRequest(f"--ssh {route.ssh}: {error}") from None
        quiet = route.show is None
        options = [word for option in _OPTIONS + _QUIET_OPTIONS * quiet for word in ("-o", option)]
        self._route, self._held, self._shown = route, b"", 0
        # Not a pipe: a master process (ControlPersist) would hold it open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        try:
            self._ssh = subprocess.Popen(
                [*ssh, "-T", *options, "--", route.host, command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                env=os.environ | _QUIET_ENVIRONMENT if quiet else None,
                start_new_session=quiet,  # so that it has no /dev/tty
            )
        except OSError as error:
            self._errors.close()
            raise RunError(f"cannot run `{ssh[0]}`: {error.strerror}") from None
        assert self._ssh.stdin and self._ssh.stdout
        self._stdin, self._stdout = self._ssh.stdin, self._ssh.stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> bytes | None:
        """None after a quarter of a second of silence; empty at the end."""
        held, self._held = self._held, b""
        if held:
            return held
        return self._stdout.read(1 << 16) if select.select([self._stdout], [], [], 0.25)[0] else None

    def skip_to(self, mark: bytes) -> None:
        """Past whatever the remote shell prints first. Raises RunError, with the cause, if no mark comes."""
        received, begun, show = b"", time.monotonic(), self._route.show
        while mark not in received:
            waited = time.monotonic() - begun
            if len(received) > _MAX_GREETING:
                raise self._stranger()
            if not show and waited > _GIVE_UP:
                raise RunError(f"no answer from {self._route.host} in {_GIVE_UP:.0f} s")
            if (data := self.read()) == b"":
                raise self.failure()
            if data is None and show and waited > 3 and (said := self._new_errors()):
                show(said)
            received += data or b""
        self._held = received.partition(mark)[2]

    def chunks(self) -> Iterator[bytes]:
        """To the end of the output."""
        while (data := self.read()) != b"":
            if data:
                yield data

    def status(self) -> int:
        """Once the output has ended."""
        with suppress(subprocess.TimeoutExpired):
            return self._ssh.wait(10)
        self._ssh.kill()
        return self._ssh.wait()

    def failure(self) -> RunError:
        """Why the command ended too soon. A BadRequest if cgtop's exit status was 2."""
        route, status = self._route, self.status()
        return explained(route.host, route.remote_command, status, self._new_errors()) or self._stranger()

    def interrupt(self) -> None:
        """From any thread: the output ends."""
        self._ssh.terminate()

    def close(self) -> None:
        self._stdin.close()
        self._ssh.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(1)
        self._ssh.kill()
        self._ssh.wait()
        self._stdout.close()
        self._errors.close()

    def _stranger(self) -> RunError:
        return RunError(f"`{self._route.remote_command}` on {self._route.host} does not answer as cgtop does")

    def _new_errors(self) -> str:
        size = os.fstat(self._errors.fileno()).st_size
        start, self._shown = max(self._shown, size - (1 << 16)), size
        return os.pread(self._errors.fileno(), size - start, start).decode(errors="replace").strip()
