"""Attaching through a real OpenSSH server on loopback."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from run_helpers import Viewer, entry, finish, invoke, steps, strict_json, wait_for, wait_for_steps
from user_scripts import trainer

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.excerpts import Query
from cgtop.core.protocol.frames import encode
from cgtop.core.protocol.state import RunState
from cgtop.core.runs.folder import Claim
from cgtop.core.runs.journal_reader import fold
from cgtop.core.runs.serving.host import RunHost
from cgtop.core.runs.ssh import remote
from cgtop.core.runs.ssh.relay import Thinner
from cgtop.core.runs.ssh.remote import RemoteFeed


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """An ssh command whose config calls the server `box`."""
    sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    if not sshd and not os.environ.get("CI"):
        pytest.skip("needs openssh-server")
    folder = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
        "ForceCommand printf 'Welcome to box\\n\\033[1mmotd'; eval \"$SSH_ORIGINAL_COMMAND\"\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    # A user's RemoteCommand and RequestTTY would each break the stream if they were left in force.
    (folder / "ssh_config").write_text(
        f"Host stranger\nUser nobody-of-that-name\nHost *\nHostName 127.0.0.1\nPort {port}\nBatchMode yes\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\nRemoteCommand tmux attach\nRequestTTY force\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with open(folder / "log", "w") as log:
        server = subprocess.Popen([sshd, "-D", "-e", "-f", folder / "sshd_config"], stderr=log)
    wait_for(lambda: "listening" in (folder / "log").read_text() or server.poll() is not None)
    assert server.poll() is None, (folder / "log").read_text()
    yield f"ssh -F {folder}/ssh_config"
    server.terminate()
    server.wait()


@pytest.fixture
def remote_command(shell, cgtop_home):
    words = [f"CGTOP_HOME={cgtop_home}", f"CGTOP_TEST={shell.folder}", sys.executable, "-m", "cgtop.tui"]
    return "env " + shlex.join(words)


def ssh_client():
    (client,) = [child for child in psutil.Process().children() if child.name() == "ssh"]
    return client


def test_attach_steer_go_stale_lose_the_connection_and_reconnect(shell, ssh, remote_command, monkeypatch):
    monkeypatch.setattr(remote, "STALE_SECONDS", 1.5)
    shell.run(shell.scripted(block=100), "--detach", "--name", "it's $(a) run")
    wait_for_steps("it's $(a) run")
    with closing(RemoteFeed("box", "", ssh=ssh, remote_command=remote_command)) as feed:
        viewer = Viewer(feed)
        viewer.until_link("live")
        wait_for(lambda: feed.send(Command("eager")))
        viewer.until(lambda state: state.ran_as == "eager" and state.mode.wanted == "eager")

        other = Claim.new("another")  # the reconnection must not have to choose
        ssh_client().send_signal(signal.SIGSTOP)
        viewer.until_link("stale")
        assert "nothing from box" in feed.link.detail and not feed.send(Command("stop"))
        ssh_client().kill()
        viewer.until_link("reconnecting")
        viewer.until_link("live")
        other.release()

        wait_for(lambda: feed.send(Command("graph")))
        viewer.until(lambda state: state.ran_as == "graph")
        wait_for(lambda: feed.send(Command("stop")))
        state = viewer.until(lambda state: state.ended)
    total = entry("it's $(a) run").step
    assert (state.totals.step, state.totals.skipped) == (total, total // 7)
    assert state.history.series().records["count"].sum() == total
    shell.assert_no_process_left()


def test_the_command_line_attaches_and_controls(shell, ssh, remote_command):
    shell.run(shell.scripted(), "--detach", "--name", "it's $(a) run")
    shell.env.pop("PYTHONPATH")
    options = ["--ssh", ssh, "--remote-command", remote_command]
    viewer = shell.start("attach", "box:it's $(a)", "--json", *options)
    wait_for_steps("it's $(a) run")
    assert invoke("ctl", "box:it", "stop", *options).exit_code == 0
    result = finish(viewer)
    summary = strict_json(result.stdout)[-1]
    assert (result.returncode, summary["status"]) == (0, "stopped")
    assert summary["steps"] == entry("it's $(a) run").step


@pytest.mark.slow
def test_a_script_is_watched_steered_and_stopped(shell, ssh, remote_command):
    terminals = pytest.importorskip("terminal")
    loop = """
    try:
        while True:
            step()
            time.sleep(0.01)
            if len(losses) == 5:
                print("five are done")
    except KeyboardInterrupt:
        open("saved", "w").write(str(len(losses)))
    """
    shell.run("--detach", trainer(shell, loop))
    options = ["--ssh", ssh, "--remote-command", remote_command]
    with terminals.Terminal(terminals.CGTOP, "attach", "box:train", *options) as terminal:
        terminal.expect(r"(?s)GRAPH.*followed.*─ loss \d")
        for key, shown in (
            ("o", "(?s)five are done.*tab output or events"),
            (" ", "PAUSED"),
            (" m", "EAGER"),
            ("qq", "Stop the run"),  # the first leaves the page
        ):
            terminal.type(key)
            terminal.expect(shown)
        terminal.type("s")
        assert terminal.wait() == 0
        assert f"stopped after {int((shell.folder / 'saved').read_text()):,} steps" in terminal.text
    shell.assert_no_process_left()


def test_a_passphrase_goes_to_ssh_and_then_keys_go_to_the_run(shell, ssh, remote_command):
    terminals = pytest.importorskip("terminal")
    key = shutil.copy(Path(ssh.split()[-1]).with_name("user"), shell.folder / "locked")
    subprocess.run(["ssh-keygen", "-p", "-P", "", "-N", "quiet meadow", "-f", key], check=True)
    shell.run(shell.scripted(), "--detach")
    options = ["--ssh", f"{ssh} -o BatchMode=no -i {key}", "--remote-command", remote_command]
    with terminals.Terminal(terminals.CGTOP, "attach", "box:a", *options) as terminal:
        terminal.expect("passphrase")
        terminal.type("quiet meadow\n")
        terminal.expect("GRAPH.*live")
        terminal.type("m")
        terminal.expect("EAGER")
        terminal.hang_up()
        terminal.wait()
    assert (entry("a").status, entry("a").mode) == ("running", "eager")
    assert invoke("ctl", "a", "stop").exit_code == 0
    shell.assert_no_process_left()


@pytest.mark.parametrize("askpass", [None, "prefer", "force"])
def test_reconnecting_through_a_jump_host_never_prompts(shell, ssh, remote_command, askpass):
    terminals = pytest.importorskip("terminal")
    config = Path(ssh.split()[-1])
    plain, key = config.with_name("user"), shell.folder / "jump-key"
    shutil.copy(plain, key)
    subprocess.run(["ssh-keygen", "-p", "-P", "", "-N", "quiet meadow", "-f", key], check=True)
    shared = config.read_text().replace(f"IdentityFile {plain}\n", "").split("RemoteCommand")[0]
    (shell.folder / "config").write_text(
        f"Host jump\nIdentityFile {key}\nBatchMode no\n"
        f"Host box\nProxyJump jump\nIdentityFile {plain}\n{shared}"
    )
    asked, program = shell.folder / "asked", shell.folder / "askpass"
    asked.touch()
    program.write_text(f"#!/bin/sh\necho asked >> {asked}\necho quiet meadow\n")
    program.chmod(0o700)
    environ = {"SSH_ASKPASS": str(program), "DISPLAY": "unused", "SSH_ASKPASS_REQUIRE": askpass or ""}
    options = ["--ssh", f"ssh -F {shell.folder}/config", "--remote-command", remote_command]
    with (
        closing(RunHost.create("a")),
        terminals.Terminal(terminals.CGTOP, "attach", "box:a", *options, **environ) as terminal,
    ):
        if not askpass:
            terminal.expect("passphrase")
            terminal.type("quiet meadow\n")
        terminal.expect("live")
        terminal.written = b""
        (client,) = psutil.Process(terminal.process.pid).children()
        client.kill()
        terminal.expect("passphrase|closed|cannot reach")
        assert b"passphrase" not in terminal.written
        assert asked.read_text() == ("asked\n" if askpass else "")
        terminal.expect("reconnecting")
        shutil.copy(plain, key)  # as good as adding it to an agent
        terminal.expect("live")
        terminal.hang_up()
        terminal.wait()
    shell.assert_no_process_left()


@pytest.mark.parametrize(
    ("target", "command", "status", "said"),
    [
        ("box:a", "no-such-cgtop", 1, "--remote-command"),
        ("box:a", r"printf '\0cgtop frames 7\n' #", 1, "version mismatch"),
        ("box:a", "true", 1, "does not answer as cgtop does"),
        ("box:a", "yes #", 1, "does not answer as cgtop does"),
        ("box:missing", None, 2, "box: there is no run `missing`"),
        ("stranger:a", None, 1, "Permission denied"),
    ],
)
def test_a_failed_attach_is_explained(ssh, remote_command, target, command, status, said):
    RunHost.create("a").close()
    result = invoke("attach", target, "--ssh", ssh, "--remote-command", command or remote_command)
    assert result.exit_code == status and said in result.stderr


def test_a_missing_ssh_is_explained():
    assert "cannot run `no-such-ssh`" in invoke("attach", "box:a", "--ssh", "no-such-ssh").stderr


def test_thinning_keeps_totals_and_extremes_within_its_budget():
    source, thinner, sent = RunState(), Thinner(), []
    for tick in range(100):  # ten seconds at 50,000 steps a second, with a flood of prints
        block = steps(tick * 5000 + 1, tick * 5000 + 5000)
        if tick == 41:
            rows = block.rows.copy()
            rows[7, 0], rows[9, 0] = 99, np.nan
            block = ev.Steps.of(block.first, block.names, rows, block.modes)
        events = [*fold(source, block), ev.Timing(block.last, "graph", 2e-5), *[ev.Output("x" * 80)] * 100]
        sent += [kept for event in events for kept in thinner.add(event)]
        sent += thinner.release_steps() if tick % 3 == 0 else []
        sent += thinner.release_readings(1) if tick % 10 == 9 else []
    state = RunState()
    for event in sent:
        state.apply(event)
    records = state.history.series().records
    assert (state.totals, records["count"].sum()) == (source.totals, 500_000)
    assert (records["high"][:, 0].max(), records["bad"].sum()) == (99, 1)
    assert sum(len(encode(event)) for event in sent) < 100_000 + 10 * 15_000
    assert "printed lines left out" in state.log[-1].text


def excerpt_of(feed, viewer, query):
    feed.ask(query)
    viewer.until(lambda _: any(getattr(event, "query", None) == query for event in viewer.events))
    return next(event for event in viewer.events if getattr(event, "query", None) == query)


def test_single_steps_and_times_come_from_the_far_journal(ssh, remote_command):
    with closing(RunHost.create("a")) as host:
        host.publish(steps(1, 500_000))
        host.flush()
        with closing(RemoteFeed("box", "a", ssh=ssh, remote_command=remote_command)) as feed:
            viewer = Viewer(feed)
            viewer.until_link("live")
            records = excerpt_of(feed, viewer, Query("window", 1000, 1099)).series.records
            assert (records["mean"][:, 0] == np.float32(1 / np.arange(1000, 1100))).all()
            assert excerpt_of(feed, viewer, Query("clock", 1, 500_000)).times[-1, 0] == 500_000
