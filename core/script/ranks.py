"""Carries a viewer's commands to a script's other ranks. It adds no collective, which a rank could miss."""

import time
from collections import deque
from typing import Any

import msgspec
import torch.distributed as dist

from ..protocol.commands import Command
from ..stepping.peers import Peers, rank
from ._torch import default_store

LOOKS_EVERY = 0.1  # seconds, at the store
NOTICE = 1.0  # seconds' worth of steps between a command and the step at which all ranks obey it


class Relay(Peers):
    """To `RunControl` it is a single process, whose commands come when they are due."""

    def __init__(self) -> None:
        super().__init__()
        self._store = dist.PrefixStore("cgtop", default_store())
        self._first = rank() == 0
        self._read = 0  # notices
        self._coming: deque[tuple[int, list[Command]]] = deque()
        self._looks: deque[tuple[float, int]] = deque(maxlen=round(NOTICE / LOOKS_EVERY))
        self._step = 0
        self.paused = False

    def has_commands(self, step: int) -> bool:
        """Ask after each step."""
        self._step, now = step, time.monotonic()
        if not self._looks or now - self._looks[-1][0] >= LOOKS_EVERY:
            self._looks.append((now, step))
            self._look()
        return bool(self._coming) and self._coming[0][0] <= step

    def gather(self, value: Any) -> list[Any]:
        own, vote = value
        if own and self._first:
            self._announce(own)
        self._look()
        due: list[Command] = []
        while self._coming and self._coming[0][0] <= self._step:
            due += self._coming.popleft()[1]
        for command in (each for each in due if each.action in ("pause", "resume", "stop")):
            self.paused = command.action == "pause"
        if self.paused:  # no further step will come for those that wait for one
            self._coming = deque((self._step, commands) for _, commands in self._coming)
        return [(due, vote)]

    def _announce(self, commands: list[Command]) -> None:
        since, then = self._looks[0] if self._looks else (0.0, self._step)
        ahead = (
            0 if self.paused else 2 + int((self._step - then) * NOTICE / (time.monotonic() - since + 1e-3))
        )
        notice = msgspec.json.encode((self._step + ahead, commands))
        self._store.set(str(self._read), notice.decode())

    def _look(self) -> None:
        while dist.is_initialized() and self._store.check([key := str(self._read)]):
            self._coming.append(msgspec.json.decode(self._store.get(key), type=tuple[int, list[Command]]))
            self._read += 1
