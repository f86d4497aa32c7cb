"""`cgtop CONFIG` in the foreground, with the scripted driver."""

import json
import re
import signal

import pytest
from run_helpers import CGTOP, entry, finish, invoke, strict_json, wait_for, wait_for_steps

from cgtop.core.runs.listing import list_runs


def test_json_is_strict_ends_with_the_summary_and_holds_every_print(shell):
    result = shell.run(shell.scripted(steps=70, act="chatter"), "--json")
    *events, summary = strict_json(result.stdout)
    assert summary.pop("steps_per_second") > 0
    assert summary == {
        "type": "summary",
        "status": "finished",
        "steps": 70,
        "skipped": 10,
        "graph_steps": 70,
        "followed_steps": 0,
        "eager_steps": 0,
        "captures": 0,
        "loss": pytest.approx(1 / 70),
        "loss_scale": 256,
        "lr": 0.5,
    }
    printed = [(each["stream"], each["text"]) for each in events if each["type"] == "output"]
    assert [text for stream, text in printed if stream == "stdout" and text != "filler"] == [
        "from python \x1b]0;title\x07 [/x] \\udcff",
        *("100%", "from c", "c is done", "from a child", "from a fork", "no newline"),
    ]
    assert [text for stream, text in printed if stream == "stderr"] == ["to stderr"]
    assert printed.count(("stdout", "filler")) == 12_000
    assert next(each["name"] for each in events if each["type"] == "phase") == "importing"
    assert result.returncode == 0 and result.stderr.endswith("at exit\n")
    shell.assert_no_process_left()


def test_no_terminal_means_plain_lines_that_cannot_act_on_one(shell):
    result = shell.run(shell.scripted(steps=70, act="chatter"))
    assert "step 70/70  graph (cpu tape)  loss 0.01429" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("a finished after 70 steps")
    for output in (result.stdout, invoke("logs", "a").stdout):
        assert "from python \\x1b]0;title\\x07 [/x]" in output and "\x1b" not in output
    assert "to stderr" in result.stderr


@pytest.mark.parametrize(
    ("act", "status", "said"), [("fail", 1, "\\x1b[2Jboom"), ("reject", 2, "a.yaml:2: no")]
)
def test_a_failure_gives_its_cause_and_exit_status(shell, act, status, said):
    result = shell.run(shell.scripted(act=act), "--json")
    assert (result.returncode, strict_json(result.stdout)[-1]["status"]) == (status, "failed")
    assert said in result.stderr and "Traceback" not in result.stderr
    assert ("Traceback" in invoke("logs", "a").stdout) == (act == "fail")


def test_a_name_is_free_again_if_its_run_failed_before_the_first_step(shell):
    assert shell.run(shell.scripted(steps=10, unknown=1), "--name", "b").returncode == 1
    assert [shell.run(shell.scripted(steps=10), "--name", "b").returncode for _ in range(2)] == [0, 2]
    assert re.search(r"failed: .*unknown.*finished", invoke("logs", "b").stdout, re.DOTALL)


def test_a_bad_config_makes_no_run(shell):
    result = invoke(shell.folder / shell.scripted(), "--detach", "stpes=3")
    assert (result.exit_code, "`steps`" in result.stderr, list_runs()) == (2, True, [])


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_signals_checkpoint_and_stop(shell, stop):
    process = shell.start(shell.scripted(), "--json")
    wait_for_steps("a")
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGUSR1)
    wait_for((entry("a").folder / "saved").exists)
    assert entry("a").status == "running"
    process.send_signal(stop)
    result = finish(process)
    summary = strict_json(result.stdout)[-1]
    assert (result.returncode, summary["status"], entry("a").status) == (0, "stopped", "stopped")
    assert summary["steps"] == int((entry("a").folder / "saved").read_text())


@pytest.mark.parametrize("phase", ["importing", "building"])
def test_ctrl_c_ends_a_start_up_that_hangs(shell, phase):
    process = shell.start(shell.scripted(**{phase: "never"}), "--json")
    while json.loads(process.stdout.readline()).get("name") != phase:
        pass
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.returncode, result.stderr, entry("a").status) == (0, "", "stopped")
    shell.assert_no_process_left()


def test_a_second_ctrl_c_does_not_wait(shell):
    process = shell.start(shell.scripted(act="hang"))
    wait_for_steps("a")
    process.send_signal(signal.SIGINT)
    while "Ctrl-C again" not in process.stdout.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert (finish(process).returncode, entry("a").status) == (0, "stopped")


def test_training_outlives_the_reader_of_its_output(shell):
    process = shell.start(shell.scripted(steps=500), "--json")
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (0, "")
    assert (entry("a").status, entry("a").step) == ("finished", 500)


def test_closed_or_full_standard_streams_do_no_harm(shell):
    def redirected(how, *arguments):
        return shell.run(*arguments, command=["sh", "-c", f'exec "$@" {how}', "sh", *CGTOP])

    assert redirected("<&- >&- 2>&-", shell.scripted(steps=10)).returncode == 0
    trained, listed = redirected(">/dev/full", "a.yaml"), redirected(">/dev/full", "ls")
    assert [each.status for each in list_runs()] == ["finished"] * 2
    for result, status in ((trained, 0), (listed, 1)):
        assert result.returncode == status and re.fullmatch(".*No space left on device\n", result.stderr)


def test_a_crash_leaves_its_last_words(shell):
    result = shell.run(shell.scripted(act="crash"))
    assert result.returncode == -signal.SIGSEGV and "Segmentation fault" in result.stderr
    shell.assert_no_process_left()
    assert (entry("a").status, entry("a").step) == ("failed", 10)
    attached = shell.run("attach", "a")
    assert attached.returncode == 1 and "crashed: Segmentation fault at " in attached.stderr
    assert "sitecustomize.py" in invoke("logs", "a").stdout


def test_resume_without_a_name_finds_the_configs_own_run(shell):
    config = shell.scripted(steps=20)
    for arguments in (["seed=1"], ["seed=2"], ["seed=1", "steps=40"]):
        result = shell.run(config, *arguments, "--resume", "--json")
    assert {each.name: each.step for each in list_runs()} == {"a": 40, "a-2": 20}
    events = strict_json(result.stdout)
    assert [each["step"] for each in events if each["type"] == "rewound"] == [20]
    assert [each["type"] for each in events].count("started") == 1
    assert [line.split(",")[0] for line in invoke("export", "a").stdout.split()[1:]] == [
        *map(str, range(1, 41))
    ]


def test_an_unread_stdout_never_holds_training_up(shell):
    process = shell.start(shell.scripted(steps=700, act="flood"))
    wait_for(lambda: entry("a") and entry("a").status == "finished")
    lines = finish(process).stdout.splitlines()
    (left_out,) = [int(line.split()[1].replace(",", "")) for line in lines if "left out" in line]
    assert lines.count("line") + left_out == 120_000
    assert lines[-1].startswith("a finished after 700 steps") and lines[-1].endswith("100 skipped")
