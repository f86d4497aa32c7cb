"""A command that watches or steers a run exits 0 only if that is the truth."""

import os
import signal
from contextlib import closing

import pytest
from run_helpers import entry, finish, invoke, steps, wait_for_steps

from cgtop.core.protocol import events as ev
from cgtop.core.runs.folder import Claim
from cgtop.core.runs.journal_reader import read_state
from cgtop.core.runs.serving.host import RunHost
from cgtop.tui.cli import ctl


def test_followers_exit_1_when_the_run_is_killed(shell):
    shell.run(shell.scripted(), "--detach")
    wait_for_steps("a")
    followers = [shell.start("logs", "a", "-f"), shell.start("attach", "a", "--headless")]
    for follower in followers:
        follower.stdout.readline()
    os.kill(read_state(entry("a").folder)[0].started.pid, signal.SIGKILL)
    assert [finish(follower).returncode for follower in followers] == [1, 1]


def test_following_logs_gives_the_status_of_the_last_process():
    for status, expected in [("failed", 1), ("stopped", 0), ("failed", 1), ("finished", 0)]:
        with closing(RunHost(Claim.new("a", reuse=True))) as host:
            host.publish(ev.StatusChanged(status))
        assert (invoke("logs", "a", "-f").exit_code, invoke("logs", "a").exit_code) == (expected, 0)


@pytest.mark.parametrize("command", ["attach a --json", "logs a", "export a", "ls"])
def test_output_that_cannot_be_written_exits_1(shell, command):
    with closing(RunHost.create("a")) as host:
        host.publish(steps(1, 3))
    shell.env.pop("PYTHONUNBUFFERED", None)
    with open("/dev/full", "w") as full:
        result = shell.run(*command.split(), stdout=full)
    assert result.returncode == 1 and result.stderr.count("No space left") == 1, result.stderr


@pytest.mark.parametrize("action", ["checkpoint", "verify", "pause"])
def test_a_run_that_ends_before_it_acts_is_no_success(action):
    with closing(RunHost.create("a")) as host:
        host.publish(ev.StatusChanged("running"))
        host.on_command = lambda command: host.publish(ev.StatusChanged("finished"))
        result = invoke("ctl", "a", action)
    assert (result.exit_code, result.stderr) == (1, f"the run finished before it acted on `{action}`\n")


@pytest.mark.parametrize(("action", "status"), [("checkpoint", 1), ("stop", 1), ("verify", 1), ("pause", 0)])
def test_a_command_that_stays_queued_does_not_pass_for_a_save(monkeypatch, action, status):
    monkeypatch.setitem(ctl._PATIENCE, action, 0.05)
    with closing(RunHost.create("a")) as host:
        host.publish(ev.StatusChanged("running"))
        result = invoke("ctl", "a", action)
    assert result.exit_code == status and "has not acted on it yet" in result.stderr
