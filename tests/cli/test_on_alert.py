"""`--on-alert`, for a run in the foreground or the background and for a viewer."""

import json
import os
import signal

import numpy as np
import pytest
from run_helpers import finish, invoke, steps, strict_json, wait_for, wait_for_steps

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.alerts import Alert
from cgtop.core.runs import alerting
from cgtop.core.runs.folder import find_run
from cgtop.core.runs.journal_reader import read_state
from cgtop.core.runs.serving.host import RunHost

KEEP = ("--on-alert", "cat >> alerts")


def alerts(shell, count=0):
    path = shell.folder / "alerts"
    wait_for(lambda: (path.read_text().count("\n") if path.exists() else 0) >= count)
    return strict_json(path.read_text()) if path.exists() else []


def kinds(shell, count=0):
    return [(each["kind"], each["step"]) for each in alerts(shell, count)]


def test_each_trouble_is_told_once_and_a_resume_repeats_none(shell):
    config, name = shell.scripted(steps=300, act="troubles"), "$(touch pwned) `touch pwned`"
    done = shell.run(config, "--json", "--name", name, *KEEP)
    assert kinds(shell) == [("nan", 12), ("overflow", 14), ("stalled", 14), ("finished", 300)]
    assert all(each.keys() == {"run", "step", "kind", "message"} for each in alerts(shell))
    assert {each["run"] for each in alerts(shell)} == {name}
    assert strict_json(done.stdout)[-1]["type"] == "summary" and not done.stderr

    shell.run(shell.scripted(steps=400), "--json", "--name", name, "--resume", *KEEP)
    shell.assert_no_process_left()
    assert kinds(shell)[4:] == [("finished", 400)]
    assert not (shell.folder / "pwned").exists()


def test_a_failing_command_is_reported_and_changes_no_exit_status(shell):
    command = ("--on-alert", "cat >> alerts; echo no route >&2; exit 7")
    done = shell.run(shell.scripted(steps=50), "--json", *command)
    assert (done.returncode, strict_json(done.stdout)[-1]["steps"]) == (0, 50)
    assert "`finished` exited with status 7: no route" in done.stderr

    shell.run(shell.scripted("b.yaml", act="fail"), "--detach", *command)
    shell.assert_no_process_left()
    assert kinds(shell) == [("finished", 50), ("failed", 10)]
    assert "model.py:3: \x1b[2Jboom" in alerts(shell)[1]["message"]
    assert "`failed` exited with status 7: no route" in invoke("logs", "b").stdout


def test_a_killed_run_is_told_of_though_its_worker_lives_on(shell):
    pid = json.loads(shell.run(shell.scripted(act="fork_worker"), "--detach", "--json", *KEEP).stdout)["pid"]
    wait_for(lambda: "worker" in invoke("logs", "a").stdout)
    os.kill(pid, signal.SIGKILL)
    (alert,) = alerts(shell, 1)
    assert (alert["kind"], alert["step"]) == ("failed", read_state(find_run("a"))[0].totals.step)
    assert "kill -9" in alert["message"]


def test_a_signal_to_the_group_gives_one_alert(shell):
    process = shell.start(shell.scripted(), "--json", *KEEP, start_new_session=True)
    wait_for_steps("a")
    os.killpg(process.pid, signal.SIGTERM)
    summary = strict_json(finish(process).stdout)[-1]
    shell.assert_no_process_left()
    assert kinds(shell) == [("finished", summary["steps"])]
    assert alerts(shell)[0]["message"].startswith("Stopped")


def test_a_viewer_tells_only_of_what_comes_after_it_has_attached(shell):
    host = RunHost.create("a")
    try:
        host.publish(ev.StatusChanged("running"))
        host.publish(ev.Steps.of(1, ("loss",), [[np.nan]], b"\2"))
        host.publish(steps(2, 20))
        host.flush()
        viewer = shell.start("attach", "a", "--json", "--on-alert", "cat >> alerts; exit 3")
        assert viewer.stdout.readline()
        host.publish(ev.Stalled(20, 30.0))
        assert any("exited with status 3" in line for line in iter(viewer.stdout.readline, ""))
        host.publish(ev.StatusChanged("failed", "boom"))
    finally:
        host.close()
    assert "`failed` exited with status 3" in finish(viewer).stderr
    assert shell.run("attach", "a", "--json", *KEEP).returncode == 1
    assert kinds(shell) == [("stalled", 20), ("failed", 20)]
    assert {each["run"] for each in alerts(shell)} == {"a"}


def test_a_viewer_tells_of_a_run_that_is_killed(shell):
    pid = json.loads(shell.run(shell.scripted(), "--detach", "--json").stdout)["pid"]
    viewer = shell.start("attach", "a", "--json", *KEEP)
    assert viewer.stdout.readline()
    os.kill(pid, signal.SIGKILL)
    assert finish(viewer).returncode == 1
    assert [each["kind"] for each in alerts(shell)] == ["failed"]


@pytest.mark.parametrize("length", [10, 10**6])
def test_a_command_that_hangs_holds_up_neither_the_next_nor_the_end(tmp_path, monkeypatch, length):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(alerting, "PATIENCE", 0.05)
    command = alerting.AlertCommand("while [ ! -e go ]; do sleep 0.01; done; cat > alert-$$")
    try:
        for kind in ("nan", "failed"):
            command.start("a", Alert(kind, 3, "\N{FIRE}" * length))
        command.settle()
        assert ["still running" in each.text for each in command.take_reports()] == [True, True]
    finally:
        (tmp_path / "go").touch()
    command.wait()
    told = [json.loads(path.read_text()) for path in tmp_path.glob("alert-*")]
    assert sorted(each["kind"] for each in told) == ["failed", "nan"]
    assert ("left out" in told[0]["message"]) == (length > 10)
