"""Commands that take HOST:, against real OpenSSH servers. One of them has the cgtop of version 0.1.0."""

import json
import subprocess
from contextlib import closing

import made_up_runs as runs
import psutil
import pytest
import torch
from paths import ROOT
from run_helpers import finish, invoke, strict_json, wait_for
from ssh_servers import Servers

from cgtop.core.protocol import events as ev
from cgtop.core.runs.ssh import hosts
from cgtop.core.runs.ssh.connection import SshRoute
from cgtop.core.runs.ssh.hosts import RemoteWatcher
from cgtop.tui.cli import lists

ODD = "it's $(touch ran) `touch ran`; a"
RELEASED = "9abcac0"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with closing(Servers(tmp_path_factory.mktemp("hosts"))) as servers:
        for name in ("gpu1", "gpu2"):
            servers.start(name)
        servers.name("dead")
        with servers.on("gpu1"):
            runs.finished(ODD, runs.config(0.1), [0.9, 0.3, 0.4])
        with servers.on("gpu2"):
            runs.finished("wide", runs.config(0.2, note="\x1b[2J"), [0.8, 0.2])
        yield servers


@pytest.fixture(scope="module")
def old(servers):
    home = servers.folder / "old"
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASED, "core", "tui"], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (home / "cgtop").mkdir(parents=True)
    (home / "cgtop" / "__init__.py").touch()
    subprocess.run(["tar", "-xC", home / "cgtop"], input=archive.stdout, check=True)
    (home / "nvidia-smi").write_text("#!/bin/sh\necho '0, NVIDIA A100, 97, 1024, 40960, 55, [N/A]'\n")
    (home / "nvidia-smi").chmod(0o700)
    servers.start("old")
    with servers.on("old"):
        runs.finished(ODD, None, [0.9, 0.3, 0.4])
    return "old"


@pytest.fixture(params=["gpu1", "old"])
def host(request):
    return request.getfixturevalue("old") if request.param == "old" else "gpu1"


@pytest.fixture(autouse=True)
def through_the_servers(servers, monkeypatch, tmp_path):
    monkeypatch.setenv("CGTOP_SSH", servers.ssh)
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(servers.folder.glob("*/ran"))


def test_ls_joins_hosts_and_names_those_that_fail(servers, old):
    runs.finished("local", runs.config(0.3), [0.7])
    result = invoke("ls", ":", "gpu1:", "dead:", "gpu2:", "old:", "--json")
    listed = {(run["remote"], run["name"]): run["best_validation"] for run in strict_json(result.stdout)}
    assert listed == {(None, "local"): 0.7, ("gpu1", ODD): 0.3, ("gpu2", "wide"): 0.2, ("old", ODD): None}
    assert result.exit_code == 1 and "cannot reach dead" in result.stderr


@pytest.mark.slow
def test_hosts_without_a_terminal_print_their_gpus_and_runs(old, monkeypatch):
    monkeypatch.setattr(lists, "_TOGETHER", 60)
    result = invoke("gpu1:", "gpu2:", "old:", "--sort", "best")
    assert result.exit_code == 0 and "\x1b" not in result.output and "motd" not in result.output
    assert "old:  GPU0  NVIDIA A100  97%  1 GB of 40 GB" in result.stdout and "older cgtop" in result.stdout
    assert result.stdout.index("lr=0.2") < result.stdout.index("lr=0.1")


@pytest.mark.slow
def test_a_frozen_host_holds_up_no_other_and_comes_back(servers, monkeypatch):
    monkeypatch.setattr(hosts, "SLOW_SECONDS", 0.3)
    with servers.frozen("gpu2"):
        frozen, sound = (RemoteWatcher(SshRoute(name, servers.ssh)) for name in ("gpu2", "gpu1"))
        assert [run.name for run in wait_for(lambda: sound.report.runs)] == [ODD]
        wait_for(lambda: frozen.report.state in ("slow", "down"))
    with closing(frozen), closing(sound):
        wait_for(lambda: frozen.report.state == "live")
        with servers.frozen("gpu2"):
            wait_for(lambda: frozen.report.state == "slow")
            assert [run.name for run in frozen.report.runs] == ["wide"]
        servers.sessions("gpu1")[-1].kill()
        wait_for(lambda: sound.report.state == "down")
        with servers.on("gpu1"):
            runs.finished("new")
            wait_for(lambda: len(sound.report.runs) == 2)
            invoke("rm", "new")
            wait_for(lambda: len(sound.report.runs) == 1)
    wait_for(lambda: not servers.sessions("gpu1") and not servers.sessions("gpu2"))


@pytest.mark.slow
def test_ls_prints_the_others_before_it_gives_a_frozen_host_up(servers, shell):
    shell.env["CGTOP_SSH"] = servers.ssh
    with servers.frozen("gpu2"):
        process = shell.start("ls", "gpu2:", "gpu1:", "--json")
        assert json.loads(process.stdout.readline())["remote"] == "gpu1"
    result = finish(process)
    assert (result.returncode, [run["name"] for run in strict_json(result.stdout)]) == (0, ["wide"])


@pytest.mark.slow
def test_show_and_compare_say_what_they_say_on_the_host(servers, host):
    runs.finished("local", runs.config(0.3), [0.7])
    with servers.on(host):
        (there,) = strict_json(invoke("show", ODD, "--json").stdout)
    here, remote = strict_json(invoke("compare", "local", f"{host}:{ODD}", "--json").stdout)
    assert here["name"] == "local" and remote == there | {"remote": host}
    assert remote["validation"]["best"] == {"loss": 0.3}


