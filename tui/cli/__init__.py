"""The command line. Each command is imported when it is called, so none waits for another's libraries."""

import difflib
import glob
import io
import os
import sys
from importlib import import_module
from typing import Any

import click
from click.shell_completion import CompletionItem

from ...core.config.errors import ConfigError
from ...core.runs.errors import BadRequest, RunError
from .. import signals
from ..process import invocation

_COMMANDS = {
    "run": "run",
    "demo": "demo",
    "attach": "attach",
    "ls": "ls",
    "show": "show",
    "compare": "show",
    "ctl": "ctl",
    "logs": "logs",
    "export": "export",
    "rm": "rm",
    "check": "check",
    "bench": "bench",
    "schema": "editors",
    "completion": "editors",
}
_INTERNAL = {"host": "run", "died": "run", "relay": "attach", "hosts": "ls", "answer": "answer"}
_TRAINING = ("run", "demo", "host")
_OWN_OPTIONS = ("-h", "--help", "--version")
_LIST_FLAGS = ("--json", "--reverse")
_LIST_OPTIONS = ("--ssh", "--remote-command", "--sort", "--filter")


def _names_hosts(args: list[str]) -> bool:
    """Whether the first word that is not one of the list's options is HOST:."""
    words = iter(args)
    for word in words:
        if word in _LIST_OPTIONS:
            next(words, None)
        elif word not in _LIST_FLAGS and word.partition("=")[0] not in _LIST_OPTIONS:
            return word.endswith(":") and not os.path.exists(word)
    return False


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        module = (_COMMANDS | _INTERNAL).get(name)
        return getattr(import_module(f"{__name__}.{module}"), name) if module else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        if args[:1] == ["help"]:
            args = [*args[1:2], "--help"]
        if _names_hosts(args):
            args = ["hosts", *args]
        elif args and args[0] not in (*_COMMANDS, *_INTERNAL, *_OWN_OPTIONS):
            close = difflib.get_close_matches(args[0], _COMMANDS, 1)
            if close and args[0].isalpha() and not os.path.exists(args[0]) and not ctx.resilient_parsing:
                ctx.fail(f"`{args[0]}` is neither a command nor a file. Did you mean `{close[0]}`?")
            args = ["run", *args]
        if args[:1] in (["run"], ["demo"]):
            invocation.remember(given)
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if commands := super().shell_complete(ctx, incomplete):
            return commands + [
                CompletionItem(path)
                for suffix in ("py", "y*ml")
                for path in glob.glob(f"{glob.escape(incomplete)}*.{suffix}")
            ]
        return [CompletionItem(incomplete, type="file")]

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack `µ`, or a run's name
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click leaves quietly
            raise
        except (ConfigError, RunError, OSError) as error:
            from ..text import plain

            click.echo(plain(str(error)), err=True)
            ctx.exit(2 if isinstance(error, ConfigError | BadRequest) else 1)
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="SCRIPT.py [ARG]... | CONFIG [KEY=VALUE]... | HOST:... | COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="cgtop", message="cgtop %(version)s")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Train a PyTorch script or config by replaying its steps as CUDA graphs, and watch it live.

    \b
    Examples:
      cgtop train.py --lr 3e-4              run a script as `python` would, in the dashboard
      cgtop check train.py                  say which of its lines cost time
      cgtop demo                            train the linear demo, in the dashboard
      cgtop model.yaml steps=5000           train a config, with an override
      cgtop model.yaml --detach --name big  train in the background
      cgtop model.yaml --headless --resume  train in the foreground, from the last checkpoint
      cgtop check model.yaml                say which line keeps the step from being captured
      cgtop attach gpu17:big                watch a run on another machine
      cgtop compare model model-2           see what differed, and which run did better
      cgtop gpu1: gpu2:                     see the runs and GPUs of several machines
      cgtop                                 pick a run to watch, or several to overlay

    Runs live under $CGTOP_HOME (default ~/.local/state/cgtop). Exit status: 0 done, 1 the run failed or
    `check` found an error, 2 bad usage or config. A script's exit status is its own.
    """
    if ctx.invoked_subcommand not in _TRAINING:
        signals.release()
    if ctx.invoked_subcommand is None:
        from .attach import choose_here

        ctx.exit(choose_here())
