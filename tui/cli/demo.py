"""`cgtop demo`: the configs, and the script, that ship with the package."""

import difflib
import os
import re
import shlex
import shutil
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ...core.launch.script.target import Script
from ...core.runs.errors import BadRequest, RunError
from .demo_sizes import cut_down
from .options import overrides_argument, training_options
from .run import run


def _demos() -> dict[str, Path]:
    spec = find_spec("cgtop.demo_configs")
    folders = spec.submodule_search_locations or () if spec else ()
    found = (
        path for folder in folders for kind in ("script.py", "*.yaml") for path in Path(folder).glob(kind)
    )
    return {path.stem: path for path in sorted(found)}


def _complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in _demos() if name.startswith(incomplete)]


@click.command(short_help="Run a demo, or copy one out to edit.")
@click.argument("demo_name", default="linear", metavar="[NAME]", shell_complete=_complete)
@overrides_argument
@click.option("--list", "listing", is_flag=True, help="List the demos.")
@click.option(
    "--copy",
    type=click.Path(file_okay=False, path_type=Path),
    is_flag=False,
    flag_value=".",
    metavar="[FOLDER]",
    help="Copy the demo's files there (default: here), and do not run it.",
)
@training_options
@click.pass_context
def demo(
    ctx: click.Context,
    demo_name: str,
    overrides: tuple[str, ...],
    listing: bool,
    copy: Path | None,
    **options: Any,
) -> None:
    """Train the demo called NAME (default: linear), or copy it out to edit.

    `script` is an ordinary PyTorch script, and the others are configs.
    Without a GPU it is cut down to about a minute, unless you set `steps` or `epochs`.

    \b
    Examples:
      cgtop demo
      cgtop demo script
      cgtop demo gpt steps=2000
      cgtop demo mlp --copy
    """
    demos = _demos()
    if listing:
        for name, path in demos.items():
            click.echo(f"{name:{max(map(len, demos))}}  {_first_sentence(path)}")
        return
    if str(copy) in demos and ctx.get_parameter_source("demo_name") is ParameterSource.DEFAULT:
        demo_name, copy = str(copy), Path()  # `--copy mlp` means the demo, not a folder
    if "=" in demo_name:
        demo_name, overrides = "linear", (demo_name, *overrides)
    if not (config := demos.get(demo_name.removesuffix(".yaml").removesuffix(".py"))):
        close = difflib.get_close_matches(demo_name, demos, 1)
        advice = f"Did you mean `{close[0]}`?" if close else f"The demos are {', '.join(demos)}."
        raise BadRequest(f"there is no demo `{demo_name}`. {advice}")
    if copy is None and config.suffix == ".py":
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        script = Script(str(config), tuple(f"--{each}" for each in overrides))
        ctx.invoke(run, config=config, overrides=(), script=script, **options)
    elif copy is None:
        if smaller := cut_down(config.stem, overrides):
            click.echo(f"Without a GPU, the demo is cut down: {shlex.join(smaller)}", err=True)
            # At these sizes more threads only wait for each other, which on a busy machine takes long.
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        ctx.invoke(run, config=config, overrides=(*smaller, *overrides), **options)
    else:
        _copy(config, Path(copy))


def _first_sentence(config: Path) -> str:
    lines = takewhile(lambda line: line.startswith(("#", '"')), config.read_text("utf-8").splitlines())
    return re.split(r"(?<=\.) ", " ".join(line.lstrip('#" ') for line in lines))[0]


def _copy(config: Path, folder: Path) -> None:
    named = re.findall(r"([\w-]+\.py):", config.read_text("utf-8"))
    files = [config, *(path for name in dict.fromkeys(named) if (path := config.parent / name).is_file())]
    try:
        for file in files:
            if (target := folder / file.name).exists() and target.read_bytes() != file.read_bytes():
                raise BadRequest(f"{target} exists, and differs from the demo's. Nothing was copied.")
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            if not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise RunError(f"cannot write {error.filename}: {error.strerror}") from None
    names = " and ".join(file.name for file in files)
    click.echo(f"Copied {names}. Train it: cgtop {shlex.quote(str(folder / config.name))}")