@pytest.mark.slow
def test_exports_equal_those_made_on_the_host(servers, host, tmp_path):
    pytest.importorskip("tensorboard")
    with servers.on(host):
        expected = invoke("export", ODD).stdout
        invoke("export", ODD, "--format", "tensorboard", "-o", "there")
    assert invoke("export", f"{host}:{ODD}").stdout == expected and len(expected.splitlines()) == 31
    assert invoke("export", f"{host}:it", "--format", "tensorboard").exit_code == 0
    (fetched,), (made,) = (tmp_path / f"{ODD}-tensorboard").iterdir(), (tmp_path / "there").iterdir()
    assert fetched.read_bytes() == made.read_bytes()


@pytest.mark.slow
def test_weights_arrive_whole(servers, host):
    saved = ROOT / "tests/checkpoints/fixtures/checkpoint-format-1.pt"
    folder = servers.folder / host / "runs" / ODD / "checkpoints"
    folder.mkdir()
    (folder / "step-00000001.pt").write_bytes(saved.read_bytes())
    with servers.on(host):
        assert invoke("export", ODD, "-o", "there.pt").exit_code == 0
    result = invoke("export", f"{host}:it", "--format", "weights")
    assert result.exit_code == 0, result.stderr
    torch.testing.assert_close(torch.load(f"{ODD}.pt"), torch.load("there.pt"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_transfer_that_breaks_off_replaces_nothing(tmp_path):
    half = r"""printf '\0cgtop answer 1\n{"name": "../x"}\nhalf'; echo broke >&2; exit 1 #"""
    (tmp_path / "run.pt").write_text("kept")
    for kind in ("weights", "csv"):
        result = invoke("export", "gpu1:a", "--format", kind, "--remote-command", half)
        assert (result.exit_code, result.stdout, result.stderr) == (1, "", "gpu1: broke\n")
    assert (tmp_path / "run.pt").read_text() == "kept" and not (tmp_path.parent / "x.pt").exists()


@pytest.mark.slow
def test_logs_follow_to_the_end_and_exit_as_the_run_did(servers, shell):
    shell.env["CGTOP_SSH"] = servers.ssh
    with servers.on("gpu2"), closing(runs.begin("doomed")) as run:
        follower, leaver = (shell.start("logs", "gpu2:doomed", "-f") for _ in range(2))
        assert all("doomed started" in each.stdout.readline() for each in (follower, leaver))
        remote = [each for each in servers.sessions("gpu2") if "--follow" in each.cmdline()]
        leaver.terminate()
        assert leaver.wait() == 143
        wait_for(
            lambda: sum(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in remote) == 1
        )
        run.publish(ev.StatusChanged("failed", "no luck"))
    assert "failed: no luck" in follower.stdout.read() and follower.wait() == 1
    with servers.on("gpu2"):
        assert invoke("rm", "doomed").exit_code == 0


@pytest.mark.slow
def test_remote_text_cannot_act_on_the_terminal():
    result = invoke("logs", "gpu1:a", "--remote-command", r"printf 'a\033]0;title\007b' #")
    assert (result.exit_code, result.stdout) == (0, "a\\x1b]0;title\\x07b\n")


@pytest.mark.parametrize("command", ["logs", "show", "export"])
@pytest.mark.slow
def test_exit_statuses_are_true(command, host):
    missing, dead = invoke(command, f"{host}:missing"), invoke(command, "dead:a")
    assert (missing.exit_code, missing.stdout) == (2, "") and f"{host}: there is no run" in missing.stderr
    assert dead.exit_code == 1 and "cannot reach dead" in dead.stderr


@pytest.mark.parametrize(
    ("command", "said"),
    [("no-such-cgtop", "--remote-command"), (r"printf '\0cgtop answer 1\n[]\n' #", "cannot be read")],
)
@pytest.mark.slow
def test_a_host_without_a_sound_cgtop_is_explained(command, said):
    result = invoke("ls", "gpu1:", "--remote-command", command)
    assert result.exit_code == 1 and said in result.stderr


@pytest.mark.slow
def test_the_hosts_screen_prompts_for_nothing_and_overlays_what_is_marked(servers):
    terminals = pytest.importorskip("terminal")
    key = servers.folder / "locked-key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "quiet meadow", "-f", key], check=True)
    with open(servers.folder / "user.pub", "a") as authorized:
        authorized.write(key.with_suffix(".pub").read_text())
    servers.start("locked", key.name)
    runs.finished("local", runs.config(0.3), [0.7])
    hosts = (":", "gpu1:", "gpu2:", "dead:", "locked:")
    with servers.frozen("gpu2"), terminals.Terminal(terminals.CGTOP, *hosts) as terminal:
        for pattern in (
            "dead +down .*refused",
            "locked +down .*denied",
            "gpu1 +it's.*lr=0.1",
            "local.*lr=0.3",
        ):
            terminal.expect(pattern)
        assert b"passphrase" not in terminal.written
        terminal.type("a")
        terminal.expect("2 marked")
        terminal.type("\r")
        terminal.expect(r"\? help")
        for name in ("gpu1:it's", "local"):  # a run's history comes after the first frame
            terminal.expect(f"{name}.* finished")
        terminal.type("q")
        assert terminal.wait() == 0 and terminal.restored
        assert (
            terminal.written.count(b"finished after 30 steps")
            == terminal.written.count(b"finished after 10")
            == 1
        )
