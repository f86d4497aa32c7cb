"""A run in a few fields, rewritten every second: what `ls` shows, and the heartbeat that other hosts see."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import msgspec

from ..protocol.events import ENDED, Status
from ..protocol.frames import valid_text
from ..protocol.state import RunState

SUMMARY, SETTINGS = "summary.json", "settings.json"
_SIZE = 1024
_LONGEST_CRITERION = 60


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
    criterion: str | None = None  # as `checkpoint.best` spells it; None from version 0.1.0
    last_validation: str = ""
    best_validation: str = ""
    steps_per_second: float | None = None
    way: str = ""  # sealed, followed or eager; empty from version 0.1.0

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
            self.with_figures(state),
            status=state.status.status,
            step=int(state.totals.step),
            mode=state.ran_as,
            way=state.totals.way,
            total_steps=state.setup.total_steps if state.setup else None,
            loss="" if loss is None else repr(loss),
            backend=state.setup.backend if state.setup else "",
            updated=updated,
        )

    def with_figures(self, state: RunState) -> "Summary":
        criterion, best = state.criterion, state.best_validation
        values = (each.metrics.get(criterion.metric) for each in reversed(state.validations))
        name = str(criterion)
        return msgspec.structs.replace(
            self,
            criterion=name if len(name) <= _LONGEST_CRITERION else f"{name[:_LONGEST_CRITERION]}…",
            last_validation=next((repr(value) for value in values if value is not None), ""),
            best_validation=repr(best.metrics[criterion.metric]) if best else "",
            steps_per_second=state.steps_per_second,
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


def write_settings(folder: Path, source: str, config: dict[str, Any] | None) -> None:
    """A copy of what the journal holds, so that a list need not open that."""
    with open(os.open(folder / SETTINGS, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "w") as file:
        file.write(json.dumps({"source": source, "config": config}))


def read_settings(folder: Path) -> tuple[str, dict[str, Any] | None]:
    """The source and the config; nothing if the file is missing or damaged."""
    try:
        match json.loads((folder / SETTINGS).read_bytes()):
            case {"source": str(source), "config": dict() | None as config}:
                return source, config
    except (OSError, ValueError, RecursionError):
        pass
    return "", None
