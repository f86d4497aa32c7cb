"""Standard input for a script that has no terminal: it is empty, and says why when it is read."""

import io
import sys
from collections.abc import Callable
from typing import Any

ADVICE = (
    "The script reads input, as `input()` and `breakpoint()` do, and has none behind the dashboard or "
    "when detached. Run it with --headless."
)


class NoInput(io.FileIO):
    def __init__(self, tell: Callable[[str], None]) -> None:
        super().__init__(0, closefd=False)
        self.name, self.was_read, self._tell = "<stdin>", False, tell
        sys.stdin = io.TextIOWrapper(io.BufferedReader(self), sys.stdin.encoding)

    def readinto(self, buffer: Any) -> int:
        return len(self.readall())

    def readall(self) -> bytes:
        if not self.was_read:
            self.was_read = True
            self._tell(ADVICE)
        return b""
