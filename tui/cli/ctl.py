"""`cgtop ctl`: give a run one command, and wait until it has acted."""

import math
import sys
import time
from contextlib import closing
from typing import get_args

import click

from ...core.protocol import events as ev
from ...core.protocol.commands import Action, Command
from ...core.protocol.state import RunState
from ...core.runs.errors import RunError
from ...core.runs.feed import Feed
from .. import text
from .attach import open_feed
from .options import run_argument, ssh_options

_ANSWERS: dict[Action, type | tuple[type, ...]] = {
    "checkpoint": ev.Checkpointed,
    "verify": ev.Verified,
    "profile": ev.Profiled,
    "recapture": (ev.Captured, ev.ModeChanged),
    "lr": ev.Message,
}
_LINK_PATIENCE = 20.0
_PATIENCE = {"stop": 120.0, "verify": 60.0, "profile": 60.0}  # seconds; 10 for the others
_RELIED_ON = ("checkpoint", "stop", "verify")  # exit status 0 says that the weights are saved, or right
_WORTH_WAITING = ("checkpointing", "verifying", "profiling")  # phases


@click.command(
    short_help="Pause, stop, checkpoint or steer a live run.",
    context_settings={"ignore_unknown_options": True},  # a negative VALUE is no option
)
@run_argument
@click.argument("action", type=click.Choice(get_args(Action)), metavar="ACTION")
@click.argument("value", type=float, required=False)
@ssh_options
def ctl(run: str, action: Action, value: float | None, ssh: str, remote_command: str) -> None:
    """Give RUN, or HOST:RUN, a command, and return once it has acted.

    \b
    Actions:
      eager, graph    switch the mode
      recapture       reload edited code, and capture again
      pause, resume
      checkpoint      save now
      stop            save, then end the run
      lr VALUE        scale the schedule so that the learning rate is now VALUE
      verify          compare replayed steps with eager ones; exit status 1 if they differ
      profile         time each kernel
    """
    if action != "lr" and value is not None:
        raise click.UsageError(f"`{action}` takes no value.")
    if action == "lr" and (value is None or not 0 <= value < math.inf):
        raise click.UsageError("`lr` needs a finite value of 0 or more, as in: cgtop ctl RUN lr 3e-4")
    with closing(open_feed(run, ssh, remote_command)) as feed:
        state = _await_link(feed, run)
        if not feed.send(Command(action, value)):
            raise RunError(f"cannot reach `{run}`: the connection was lost")
        _await_effect(feed, state, action)


def _await_link(feed: Feed, run: str) -> RunState:
    state, deadline = RunState(), time.monotonic() + _LINK_PATIENCE
    while True:
        link = feed.link
        for event in feed.poll():
            state.apply(event)
        if state.ended:
            raise RunError(f"`{run}` is not running: it has {state.status.status}")
        if link.state == "live" and state.started:
            return state
        if link.state in ("read-only", "ended") or time.monotonic() > deadline:
            where = f" on {link.host}" if link.host else ""
            raise RunError(f"cannot reach `{run}`{where}: {link.detail or 'it does not answer'}")
        time.sleep(0.02)


def _holds(state: RunState, action: Action) -> bool:
    """For the commands that bring about a state; the others are answered by an event."""
    paused = state.status.status == "paused"
    if action in ("eager", "graph"):
        ran = state.ran_as == action or paused or bool(state.mode.fallback)
        return state.mode.wanted == action and ran
    if action == "recapture":
        return paused or state.mode.wanted == "eager"
    return paused if action == "pause" else action == "resume" and not paused


def _refuses(event: ev.Event, action: Action) -> bool:
    """A driver that cannot do what was asked says so in a warning."""
    if isinstance(event, ev.Verified):
        return action == "verify" and not event.same
    return isinstance(event, ev.Message) and event.level != "info" and action != "stop"


def _is_working_on_it(feed: Feed, state: RunState) -> bool:
    return feed.link.state == "live" and bool(state.phases) and state.phases[-1].name in _WORTH_WAITING


def _await_effect(feed: Feed, state: RunState, action: Action) -> None:
    asked, deadline = state.updated, time.monotonic() + _PATIENCE.get(action, 10.0)
    while time.monotonic() < deadline or _is_working_on_it(feed, state):
        time.sleep(0.02)
        link = feed.link
        for event in feed.poll():
            state.apply(event)
            if event.time <= asked:  # the history comes again when the run ends, or the link is renewed
                continue
            if state.status.status == "starting":  # what is said while the run is built answers nothing
                continue
            if _refuses(event, action):
                raise RunError(text.describe(event))
            if isinstance(event, _ANSWERS.get(action, ())):
                click.echo(text.describe(event, state.on_tape))
                return
            if isinstance(event, ev.Message):
                click.echo(text.describe(event))
                asked = event.time
        if state.status.status == "failed":
            raise RunError(f"the run failed: {state.status.cause}")
        if link.state == "ended" and not state.ended:
            raise RunError(f"the run was lost before it acted on `{action}`: {link.detail}")
        if link.state == "ended" if action == "stop" else _holds(state, action):
            return
        if state.ended and action != "stop":
            raise RunError(f"the run {state.status.status} before it acted on `{action}`")
    doing = f" (it is {text.one_line(state.phases[-1].name)})" if state.phases else ""
    click.echo(f"sent `{action}`; the run has not acted on it yet{doing}", err=True)
    if action == "stop" and state.started:
        where = f", on {feed.link.host}" if feed.link.host else ""
        click.echo(f"To end it without a checkpoint{where}: kill -9 {state.started.pid}", err=True)
    if action in _RELIED_ON:
        sys.exit(1)
