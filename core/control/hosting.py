"""The run folder and socket of a run inside a user's own process."""

import os
import shlex
import sys
from itertools import count

from ..runs.errors import BadRequest
from ..runs.folder import runs_home
from ..runs.serving.host import RunHost
from ..stepping.peers import rank


def open_host(name: str | None) -> RunHost | None:
    """Only the first rank has one. A name that is taken gets a number, so that no run is overwritten."""
    if rank():
        return None
    script = getattr(sys.modules["__main__"], "__file__", "")
    free = name
    for number in count(2):
        try:
            if free is None or not _taken(free):
                host = RunHost.create(free, script)
                break
        except BadRequest:
            if free is None or not _taken(free):  # otherwise another process took it meanwhile
                raise
        free = f"{name}-{number}"
    if host.name != name:
        taken = "" if name is None else f"a run named `{name}` exists. "
        print(f"cgtop: {taken}Watch this one with: cgtop attach {shlex.quote(host.name)}", file=sys.stderr)
    return host


def _taken(name: str) -> bool:
    return os.path.isdir(runs_home()) and name in os.listdir(runs_home())
