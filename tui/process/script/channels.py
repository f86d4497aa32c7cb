"""What stands between a script and its real standard output and error."""

import fcntl
import os
import termios
from contextlib import suppress
from typing import Literal, NamedTuple

PIPE_BYTES = 1 << 20


class Channel(NamedTuple):
    name: Literal["stdout", "stderr"]
    outlet: int
    inlet: int
    real: int  # 1 or 2


class Channels:
    def __init__(self, *, as_json: bool = False, shown: bool = True) -> None:
        """`shown`: somebody reads the real ones. They then get the script's very bytes, unless `as_json`."""
        self.as_json, self.shown, self.raw = as_json, shown, shown and not as_json
        self.all = [self._open("stdout", 1)]
        # Two pipes to one screen would lose the order of its lines.
        if not (self.raw and os.path.sameopenfile(1, 2)):
            self.all.append(self._open("stderr", 2))
        self.match_sizes()

    def plug_in(self) -> tuple[tuple[int, int], ...]:
        """In the script's process. Gives `BootPlan.streams`."""
        out, err = self.all[0], self.all[-1]
        streams = (out.outlet, os.dup(2 if self.as_json else 1)), (err.outlet, os.dup(2))
        os.dup2(out.inlet, 1)
        os.dup2(err.inlet, 2)
        for number in (number for pair in streams for number in pair):
            os.set_inheritable(number, True)
        return streams

    def close_inlets(self) -> None:
        for channel in self.all:
            os.close(channel.inlet)

    def match_sizes(self) -> None:
        for channel in self.all:
            if os.isatty(channel.outlet):
                with suppress(termios.error):
                    termios.tcsetwinsize(channel.outlet, termios.tcgetwinsize(channel.real))

    def _open(self, name: Literal["stdout", "stderr"], real: int) -> Channel:
        if self.raw and os.isatty(real):  # colours and progress bars look for a terminal
            outlet, inlet = os.openpty()
            modes = termios.tcgetattr(inlet)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(inlet, termios.TCSANOW, modes)
        else:
            outlet, inlet = os.pipe()
            with suppress(OSError):
                fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        return Channel(name, outlet, inlet, real)
