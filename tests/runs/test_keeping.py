"""No slip of the hand or failed write costs a stored run or an earlier export."""

import errno
import os
import re
import shutil
import stat
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from run_helpers import CGTOP, entry, invoke, steps

from cgtop.core.runs.errors import RunError
from cgtop.core.runs.folder import Claim, runs_home
from cgtop.core.runs.serving.host import RunHost

EVENTS = "events.out.tfevents.0.cgtop"


def stored(name="a", count=3):
    host = RunHost.create(name)
    host.publish(steps(1, count))
    host.close()
    return host.folder


def with_file_limit(blocks):
    return ["sh", "-c", f'ulimit -f {blocks}; exec "$@"', "sh", *CGTOP]


def follow(advice, output):
    subprocess.run(re.search(f"{advice}: +(.*)", output)[1], shell=True, check=True)


@pytest.mark.parametrize("longer", ["exp10", "exp1 it's $(a)"])
def test_a_run_removed_by_a_prefix_can_be_brought_back(longer):
    stored("exp1"), stored(longer, 5)
    rows = invoke("export", longer).stdout
    assert invoke("rm", "exp1").stdout == "removed exp1\n"
    assert os.listdir(runs_home()) == [longer]
    again = invoke("rm", "exp1")
    assert again.exit_code == 0 and "No runs yet" in invoke("ls").stdout
    follow("Get it back", again.stdout)
    assert invoke("export", longer).stdout == rows


def test_runs_of_one_name_are_kept_apart_until_their_space_is_freed():
    said = []
    for count in (3, 5):
        stored("exp10", count)
        said.append(invoke("rm", "exp").stdout)
    follow("Free its space", said[1])
    follow("Get it back", said[0])
    assert entry("exp10").step == 3 and len(list(runs_home().rglob("journal"))) == 1


def test_removing_by_path_spares_other_files_and_a_links_target(tmp_path):
    project = shutil.copytree(stored(), tmp_path / "project")
    (project / "model.py").write_text("mine")
    result = invoke("rm", project)
    assert result.exit_code == 2 and "holds `model.py`" in result.stderr
    (tmp_path / "link").symlink_to(runs_home() / "a")
    assert invoke("rm", tmp_path / "link").exit_code == 0
    assert entry("a").step == 3 and not (tmp_path / "link").is_symlink()
    (project / "model.py").unlink()
    assert invoke("rm", project).exit_code == 0 and not project.exists()


def test_a_start_with_no_room_leaves_nothing_behind(shell):
    result = shell.run(shell.scripted(), "--headless", "--name", "a", command=with_file_limit(0))
    assert result.returncode == 1 and os.strerror(errno.EFBIG) in result.stderr
    assert os.listdir(runs_home()) == []


@pytest.mark.parametrize("file", ["lock", "summary.json", "journal"])
def test_a_full_disk_takes_no_name_and_costs_no_stored_run(monkeypatch, file):
    stored("old")
    real = os.open

    def full(path, flags, *arguments, **options):
        if flags & os.O_CREAT and os.path.basename(path) == file:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, flags, *arguments, **options)

    with monkeypatch.context() as disk:
        disk.setattr(os, "open", full)
        for name in ("a", None, "old"):
            with pytest.raises(RunError, match="No space left"):
                Claim.new(name, reuse=True)
    assert os.listdir(runs_home()) == ["old"] and entry("old").step == 3


def test_half_a_run_is_removed_by_its_name_and_not_mistaken_for_a_prefix():
    stored("exp10")
    (stored("exp1") / "journal").unlink()
    assert invoke("rm", "exp1").exit_code == 0 and os.listdir(runs_home()) == ["exp10"]


@pytest.mark.parametrize(("kind", "links"), [("csv", 1), ("csv", 2), ("jsonl", 1), ("tensorboard", 1)])
def test_a_failed_export_leaves_the_old_file(shell, kind, links):
    stored(count=5000)
    (out := shell.folder / "out").mkdir()
    (old := out / EVENTS).write_text("yesterday's")
    if links > 1:
        os.link(old, shell.folder / "twin")
    output = out if kind == "tensorboard" else old
    result = shell.run("export", "a", "--format", kind, "-o", output, command=with_file_limit(100))
    assert (result.returncode, result.stderr) == (1, f"cannot write {output}: {os.strerror(errno.EFBIG)}\n")
    assert os.listdir(out) == [EVENTS] and old.read_text() == "yesterday's"


def test_an_export_keeps_links_and_permissions(tmp_path):
    stored()
    rows, file, link, twin = invoke("export", "a").stdout, *(tmp_path / name for name in "flt")
    link.symlink_to("f")
    assert invoke("export", "a", "-o", link).exit_code == 0 and file.read_text() == rows
    file.write_text("old")
    file.chmod(0o640)
    assert invoke("export", "a", "-o", link).exit_code == 0
    assert (link.is_symlink(), file.read_text(), stat.S_IMODE(file.stat().st_mode)) == (True, rows, 0o640)
    os.link(file, twin)
    for old in ("short", "long" * 1000):
        file.write_text(old)
        assert invoke("export", "a", "-o", file).exit_code == 0 and twin.read_text() == rows


def test_an_export_goes_into_a_fifo_and_into_redirected_standard_output(shell):
    stored()
    rows = invoke("export", "a").stdout
    os.mkfifo(fifo := shell.folder / "fifo")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(fifo.read_text)
        assert invoke("export", "a", "-o", fifo).exit_code == 0 and read.result() == rows
    (log := shell.folder / "log").write_text("before\n")
    with open(log, "a") as out:
        assert shell.run("export", "a", "-o", "/dev/stdout", stdout=out).returncode == 0
    assert log.read_text() == f"before\n{rows}"


def test_an_export_touches_no_file_of_any_run():
    stored()
    (other := stored("b")).joinpath("checkpoints").mkdir()
    for output in (other / "journal", other / "checkpoints" / "step-9.pt"):
        assert invoke("export", "a", "-o", output).exit_code == 2
    assert len(invoke("export", "b").stdout.splitlines()) == 4


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "No space left"), RuntimeError("No space left"), OSError("No space left")],
)
def test_a_failed_export_of_weights_is_one_line(monkeypatch, tmp_path, error):
    def fail(folder, output, **options):
        raise error

    stored()
    writer = types.SimpleNamespace(export_weights=fail)
    monkeypatch.setitem(sys.modules, "cgtop.core.engine.checkpoints", writer)
    result = invoke("export", "a", "-o", tmp_path / "a.pt")
    assert result.exit_code == 1 and re.fullmatch(r".*No space left\n", result.stderr)


def test_a_fork_hook_is_registered_by_the_first_run_and_not_by_an_import(shell):
    script = """
import os
hooks = []
os.register_at_fork = lambda **given: hooks.extend(hook.__module__ or "" for hook in given.values())
count = lambda: print(sum(module.startswith("cgtop") for module in hooks))
from cgtop.core.runs.serving.host import RunHost
count()
for name in "ab":
    RunHost.create(name).close()
    count()
"""
    assert shell.run("-c", script, command=[sys.executable]).stdout.split() == ["0", "1", "1"]
