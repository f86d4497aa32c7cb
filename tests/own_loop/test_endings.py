"""What happens to a user's own process: signals, a failing checkpoint function, forks."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from own_loops import messages_of, rows_of, state_of
from paths import SCRIPTS

from cgtop.core import watch
from cgtop.core.protocol.commands import Command
from cgtop.core.runs.listing import list_runs


@pytest.mark.slow
def test_a_signal_leaves_every_step_and_its_name_and_ends_the_process_as_ever():
    killed = dict.fromkeys(["plain", "inside_a_step", "paused", "stuck"], -signal.SIGTERM)
    expected = killed | {"hung_up": -signal.SIGHUP, "handler_exits": 7, "handler_sets_a_flag": 8}
    names = [*expected, "child_terminated", "fit", "fit_with_callback"]
    script = SCRIPTS / "signalled_scripts.py"
    result = subprocess.run([sys.executable, script, *names], capture_output=True, text=True, timeout=200)
    ends = {name: int(status) for name, status in map(str.split, result.stdout.splitlines())}
    assert ends.pop("fit_with_callback") == ends.pop("fit") != 9, result.stderr
    assert ends == expected | {"child_terminated": 0}, result.stderr
    for name in [*expected, "child", "fit_with_callback"]:
        status = state_of(name).status
        assert status.status == "stopped", name
        assert ("SIGHUP" if name == "hung_up" else "SIGTERM") in status.cause
        if name != "stuck":
            assert [row["step"] for row in rows_of(name)] == list(range(1, 26)), name
    parent = state_of("child_terminated")
    assert (parent.status.status, parent.totals.step) == ("finished", 1000)


def test_a_checkpoint_function_that_raises_gives_a_warning():
    def save():
        raise RuntimeError("no bucket")

    with watch("run", checkpoint=save) as run:
        run.control.commands.append(Command("checkpoint"))
        for _ in range(5):
            run.log(loss=1)
    assert (state_of("run").status.status, state_of("run").totals.step) == ("finished", 5)
    assert "no bucket" in messages_of("run")


@pytest.mark.parametrize("steps", [1e3, np.int64(1000), np.float32(1000)])
def test_any_whole_number_is_a_total(steps):
    with watch("run", steps=steps) as run:
        run.log(loss=1)
    assert state_of("run").setup.total_steps == 1000


@pytest.mark.parametrize("steps", [2.5, -1, float("nan"), float("inf"), 1e30, "1000", True])
def test_a_bad_total_is_refused_before_a_run_is_made(steps):
    with pytest.raises((TypeError, ValueError), match="`steps` is a whole number"), watch(steps=steps):
        pass
    assert list_runs() == []


def test_importing_registers_no_fork_hook():
    code = (
        "import os, sys\n"
        "os.register_at_fork = lambda **_: print(sys._getframe(1).f_globals['__name__'])\n"
        "import cgtop.core.own_loop.api, cgtop.core.engine.engine, cgtop.tui.process.hosting"
    )
    callers = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert [each for each in callers.split() if each.startswith("cgtop")] == []
