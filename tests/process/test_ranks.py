"""Who owns the run when there are several processes. The scripted driver stands in for training."""

import signal

import pytest
from run_helpers import entry, finish, invoke, strict_json, wait_for, wait_for_steps

from cgtop.core.runs.listing import list_runs


def rank_process(shell, rank):
    return next(each for each in shell.processes() if each.environ().get("RANK") == str(rank))


def test_under_torchrun_rank_0_owns_the_run_and_the_others_are_silent(shell):
    config, results = shell.scripted(steps=30, act="chatter"), []
    for rank in "10":
        shell.env |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
        results.append(shell.run(config, "--json"))
        assert len(list_runs()) == (rank == "0")
    assert [result.returncode for result in results] == [0, 0]
    assert results[0].stdout == "" and strict_json(results[1].stdout)[-1]["steps"] == 30


def test_devices_starts_ranks_that_make_one_run(shell):
    process = shell.start(shell.scripted(steps=100, pause=0.05), "devices=2", "parallel=ddp", "--json")
    result = finish(process)
    *events, summary = strict_json(result.stdout)
    assert (result.returncode, summary["status"], summary["steps"]) == (0, "finished", 100), result.stderr
    assert [each["step"] for each in events if each["type"] == "checkpointed"] == [100]
    assert len(invoke("export", "a").stdout.splitlines()) == 101
    shell.assert_no_process_left()


@pytest.mark.parametrize("victim", [0, "the run process"])
def test_a_kill_ends_every_rank_and_the_run_says_why(shell, victim):
    process = shell.start(shell.scripted(), "devices=2", "parallel=ddp")
    wait_for_steps("a")
    assert invoke("ctl", "a", "eager").exit_code == 0
    wait_for(lambda: entry("a").mode == "eager")
    (rank_process(shell, victim) if victim == 0 else process).send_signal(signal.SIGKILL)
    result = finish(process)
    shell.assert_no_process_left()
    assert entry("a").status == "failed"
    if victim == 0:
        assert result.returncode == 1 and "Rank 0 was killed by SIGKILL" in result.stderr
