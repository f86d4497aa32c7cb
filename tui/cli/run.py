"""`cgtop CONFIG`, and the detached process behind it."""

import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from ...core.launch.script.target import Script
from ...core.runs.errors import BadRequest
from .. import signals
from ..process.invocation import own_rank
from .options import alert_option, has_terminal, overrides_argument, training_options
from .scripts import TakesScript

if TYPE_CHECKING:
    from subprocess import Popen

    from ..process.script.starting import ForkedScript

_START_UP_PATIENCE = 10.0  # seconds that --detach waits for the run to be built


@click.command(cls=TakesScript, short_help="Train a script or a config. The word `run` can be left out.")
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@overrides_argument
@training_options
def run(
    config: Path,
    overrides: tuple[str, ...],
    name: str | None,
    headless: bool,
    as_json: bool,
    detach: bool,
    resume: bool,
    on_alert: str | None,
    mode: str | None,
    script: Script | None = None,
) -> None:
    """Train SCRIPT.py as `python` would run it, or CONFIG, a YAML file.

    cgtop's options come before a script, and all that follows it is the script's. After a config,
    KEY=VALUE overrides a setting by its dotted path.

    The run is a process of its own, and outlives the dashboard and the terminal. With --headless, --json
    or no terminal it trains in the foreground instead; others can still attach.

    \b
    Examples:
      cgtop train.py --batch-size 64
      cgtop --name big --detach -m project.train lr=3e-4
      torchrun --nproc-per-node 2 -m cgtop.tui train.py
      cgtop model.yaml optimizer.init_args.lr=3e-4 precision=bf16
      cgtop model.yaml --name sweep-1 --detach
      cgtop model.yaml --headless --resume
      cgtop model.yaml --detach --on-alert 'mail -s training me@example.com'
      torchrun --nproc-per-node 2 -m cgtop.tui model.yaml parallel=ddp
    """
    rank = own_rank()
    if detach and rank is not None:
        raise click.UsageError("--detach does not work under torchrun. Use `devices: N`, or detach torchrun.")
    foreground = rank is not None or (not detach and (headless or as_json or not has_terminal()))
    if script is not None:
        _run_script(script, name, foreground, as_json, detach, resume, on_alert, mode != "eager")

    from ...core.config.loader import load_config
    from ..process.spawning import PARENT_RUN, claim_run, spawned
    from ..process.supervisor import Supervisor

    supervisor, overrides = Supervisor(), (*overrides, f"mode={mode}") if mode else overrides
    if not config.is_file():  # a pipe may never end
        signals.release()
    loaded = load_config(config, overrides)
    if not foreground:
        signal.signal(signal.SIGUSR1, lambda *_: None)  # meant for a run process, and this is only its viewer
        signals.release()
        claim = claim_run(loaded, overrides, name, resume)
        with spawned(claim, loaded, overrides, resume, on_alert) as process:
            sys.exit(_announce(process, claim.folder, as_json) if detach else _watch(claim.folder))

    supervisor.take_signals()
    if rank or (rank == 0 and PARENT_RUN in os.environ):
        from ..process.rank import serve_as_rank

        serve_as_rank(supervisor, rank, loaded, resume)

    from ..printing.printer import RunPrinter
    from ..process.hosting import host_run

    claim = claim_run(loaded, overrides, name, resume)
    sys.exit(
        host_run(supervisor, claim, loaded, overrides, resume, RunPrinter(as_json, past=False), on_alert)
    )


def _run_script(
    script: Script,
    name: str | None,
    foreground: bool,
    as_json: bool,
    detach: bool,
    resume: bool,
    on_alert: str | None,
    wants_graph: bool,
) -> NoReturn:
    from ..process.script.starting import ScriptRun

    if resume:
        raise BadRequest(
            f"--resume is for configs. Saving and resuming are the script's own: give {script.source} "
            "its option for that, after its name."
        )
    run = ScriptRun(script, name, on_alert, wants_graph)
    if foreground or script.asks_for_help:
        run.become(as_json)
    signal.signal(signal.SIGUSR1, lambda *_: None)  # meant for the script, and this is only its viewer
    with run.spawned() as (process, folder):
        status = _announce(process, folder, as_json) if detach else _watch(folder)
    sys.exit(status if status > 128 or (detach and not status) else process.exit_status(folder, status))


def _watch(folder: Path) -> int:
    from ...core.runs.local import LocalFeed
    from .attach import show_dashboard

    return show_dashboard(LocalFeed(folder), folder.name)


def _announce(process: "Popen[bytes] | ForkedScript", folder: Path, as_json: bool) -> int:
    """Returns once the run is built, so that a wrong `class_path` is heard of now and not tomorrow."""
    from ...core.runs.journal_reader import final_state
    from ...core.runs.summary import read_summary
    from ..printing.lines import exit_status, failure, json_line

    deadline = time.monotonic() + _START_UP_PATIENCE
    while (
        process.poll() is None and read_summary(folder).status == "starting" and time.monotonic() < deadline
    ):
        time.sleep(0.02)
    if process.poll() or read_summary(folder).status == "failed":
        state = final_state(folder)
        click.echo(failure(state), err=True)
        return exit_status(state.status)
    fields = {"type": "detached", "name": folder.name, "pid": process.pid, "folder": str(folder)}
    click.echo(json_line(fields) if as_json else folder.name)
    if not as_json:
        click.echo(f"Training in the background. Watch it: cgtop attach {shlex.quote(folder.name)}", err=True)
    return 0


@click.command(hidden=True)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("lock", type=int)
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@overrides_argument
@click.option("--resume", is_flag=True)
@alert_option
def host(
    folder: Path, lock: int, config: Path, overrides: tuple[str, ...], resume: bool, on_alert: str | None
) -> None:
    """Be the run process for FOLDER, whose lock is the inherited file descriptor LOCK."""
    from ...core.config.loader import load_config
    from ...core.runs.folder import Claim
    from ..process.hosting import host_run
    from ..process.supervisor import Supervisor

    supervisor = Supervisor()
    supervisor.take_signals()
    claim = Claim(folder, lock)
    sys.exit(host_run(supervisor, claim, load_config(config, overrides), overrides, resume, None, on_alert))


@click.command(hidden=True)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("pid", type=int)
@click.argument("command")
def died(folder: Path, pid: int, command: str) -> None:
    """Run the --on-alert COMMAND for FOLDER, whose run process PID ended without doing so."""
    from ..process.alerts import alert_of_death

    alert_of_death(folder, pid, command)
