"""Telling a script from a config on the command line. All that follows a script is its own."""

import os
import re
import shlex
from contextlib import suppress

import click

from ...core.launch.script.target import Script
from ...core.runs.errors import BadRequest

_LAUNCHERS = re.compile(r"python[\d.]*|torchrun")


class TakesScript(click.Command):
    """Its first argument may be a script instead, which its function then gets as `script`."""

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        options, *config = super().collect_usage_pieces(ctx)
        return [options, "SCRIPT.py [ARG]... | -m MODULE [ARG]... |", *config]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, script = self._split(ctx, args)
        if script is None:
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, [*(each for each in own if each != "-u"), "--", script.source])
        ctx.params["script"] = script._replace(unbuffered="-u" in own)  # as in `python -u train.py`
        return rest

    def invoke(self, ctx: click.Context) -> object:
        if (script := ctx.params.get("script")) and not script.is_module:
            _refuse_unreadable(script.source)
        return super().invoke(ctx)

    def _split(self, ctx: click.Context, args: list[str]) -> tuple[list[str], Script | None]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        valued = {name for each in options if not each.is_flag for name in each.opts}
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] != "--" and args[at][:2] != "-m":
            at += 2 if args[at] in valued else 1
        own, rest = args[:at], args[at:]
        if rest and rest[0].startswith("-m"):
            module, *arguments = [rest[0][2:], *rest[1:]] if rest[0][2:] else rest[1:] or [""]
            if not module and not ctx.resilient_parsing:
                ctx.fail("-m needs a module's name, as in: cgtop -m project.train")
            return own, Script(module, tuple(arguments), is_module=True)
        source, *arguments = (rest[1:] if rest[:1] == ["--"] else rest) or [""]
        if _LAUNCHERS.fullmatch(os.path.basename(source)) and arguments and not ctx.resilient_parsing:
            ctx.fail(_advice(source, ctx, own, arguments))
        if not os.path.lexists(source) and os.path.isfile(f"{source}.py") and not ctx.resilient_parsing:
            ctx.fail(f"there is no file `{source}`. Did you mean `{source}.py`?")
        return (own, Script(source, tuple(arguments))) if is_script(source) else (args, None)


def is_script(path: str) -> bool:
    """By its suffix, or a first line such as a package's commands have."""
    is_named = path.lower().endswith(".py")
    if not is_named and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return re.match(rb"#!.*python", file.readline(500)) is not None
    return is_named


def _advice(launcher: str, ctx: click.Context, own: list[str], arguments: list[str]) -> str:
    if launcher.endswith("torchrun"):
        return "torchrun starts cgtop, as in: torchrun --nproc-per-node 2 -m cgtop.tui train.py"
    words = ["cgtop", *[ctx.info_name or ""] * (ctx.info_name != "run"), *own, *arguments]
    return f"cgtop takes the place of `{launcher}`: {shlex.join(words)}"


def _refuse_unreadable(path: str) -> None:
    try:
        if not os.path.exists(path) or not os.access(path, os.R_OK) or os.path.isdir(path):
            open(path, "rb").close()
    except OSError as error:
        from ...core.config.errors import did_you_mean

        others = []
        with suppress(OSError):
            others = [name for name in os.listdir(os.path.dirname(path) or ".") if name.endswith(".py")]
        hint = "" if os.path.exists(path) else did_you_mean(os.path.basename(path), others)
        raise BadRequest(f"{path}: cannot read the script: {error.strerror}.{hint}") from None
