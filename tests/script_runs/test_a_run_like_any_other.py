"""A script's run from the outside: the command line, viewers, commands, alerts and what is recorded."""

import csv
import io
import json
import signal
import textwrap

import psutil
import pytest
from run_helpers import Viewer, entry, finish, invoke, strict_json, wait_for
from terminal import CGTOP, Terminal
from user_scripts import printed, summary, trainer, write

from cgtop.core.protocol.commands import Command
from cgtop.core.runs.folder import find_run
from cgtop.core.runs.journal_reader import read_state
from cgtop.core.runs.local import LocalFeed
from cgtop.tui.process.script.bars import BarSplitter

WAITS = "import os, time\nprint('ready')\nwhile not os.path.exists('go'):\n    time.sleep(0.01)\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            ["trian.py"],
            "trian.py: cannot read the script: No such file or directory. Did you mean `train.py`?",
        ),
        (["train", "x"], "Did you mean `train.py`?"),
        (["check", "folder.py"], "Is a directory"),
        (["--resume", "train.py"], "Saving and resuming are the script's own"),
        (["--headless", "python", "train.py", "a b"], "cgtop --headless train.py 'a b'"),
        (["torchrun", "train.py"], "-m cgtop.tui train.py"),
        (["--name", "x", "-m"], "-m needs a module's name"),
        (["--mode", "fast", "train.py"], "'fast' is not one of"),
        (["--name", "a/b", "train.py"], "cannot name a run"),
        (["bench", "--rows", "eager", "train.py"], "--rows is for a config"),
        (["bench", "--steps", "1", "train.py"], "not in the range"),
        (["bench", "--steps", "5", "model.yaml"], "--steps is for a script"),
        (["check", "--steps", "5", "model.yaml"], "--steps is for a script"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(shell, monkeypatch, words, said):
    write(shell, "open('ran', 'w')")
    (shell.folder / "folder.py").mkdir()
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr("os.fork", None)
    result = invoke(*words)
    assert result.exit_code == 2 and said in result.stderr
    assert not (shell.folder / "ran").exists() and not invoke("ls", "--json").stdout


def test_a_detached_script_is_steered_stopped_and_exported(shell):
    trainer(
        shell,
        """
        import json
        try:
            while True:
                step()
                time.sleep(0.002)
        except KeyboardInterrupt:
            json.dump(losses, open("saved", "w"))
            print("cleaned up")
        """,
    )
    started = shell.run("--detach", "--json", "--name", "a", "--on-alert", "cat > alert", "train.py", "--x")
    pid = json.loads(started.stdout)["pid"]
    wait_for(lambda: entry("a").step > 20)
    assert psutil.Process(pid).cmdline()[-2:] == ["train.py", "--x"]
    assert invoke("ctl", "a", "pause").exit_code == 0
    assert read_state(find_run("a"))[0].phases[-1].name == "training"
    refused = invoke("ctl", "a", "checkpoint")
    assert refused.exit_code == 1 and "the script saves its own" in refused.stderr
    assert invoke("ctl", "a", "resume").exit_code == invoke("ctl", "a", "stop").exit_code == 0
    shell.assert_no_process_left()

    shown = json.loads(invoke("show", "a", "--json").stdout)
    assert (shown["status"], shown["command"][-2:]) == ("stopped", ["train.py", "--x"])
    losses = json.loads((shell.folder / "saved").read_text())
    rows = list(csv.DictReader(io.StringIO(invoke("export", "a").stdout)))
    assert len(rows) == shown["step"] and len(rows) - len(losses) in (0, 1)
    assert "where the script has put it" in invoke("export", "a", "-o", str(shell.folder / "a.pt")).stderr
    assert "cleaned up" in invoke("logs", "a").stdout
    assert json.loads((shell.folder / "alert").read_text())["kind"] == "finished"


def test_stop_interrupts_a_script_that_has_not_begun_to_train(shell):
    process = shell.start("--json", write(shell, "import signal\nsignal.signal(2, signal.SIG_IGN)\n" + WAITS))
    while "ready" not in process.stdout.readline():
        pass
    assert invoke("ctl", "train", "stop").exit_code == 0
    assert process.wait(30) != 0 and entry("train").status == "stopped"


def test_a_detached_script_says_why_it_has_no_input(shell):
    result = shell.run("--detach", write(shell, "input('go on? ')"))
    assert result.returncode == 1 and "EOFError" in result.stderr and "--headless" in result.stderr


def test_the_script_outlives_the_process_that_keeps_its_run(shell):
    process = shell.start(write(shell, WAITS + "for n in range(300_000): print(n)"))
    assert process.stdout.readline() == "ready\n"
    (keeper,) = (each for each in shell.processes() if each.pid != process.pid)
    keeper.kill()
    wait_for(lambda: not keeper.is_running() or keeper.status() == psutil.STATUS_ZOMBIE)
    while "goes on, unrecorded" not in process.stderr.readline():
        pass
    (shell.folder / "go").touch()
    result = finish(process)
    assert result.returncode == 0 and result.stdout.split() == list(map(str, range(300_000)))


def test_a_progress_bar_is_shown_while_it_moves_and_kept_once(shell):
    write(shell, "import sys\nfor n in range(8): print(f'\\r{n}/9', end='', file=sys.stderr)\n" + WAITS)
    process = shell.start("--json", "train.py")
    wait_for(lambda: entry("train"))
    viewer = Viewer(LocalFeed(find_run("train")))
    viewer.until(lambda state: state.unfinished and state.shown_log[-1].text == "7/9")
    (shell.folder / "go").touch()
    assert printed(finish(process), "stderr") == ["7/9"]
    assert viewer.until(lambda state: state.ended).unfinished is None
    viewer.feed.close()


@pytest.mark.slow
def test_cgtops_lines_do_not_cut_an_unbuffered_print_in_two(shell):
    loop = """
    for _ in range(20):
        os.write(2, b"one")
        step()
        os.write(2, b" line\\n")
        time.sleep(0.002)
    """
    lines = shell.run(trainer(shell, "step()" + textwrap.dedent(loop))).stderr.splitlines()
    assert lines.count("one line") >= 19  # a step that captures may outlast the patience


@pytest.mark.parametrize("piece", [1, 7, 10_000])
def test_tqdms_inner_bars_make_no_lines(piece):
    tqdm = pytest.importorskip("tqdm").tqdm
    stream = io.StringIO()
    style = {"file": stream, "mininterval": 0, "bar_format": "{desc} {n}"}
    for _ in tqdm(range(3), "outer", **style):
        for _ in tqdm(range(4), "inner", leave=False, **style):
            pass
    data, splitter, lines, seen = stream.getvalue().encode(), BarSplitter("stderr"), [], set()
    for start in range(0, len(data), piece):
        lines += splitter.feed(data[start : start + piece])
        seen.add(splitter.unfinished)
    assert [each.text for each in lines + splitter.settle(last=True)] == ["outer 3"]
    assert piece > 1 or "outer 1\ninner 2" in seen


@pytest.mark.slow
def test_the_dashboard_shows_prints_and_exits_as_the_script_did(shell):
    write(shell, "print('\\rloading 3/9', end='')\n" + WAITS.replace("print('ready')", "") + "exit(5)")
    with Terminal(CGTOP, "train.py", cwd=shell.folder, CGTOP_TEST=str(shell.folder)) as terminal:
        terminal.expect("loading 3/9")
        (shell.folder / "go").touch()
        terminal.expect("exited with status 5")
        terminal.type("q")
        assert terminal.wait() == 5 and terminal.restored


@pytest.mark.slow
def test_help_is_printed_and_opens_no_dashboard(shell):
    write(shell, "import argparse; argparse.ArgumentParser(description='Mine.').parse_args()")
    with Terminal(CGTOP, "train.py", "--help", cwd=shell.folder) as terminal:
        assert terminal.wait() == 0 and "Mine." in terminal.text


@pytest.mark.slow
@pytest.mark.parametrize("handled", [False, True])
def test_sigterm_loses_no_step(shell, handled):
    handler = "signal.signal(15, lambda *_: sys.exit(7))" * handled
    trainer(
        shell,
        f"import signal\n{handler}\nfor _ in range(25): step()\nos.kill(os.getpid(), 15)\ntime.sleep(9)",
    )
    result = shell.run("--json", "train.py")
    assert (result.returncode, summary(result)["steps"]) == (7 if handled else -signal.SIGTERM, 25)


@pytest.mark.slow
def test_a_second_stop_interrupts_a_script_that_steps_no_more(shell):
    process = shell.start(trainer(shell, "for _ in range(5): step()\nprint('ready')\ntime.sleep(200)"))
    assert process.stdout.readline() == "ready\n"
    viewer = Viewer(LocalFeed(find_run("train")))
    viewer.until_link("live")
    viewer.feed.send(Command("stop"))
    viewer.until(lambda state: "Stop it again" in getattr(state.log[-1], "text", ""))
    assert process.poll() is None
    viewer.feed.send(Command("stop"))
    assert finish(process).returncode == -signal.SIGINT
    viewer.feed.close()


@pytest.mark.slow
def test_a_script_that_never_trains_is_told_so(shell):
    result = shell.run("--json", write(shell, "import torch"))
    assert any("before its first step" in each.get("text", "") for each in strict_json(result.stdout))


@pytest.mark.slow
def test_a_fault_in_starting_cgtop_does_not_end_the_script(shell):
    write(
        shell,
        "import sys\nsys.modules['cgtop.core.script.training'] = None\nimport torch\nprint(torch.ones(1))",
    )
    result = shell.run("train.py")
    assert (result.returncode, result.stdout) == (0, "tensor([1.])\n")
    assert "the script runs without it" in result.stderr


@pytest.mark.slow
def test_a_script_may_import_cgtop_before_torch(shell):
    path = shell.folder / trainer(shell, "for _ in range(9): step()")
    path.write_text("from cgtop.core import cond, graphed" + path.read_text())
    result = shell.run("--json", "train.py")
    assert summary(result)["steps"] == 9 and "could not start" not in result.stdout
