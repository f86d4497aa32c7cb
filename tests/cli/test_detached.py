"""Runs in the background, and the commands that manage them."""

import os
import re
import signal
import sys

import pytest
from run_helpers import entry, finish, invoke, strict_json, wait_for, wait_for_steps

from cgtop.core.runs.journal_reader import read_state
from cgtop.core.runs.listing import list_runs


def pid_of(name):
    return read_state(entry(name).folder)[0].started.pid


def test_a_detached_run_is_listed_steered_stopped_and_removed(shell):
    (shell.folder / "random.py").write_text("raise SystemExit('the working folder shadowed the library')")
    started = shell.run(
        shell.scripted(), "--detach", "--name", "my run", command=[sys.executable, "-Pm", "cgtop.tui"]
    )
    (shell.folder / "random.py").unlink()
    assert (started.returncode, started.stdout) == (0, "my run\n")
    viewer, follower = shell.start("attach", "--json"), shell.start("logs", "my", "-f")

    def after(*command):
        assert invoke("ctl", "my", *command).exit_code == 0
        (listed,) = strict_json(invoke("ls", "--json").stdout)
        return listed["name"], listed["status"], listed["mode"]

    wait_for_steps("my run")
    assert after("eager") == ("my run", "running", "eager")
    assert after("graph") == ("my run", "running", "graph")
    assert after("pause") == ("my run", "paused", "graph")
    assert "checkpoint at step" in invoke("ctl", "my", "checkpoint").stdout
    assert after("lr", "0.25") == ("my run", "paused", "graph")
    refused = invoke("ctl", "my", "verify")
    assert (refused.exit_code, refused.stderr) == (1, "warning: nothing to verify\n")
    assert after("resume") == ("my run", "running", "graph")
    assert after("eager") == ("my run", "running", "eager")
    assert re.search(r"my run +running +[\d,]+ +eager", invoke("ls").stdout)
    assert "still running" in invoke("rm", "my").stderr
    assert (invoke("ctl", "my", "stop").output, entry("my run").status) == ("", "stopped")

    summary = strict_json(finish(viewer).stdout)[-1]
    assert (summary["status"], summary["steps"], summary["lr"]) == ("stopped", entry("my run").step, 0.25)
    assert finish(follower).stdout == invoke("logs", "my").stdout
    refused = invoke("ctl", "my", "pause")
    assert refused.exit_code == 1 and "not running" in refused.stderr
    shell.assert_no_process_left()
    assert invoke("rm", "my").exit_code == 0 and "No runs yet" in invoke().stdout


def test_detach_reports_a_failed_start_but_does_not_wait_out_a_slow_one(shell, monkeypatch):
    result = shell.run(shell.scripted(act="reject"), "--detach")
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "a.yaml:2: no such class\n")

    config = shell.folder / shell.scripted("slow.yaml", importing="never")
    for name in ("PYTHONPATH", "CGTOP_TEST"):
        monkeypatch.setenv(name, shell.env[name])
    monkeypatch.setattr("cgtop.tui.cli.run._START_UP_PATIENCE", 0.1)
    assert (invoke(config, "--detach").stdout, entry("slow").status) == ("slow\n", "starting")
    assert (invoke("ctl", "slow", "stop").exit_code, entry("slow").status) == (0, "stopped")


def test_a_run_that_ignores_stop_is_named_by_its_pid(shell, monkeypatch):
    monkeypatch.setattr("cgtop.tui.cli.ctl._PATIENCE", {"stop": 0.1})
    shell.run(shell.scripted(act="hang"), "--detach")
    wait_for_steps("a")
    assert invoke("ctl", "a", "stop").stderr.endswith(f"kill -9 {pid_of('a')}\n")


def test_a_killed_run_is_failed_even_while_its_worker_lives(shell):
    shell.run(shell.scripted(act="fork_worker"), "--detach")
    wait_for(lambda: "worker" in invoke("logs", "a").stdout)
    viewer = shell.start("attach", "a")
    viewer.stdout.readline()
    os.kill(pid_of("a"), signal.SIGKILL)
    result = finish(viewer)
    assert result.returncode == 1 and "was killed" in result.stderr
    assert entry("a").status == "failed"
    resumed = shell.run("a.yaml", "--resume", "--name=a", "steps=10", "model.init_args.act=null", "--json")
    assert resumed.returncode == 0 and '"failed"' not in resumed.stdout
    assert re.search(r"failed: .* was killed.*finished", invoke("logs", "a").stdout, re.DOTALL)


INTERRUPTED = """
import os, signal, sys
event, name = sys.argv.pop(1), sys.argv.pop(1)
def interrupt(happened, arguments):
    if happened == event and str(arguments[0]).startswith(name):
        os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
from cgtop.tui.__main__ import main
sys.addaudithook(interrupt)
main()
"""


@pytest.mark.parametrize(
    ("moment", "statuses"),
    [(["import", "click"], []), (["import", "ruamel"], []), (["subprocess.Popen", ""], ["stopped"])],
)
def test_ctrl_c_in_the_first_moments_is_quiet_and_leaves_nothing_running(shell, moment, statuses):
    command = [sys.executable, "-c", INTERRUPTED, *moment]
    result = shell.run(shell.scripted(importing="never"), "--detach", command=command)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")
    shell.assert_no_process_left()
    assert [each.status for each in list_runs()] == statuses


def test_viewers_never_import_torch(shell):
    shell.run(shell.scripted(steps=10))
    shell.env.pop("PYTHONPATH")
    for command in (["attach", "a"], ["export", "a"], ["--help"]):
        result = shell.run(*command, command=[sys.executable, "-Ximporttime", "-m", "cgtop.tui"])
        assert result.returncode == 0 and re.search(r"\| +click$", result.stderr, re.MULTILINE)
        assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("fate", ["hang up", "freeze"])
def test_the_run_outlives_its_dashboard(shell, fate):
    terminals = pytest.importorskip("terminal")
    config = shell.scripted()
    marks = {name: shell.env[name] for name in ("PYTHONPATH", "CGTOP_TEST")}
    with terminals.Terminal(terminals.CGTOP, config, cwd=shell.folder, **marks) as terminal:
        terminal.expect("GRAPH")
        terminal.type("m")
        terminal.expect("EAGER")
        if fate == "freeze":
            terminal.process.send_signal(signal.SIGSTOP)
        else:
            terminal.hang_up()
            terminal.wait()
        step = entry("a").step
        wait_for(lambda: entry("a").step > step + 100)
        assert invoke("ctl", "a", "stop").exit_code == 0
    shell.assert_no_process_left()
