"""Signals to a whole process group, as `timeout`, a terminal and Slurm send them."""

import json
import os
import shutil
import signal
import sys

import pytest
from paths import SCRIPTS
from run_helpers import entry, finish, wait_for, wait_for_steps

from cgtop.core.runs.journal_reader import final_state

CONFIG = """
model: {class_path: "time.py:Net"}
loss: torch.nn.MSELoss
data: {class_path: "time.py:own_loader"}
validate: {data: {class_path: "time.py:held_out"}, every: 20}
optimizer: {class_path: "time.py:optimizer"}
checkpoint: {every: 30}
device: cpu
"""
OUR_LOADER = 'data={class_path: "time.py:Rows", batch_size: 4, num_workers: 1}'


def train(shell, *cases):
    """Each run also gets SIGHUP and SIGUSR1 in every phase that it passes."""
    shutil.copy(SCRIPTS / "signalled" / "time.py", shell.folder)
    (shell.folder / "a.yaml").write_text(CONFIG)
    runs = [
        [
            {"SIGNAL_AT": f"{phase} {last}", "START_METHOD": method, "RUN": phase},
            ["a.yaml", "--name", phase, *overrides],
        ]
        for phase, last, method, *overrides in cases
    ]
    result = shell.run(*map(json.dumps, runs), command=[sys.executable, SCRIPTS / "signalled_runs.py"])
    assert result.stdout.split() == ["0"] * len(cases), result.stderr
    assert "Traceback" not in result.stderr and "Warning" not in result.stderr, result.stderr
    for phase, *_ in cases:
        folder = entry(phase).folder
        state = final_state(folder)
        assert state.status.status == "stopped"
        assert state.totals.step or phase in ("building", "warmup")
        if state.totals.step:
            assert (folder / "checkpoints" / f"step-{state.totals.step}.pt").exists()
    shell.assert_no_process_left()


@pytest.mark.slow
def test_forked_workers_outlive_the_last_checkpoint_in_every_phase(shell):
    train(
        shell,
        ("building", "SIGTERM", "fork"),
        ("warmup", "SIGTERM", "fork"),
        ("training", "SIGTERM", "fork"),
        ("validating", "SIGINT", "fork"),
        ("paused", "SIGTERM", "fork", OUR_LOADER),
        ("checkpointing", "SIGTERM", "fork", OUR_LOADER),
    )


@pytest.mark.slow
def test_so_do_spawned_workers_and_those_of_a_fork_server(shell):
    train(shell, ("training", "SIGINT", "forkserver"), ("validating", "SIGTERM", "spawn", OUR_LOADER))


@pytest.mark.slow
def test_so_do_ranks_and_their_workers(shell):
    train(shell, ("training", "SIGTERM", "fork", "devices=2", "parallel=ddp"))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_obeys_only_its_parent_and_ends_with_it(shell, method):
    result = shell.run(method, command=[sys.executable, SCRIPTS / "worker_kinds.py"], start_new_session=True)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, f"{-signal.SIGTERM}\n"), result.stderr
    shell.assert_no_process_left()


def signalled_while_loading(shell, number, *arguments):
    """The signal comes as click is imported, which is the first slow thing that cgtop does."""
    code = (
        "import os, sys\n"
        "def hook(event, args):\n"
        f"    if event == 'import' and args[0] == 'click': os.killpg(0, {number:d})\n"
        "sys.addaudithook(hook)\n"
        "from cgtop.tui.__main__ import main\n"
        "main()"
    )
    return shell.run(*arguments, command=[sys.executable, "-c", code], start_new_session=True)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP", "SIGTERM", "SIGINT"])
def test_a_signal_waits_for_cgtop_to_load(shell, name):
    goes_on = name in ("SIGUSR1", "SIGHUP")
    config = shell.scripted(steps=20, importing=None if goes_on else "never")
    result = signalled_while_loading(shell, signal.Signals[name], config)
    assert (result.returncode, entry("a").status) == (0, "finished" if goes_on else "stopped")


def test_other_commands_still_die_of_it(shell):
    assert signalled_while_loading(shell, signal.SIGTERM, "ls").returncode == -signal.SIGTERM


def test_signals_during_the_exit_leave_its_status_true(shell):
    process = shell.start(shell.scripted(), start_new_session=True)
    wait_for_steps("a")
    wait_for(lambda: os.killpg(process.pid, signal.SIGTERM) or process.poll() is not None)
    assert (finish(process).returncode, entry("a").status) == (0, "stopped")
