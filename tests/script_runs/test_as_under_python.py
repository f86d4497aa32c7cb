"""A script sees, prints and exits under `cgtop` as it does under `python`, which is the reference."""

import os
import signal
import sys

import pytest
from run_helpers import entry, finish, invoke, wait_for
from terminal import CGTOP, Terminal
from user_scripts import LEAVE_GROUP, PYTHON, both_ways, printed, summary, trainer, write

LOOKS_AROUND = """
import atexit, os, signal, sys, threading, time
import psutil
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, __doc__)
print(sorted(globals()), sys.modules["__main__"].__dict__ is globals())
print(sys.argv, sys.orig_argv[1:], sys.path, os.getcwd(), sys.flags)
print(sorted(os.environ.items()))
print([name for name in ("torch", "numpy", "click") if name in sys.modules])
print(len(threading.enumerate()), psutil.Process().children(), os.getppid(), os.getpgrp())
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGINT), sys.stdin.read())
atexit.register(print, "at exit")
threading.Thread(target=lambda: (time.sleep(0.05), print("a late thread"))).start()
print("x" * 10_000, "no newline", sep="\\n", end="", file=sys.stderr)
"""
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
ARGUMENTS = ("--json", "-h", "--name", "a b", "--", "-m", "k=v", "")


def test_a_file_sees_what_python_shows_it(shell):
    write(shell, LOOKS_AROUND, "deep/real.py")
    write(shell, "raise SystemExit('the working folder is not on the path')", "json.py")
    (shell.folder / "link.py").symlink_to("deep/real.py")
    (shell.folder / "input").write_text("typed")
    with open(shell.folder / "input") as first, open(shell.folder / "input") as second:
        plain = shell.run("./link.py", *ARGUMENTS, command=PYTHON, stdin=first)
        ours = shell.run("--json", "./link.py", *ARGUMENTS, command=[CGTOP], stdin=second)
    assert printed(ours) == plain.stdout.splitlines() and "typed" in plain.stdout
    assert printed(ours, "stderr") == plain.stderr.splitlines()
    assert (ours.returncode, summary(ours)["status"]) == (0, "finished")
    shell.assert_no_process_left()


def test_so_does_a_module(shell):
    write(shell, "", "project/__init__.py")
    write(shell, LOOKS_AROUND, "project/train.py")
    both_ways(shell, "-m", "project.train", *ARGUMENTS)
    assert "project.train" in invoke("ls").stdout


def test_pythons_own_options_are_kept(shell):
    write(shell, "import sys; print(__debug__, sys.warnoptions, sys.stdout.write_through, sys.orig_argv[1:])")
    options = (sys.executable, "-O", "-W", "ignore")
    plain = shell.run("-u", "train.py", command=options)
    assert shell.run("-um", "cgtop.tui", "train.py", command=options).stdout == plain.stdout
    write(shell, "import sys; print(sys.orig_argv[1:])", "TRAIN.PY")
    both_ways(shell, "-u", "TRAIN.PY", "-u")


slow = pytest.mark.slow
ENDINGS = [
    ("import sys; sys.exit(3)", "failed", "status 3"),
    ("def f(): 1 / 0\ntry: f()\nexcept Exception as e: raise KeyError(1) from e", "failed", "train.py:3"),
    ("raise KeyboardInterrupt", "stopped", ""),
    ("try: raise KeyboardInterrupt\nexcept KeyboardInterrupt: exit(1)", "stopped", ""),
    pytest.param(
        "import click, signal, torch\nclick.command('a')(lambda: signal.raise_signal(2))()",
        *("stopped", "status 1"), marks=slow,
    ),
    pytest.param(
        "try: raise KeyboardInterrupt\nexcept KeyboardInterrupt:\n try: 1 / 0\n except Exception: exit(1)",
        *("failed", "status 1"), marks=slow,
    ),
    ("import os; print(1, flush=True); os._exit(0)", "finished", ""),
    ("import os; os.kill(os.getpid(), 15)", "stopped", "by SIGTERM"),
    ("import os; os.kill(os.getpid(), 9)", "failed", "was killed"),
    pytest.param("raise SystemExit('no data')", "failed", "status 1: no data", marks=slow),
    pytest.param("raise SystemExit", "finished", "", marks=slow),
    pytest.param("x = (1,\n", "failed", "train.py:1: SyntaxError", marks=slow),
    pytest.param("import argparse; argparse.ArgumentParser().parse_args(['x'])", "failed", "2", marks=slow),
    pytest.param(
        "import sys, traceback\nsys.excepthook = lambda *e: print(traceback.format_tb(e[2]))\n1 / 0",
        *("failed", "ZeroDivisionError"), marks=slow,
    ),
    pytest.param("import os\nif os.fork(): os.wait()\nelse: raise SystemExit(4)", "finished", "", marks=slow),
    pytest.param("import os; os.execlp('sh', 'sh', '-c', 'sleep 1; echo')", "failed", "abrupt", marks=slow),
]  # fmt: skip


