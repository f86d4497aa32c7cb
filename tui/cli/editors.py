"""`cgtop schema` and `cgtop completion`: what an editor and a shell need to help with typing."""

import json

import click
from click.shell_completion import get_completion_class

from . import stdout


@click.command(short_help="Print the JSON Schema of a config.")
def schema() -> None:
    """Print the JSON Schema of a config, for an editor to check and complete it.

    \b
      cgtop schema > cgtop.schema.json
    and, as the config's first line:
      # yaml-language-server: $schema=cgtop.schema.json
    """
    from ...core.config.json_schema import json_schema

    stdout.echo(json.dumps(json_schema(), indent=2))


@click.command(short_help="Print the completion script for a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options, runs and demos in a shell.

    \b
      eval "$(cgtop completion bash)"      # in ~/.bashrc; the same for zsh
      cgtop completion fish | source       # in ~/.config/fish/config.fish
    """
    completer = get_completion_class(shell)
    assert completer
    stdout.echo(completer(ctx.find_root().command, {}, "cgtop", "_CGTOP_COMPLETE").source())
