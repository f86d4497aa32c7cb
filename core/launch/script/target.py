"""A user's script, and the command that starts it in a fresh interpreter."""

import json
import re
import sys
from typing import NamedTuple

# It binds no name, since `__main__` is to be the script's. The working folder may hold a `json.py`.
_BOOT = (
    "__import__('sys').flags.safe_path or __import__('sys').path.pop(0); "
    f"__import__('{__package__}.boot', fromlist=['main']).main()"
)


class Script(NamedTuple):
    source: str  # a file as it was typed, or a module's dotted name
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    unbuffered: bool = False  # `-u`

    @property
    def asks_for_help(self) -> bool:
        return self.arguments[-1:] in (("-h",), ("--help",))

    @property
    def words(self) -> list[str]:
        """As they would follow `python`."""
        return [*["-m"] * self.is_module, self.source, *self.arguments]


class BootPlan(NamedTuple):
    """What cgtop does in the script's process. Numbers of files are inherited descriptors."""

    wants_graph: bool = True
    link: int | None = None  # a socket to whoever keeps the run; only the first rank has one
    folder: str | None = None
    streams: tuple[tuple[int, int], ...] = ()  # for stdout and stderr: where to read it, and the real one
    has_input: bool = True
    all_ranks: bool = False  # every rank was started through cgtop
    most_steps: int | None = None
    timings: str | None = None  # a file for the bench's record
    plain: bool = False  # for the bench: nothing but that record


def boot_command(script: Script, plan: BootPlan) -> list[str]:
    settings = json.dumps(plan, separators=(",", ":"))
    flags = [*interpreter_flags(), *["-u"] * script.unbuffered]
    return [sys.executable, *flags, "-c", _BOOT, settings, *script.words]


def booted() -> tuple[Script, BootPlan]:
    """In the process of a `boot_command`."""
    settings = json.loads(sys.argv[1])
    is_module = sys.argv[2] == "-m"
    source, *arguments = sys.argv[2 + is_module :]
    return Script(source, tuple(arguments), is_module), BootPlan(*settings)


def interpreter_flags() -> list[str]:
    """This Python's own options, such as torchrun's `-u`."""
    flags = sys.orig_argv[1 : max(1, len(sys.orig_argv) - len(sys.argv))]
    if flags and (joined := re.fullmatch(r"-([a-zA-VYZ]*)[cm]", flags[-1])):
        flags[-1:] = [f"-{joined[1]}"] * bool(joined[1])
    return flags
