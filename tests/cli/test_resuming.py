"""What `--resume` may write to, and the manual's Slurm script."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from run_helpers import entry, finish, invoke, steps, wait_for_steps

from cgtop.core.config.loader import load_config
from cgtop.core.protocol import events as ev
from cgtop.core.runs.serving.host import RunHost
from cgtop.tui.process.spawning import claim_run


def stored(host, checkpoint):
    host.publish(steps(1, 30))
    host.publish(ev.StatusChanged("finished"))
    host.close()
    if checkpoint:
        (host.folder / "checkpoints").mkdir()
        (host.folder / "checkpoints" / f"step-{checkpoint}.pt").touch()
    return contents(host.folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_run(shell, checkpoint):
    config = load_config(shell.folder / shell.scripted(steps=20), ())
    return stored(RunHost(claim_run(config, (), "x", False), str(config.path)), checkpoint)


@pytest.mark.parametrize("checkpoint", [None, 30])
def test_a_scripts_run_is_refused_and_untouched(shell, checkpoint):
    before = stored(RunHost.create("x", "train.py"), checkpoint)
    result = shell.run(shell.scripted(steps=20), "--resume", "--name", "x")
    assert result.returncode == 2 and "train.py" in result.stderr and "another --name" in result.stderr
    assert contents(entry("x").folder) == before


@pytest.mark.parametrize(
    ("checkpoint", "arguments"), [(None, ["b.yaml"]), (10, ["b.yaml"]), (None, ["a.yaml", "seed=1"])]
)
def test_another_configs_steps_are_not_discarded(shell, checkpoint, arguments):
    before = config_run(shell, checkpoint)
    shell.scripted("b.yaml", steps=20)
    result = shell.run(*arguments, "--resume", "--name", "x")
    assert result.returncode == 2 and f"steps {(checkpoint or 0) + 1} to 30" in result.stderr
    assert contents(entry("x").folder) == before


@pytest.mark.parametrize(("checkpoint", "override"), [(None, "steps=20"), (10, "seed=1")])
def test_the_same_config_starts_afresh_or_goes_on_with_a_change(shell, checkpoint, override):
    config_run(shell, checkpoint)
    assert shell.run("a.yaml", override, "--resume", "--name", "x").returncode == 0
    assert entry("x").step == 20


@pytest.mark.parametrize("end", ["time limit", "scancel", "both", "ctl stop", "finish", "failure"])
def test_the_slurm_script_requeues_only_at_the_time_limit(shell, cgtop_home, end):
    manual = (Path(__file__).parents[2] / "docs" / "runs.md").read_text()
    (script,) = re.findall(r"^#!/bin/bash\n#SBATCH.*?(?=^```)", manual, re.MULTILINE | re.DOTALL)
    scontrol, called = shell.folder / "scontrol", shell.folder / "called"
    scontrol.write_text('#!/bin/sh\necho "$@" $(cat cgtop-runs/runs/linear/saved) >> called\n')
    scontrol.chmod(0o755)
    Path(os.environ["CGTOP_HOME"]).mkdir(exist_ok=True)
    (shell.folder / "cgtop-runs").symlink_to(os.environ["CGTOP_HOME"])
    path = os.pathsep.join([str(shell.folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    shell.env |= {"PATH": path, "HOME": str(shell.folder), "SLURM_JOB_ID": "77"}
    shell.scripted("linear.yaml", 20 if end == "finish" else None, act="fail" if end == "failure" else None)
    job = shell.start("-c", script, command=["bash"], start_new_session=True)
    if end not in ("finish", "failure"):
        wait_for_steps("linear")
    if end in ("scancel", "both"):
        os.killpg(job.pid, signal.SIGTERM)
    if end in ("time limit", "both"):
        job.send_signal(signal.SIGUSR1)
    if end == "ctl stop":
        invoke("ctl", "linear", "stop")
    assert finish(job).returncode == (end == "failure")
    assert entry("linear").status == {"finish": "finished", "failure": "failed"}.get(end, "stopped")
    requests = called.read_text() if called.exists() else ""
    assert requests == (f"requeue 77 {entry('linear').step}\n" if end == "time limit" else "")