@pytest.mark.parametrize(("source", "status", "cause"), ENDINGS)
def test_it_ends_as_under_python(shell, source, status, cause):
    result = both_ways(shell, write(shell, source))
    assert summary(result)["status"] == status
    assert cause in invoke("show", "train").stdout
    shell.assert_no_process_left()


def test_a_crash_names_its_line(shell):
    result = shell.run(write(shell, "import ctypes\nctypes.string_at(0)"))
    assert result.returncode == -signal.SIGSEGV
    assert "crashed: Segmentation fault" in result.stderr and 'train.py", line 2' in result.stderr


def test_without_json_standard_output_is_the_scripts_very_bytes(shell):
    write(shell, r"import os; os.write(1, b'a\rb\x1b[1m\n\xff' * 50_000)")
    with open(shell.folder / "out", "wb") as file:
        result = shell.run("train.py", stdout=file)
    assert (shell.folder / "out").read_bytes() == b"a\rb\x1b[1m\n\xff" * 50_000
    assert "train finished after 0 steps" in result.stderr


def test_headless_keeps_the_terminal_for_a_debugger(shell):
    write(
        shell,
        "import os\nsecret = 6 * 7\nprint(os.get_terminal_size())\nbreakpoint()\nprint(input('name? ') * 2)",
    )
    with Terminal(CGTOP, "--headless", "train.py", size=(90, 30), cwd=shell.folder) as terminal:
        terminal.expect(r"columns=90, lines=30[\s\S]*\(Pdb\)")
        terminal.type("p secret\n")
        terminal.expect(r"\n42")
        terminal.type("c\n")
        terminal.expect(r"name\?")
        terminal.type("ab\n")
        terminal.expect(r"\nabab")
        assert terminal.wait() == 0


@slow
def test_a_child_that_outlives_the_script_can_still_print(shell):
    write(shell, "import subprocess; subprocess.Popen('sleep 1; echo late', shell=True)")
    assert shell.run("train.py").stdout == "late\n"


@slow
def test_a_reader_that_leaves_does_not_end_it(shell):
    write(shell, "for n in range(100_000): print(n)\nopen('done', 'w').close()")
    process = shell.start("train.py")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 0 and (shell.folder / "done").exists()


@slow
def test_training_and_its_traceback_are_pythons(shell):
    name = trainer(
        shell,
        """
        for _ in range(30):
            step()
        print(losses, torch.get_num_threads(), type(torch.__loader__).__name__)
        torch.nn.functional.cross_entropy(model(torch.ones(16, 4)), torch.ones(3, 3))
        """,
    )
    path = shell.folder / name
    path.write_text("import os; os.environ['OMP_NUM_THREADS'] = '2'" + path.read_text())
    result = both_ways(shell, name)
    assert (summary(result)["status"], summary(result)["steps"]) == ("failed", 30)


@slow
def test_its_warnings_and_the_tracebacks_that_it_prints_itself_are_pythons(shell):
    rest = """
        import logging, traceback
        for _ in range(20):
            step()
            torch.nn.functional.softmax(model(torch.ones(16, 4)))
            torch.nn.functional.mse_loss(model(torch.ones(16, 4)), torch.ones(16))
        for mistake in (lambda: model(torch.ones(3, 3)), lambda: torch.ones(1).backward()):
            try:
                mistake()
            except RuntimeError:
                logging.exception("no")
        traceback.print_stack()
        """
    said = printed(both_ways(shell, trainer(shell, rest)), "stderr")
    assert sum("UserWarning" in each for each in said) == 2


@slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers(shell, method):
    trainer(
        shell,
        f"""
        from torch.utils.data import DataLoader

        class Data:
            __len__ = lambda self: 24
            __getitem__ = lambda self, index: torch.rand(4) + index

        def square(x):
            return (torch.tensor(x) ** 2).item()

        if __name__ == "__main__":
            context = torch.multiprocessing.get_context("{method}")
            for epoch in range(2):
                for x in DataLoader(Data(), 2, num_workers=1, multiprocessing_context=context):
                    step()
                    print(x.sum().item(), losses[-1])
            with context.Pool(1) as pool:
                print(pool.map(square, range(4)))
        """,
    )
    assert summary(both_ways(shell, "train.py"))["steps"] == 24
    shell.assert_no_process_left()


@slow
def test_click(shell):
    write(
        shell, "import click\n@click.command()\n@click.option('--name')\ndef main(name): print(name)\nmain()"
    )
    for arguments in (["--name", "x"], ["--help"], ["--nmae"]):
        both_ways(shell, "train.py", *arguments)


@slow
def test_hydra(shell):
    pytest.importorskip("hydra")
    write(shell, "lr: 0.1\nhydra: {job: {chdir: true}, run: {dir: out}}", "conf/config.yaml")
    trainer(
        shell,
        """
        import hydra

        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(config):
            optimizer.param_groups[0]["lr"] = config.lr
            for _ in range(20):
                step()
            print(config, os.getcwd(), losses)

        main()
        """,
    )
    assert summary(both_ways(shell, "train.py", "lr=0.01", "+more=[1,2]"))["steps"] == 20


@slow
def test_ranks_under_torchrun(shell):
    trainer(
        shell,
        """
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(rank)
        for _ in range(30):
            step()
        sys.stdout.write(f"{rank} {losses[-3:]} {sys.argv}\\n")
        """
        + LEAVE_GROUP,
    )
    plain = shell.run("--nproc-per-node=2", "train.py", "x", command=TORCHRUN)
    ours = shell.run("--nproc-per-node=2", "-m", "cgtop.tui", "--json", "train.py", "x", command=TORCHRUN)
    assert (plain.returncode, ours.returncode) == (0, 0), ours.stderr
    assert sorted(printed(ours)) == sorted(plain.stdout.splitlines())
    assert invoke("ls", "--json").stdout.count('"step": 30') == 1
    shell.assert_no_process_left()


@slow
def test_stop_ends_every_rank_at_the_same_step(shell):
    trainer(
        shell,
        """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        try:
            while True:
                step()
        except KeyboardInterrupt:
            torch.distributed.barrier()
            sys.stdout.write(f"{len(losses)}\\n")
        """
        + LEAVE_GROUP,
    )
    process = shell.start("--nproc-per-node=2", "-m", "cgtop.tui", "train.py", command=TORCHRUN)
    wait_for(lambda: entry("train") and entry("train").step > 30)
    assert invoke("ctl", "train", "stop").exit_code == 0
    result = finish(process)
    assert result.returncode == 0 and result.stdout.split() == [str(entry("train").step)] * 2


@slow
def test_ctrl_c_reaches_the_script_once(shell):
    trainer(
        shell,
        """
        try:
            while True:
                step()
                if len(losses) == 20:
                    print("ready")
        except KeyboardInterrupt:
            time.sleep(2.5)
            print("saved")
        """,
    )
    process = shell.start("train.py", start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process)
    assert (result.returncode, result.stdout) == (0, "saved\n")


@slow
def test_the_scripts_signal_handlers_use_tensors_and_raise(shell):
    """The timer is so quick that most signals come inside cgtop."""
    trainer(
        shell,
        """
        import signal
        class TimeUp(Exception): pass
        def read(*_):
            torch.stack([model(torch.ones(4)).detach() for _ in range(2)]).tolist()
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        def stop(*_): raise TimeUp
        print(signal.signal(signal.SIGALRM, read), signal.getsignal(signal.SIGALRM) is read)
        read()
        for _ in range(150): step()
        print(signal.signal(signal.SIGALRM, signal.SIG_IGN) is read, losses[-1])
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, stop)
        for trial in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + trial / 5000)
                for _ in range(2000): step()
                print("lost")
            except TimeUp:
                torch.set_grad_enabled(True)
        """,
    )
    result = both_ways(shell, "train.py")
    assert "fault" not in result.stdout and summary(result)["graph_steps"] > 50
