"""A run in a few fields, rewritten every second: what `ls` shows, and the heartbeat that other hosts see."""

import os
import socket
import time
from pathlib import Path

import msgspec

from ..protocol.events import ENDED, Status
from ..protocol.frames import valid_text
from ..protocol.state import RunState

SUMMARY = "summary.json"
_SIZE = 1024


class Summary(msgspec.Struct, frozen=True):
    status: Status = "starting"
    step: int = 0
    mode: str = "eager"
    total_steps: int | None = None
    loss: str = ""  # JSON has no NaN
    backend: str = ""
    host: str = ""
    updated: float = 0.0
    identity: str = ""  # a digest of the config that `--resume` looks for

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    def starting(self, identity: str) -> "Summary":
        here = valid_text(socket.gethostname())
        return msgspec.structs.replace(
            self, status="starting", host=here, updated=time.time(), identity=identity
        )

    def showing(self, state: RunState, updated: float) -> "Summary":
        loss = state.totals.latest.get("loss")
        return msgspec.structs.replace(
            self,
            status=state.status.status,
            step=int(state.totals.step),
            mode=state.ran_as,
            total_steps=state.setup.total_steps if state.setup else None,
            loss="" if loss is None else repr(loss),
            backend=state.setup.backend if state.setup else "",
            updated=updated,
        )


def write_summary(folder: Path, summary: Summary) -> None:
    """In place and at a fixed size, so that the status stays true on a full disk."""
    file = os.open(folder / SUMMARY, os.O_CREAT | os.O_WRONLY, 0o600)
    try:
        os.write(file, msgspec.json.encode(summary).ljust(_SIZE - 1) + b"\n")
    finally:
        os.close(file)


def read_summary(folder: Path) -> Summary:
    """An empty Summary if the file is missing or damaged."""
    for _ in range(3):  # a read may overlap a write
        try:
            with open(folder / SUMMARY, "rb") as file:
                return msgspec.json.decode(file.read(_SIZE), type=Summary)
        except (msgspec.DecodeError, UnicodeDecodeError):
            time.sleep(0.005)
        except OSError:
            break
    return Summary()
