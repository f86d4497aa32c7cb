"""Options and arguments that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
headless_option = click.option("--headless", is_flag=True, help="Print plain lines, with no dashboard.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
alert_option = click.option(
    "--on-alert",
    metavar="COMMAND",
    help="Run this in a shell on NaN, overflow, a stall, failure and the end, with JSON on its input.",
)


def complete_run(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    from ...core.runs.folder import all_folders

    return [folder.name for folder in all_folders() if folder.name.startswith(incomplete)]


run_argument = click.argument("run", shell_complete=complete_run)


def training_options(command: F) -> F:
    for option in (
        alert_option,
        click.option("--resume", is_flag=True, help="Go on from the latest checkpoint, if there is one."),
        click.option("--detach", is_flag=True, help="Train in the background, and print the run's name."),
        click.option(
            "--mode", type=click.Choice(["graph", "eager"]), help="With `eager`, cgtop only watches."
        ),
        json_option,
        headless_option,
        click.option("--name", shell_complete=complete_run, help="Name the run. Default: after the file."),
    ):
        command = option(command)
    return command


def list_options(command: F) -> F:
    orders = click.Choice(["best", "last", "loss", "speed", "step", "name", "updated"])
    words = "Only runs that match every word: a part of the name, status or host, or KEY=VALUE."
    for option in (
        click.option("--filter", "query", default="", metavar="WORDS", help=words),
        click.option("--reverse", is_flag=True, help="Turn the order round."),
        click.option(
            "--sort", "order", type=orders, help="The best first. `best` and `last` are validation."
        ),
    ):
        command = option(command)
    return command


def ssh_options(command: F) -> F:
    for flag, default, help_text in (
        ("--remote-command", "cgtop", "How the remote shell starts cgtop."),
        ("--ssh", "ssh", "The ssh command, with any options."),
    ):
        variable = "CGTOP_" + flag[2:].upper().replace("-", "_")
        command = click.option(
            flag, default=default, metavar="COMMAND", envvar=variable, show_envvar=True, help=help_text
        )(command)
    return command


def has_terminal() -> bool:
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"
