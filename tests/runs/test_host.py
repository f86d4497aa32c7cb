import os
import random
import re
import socket
import stat

import psutil
import pytest
from run_helpers import Viewer, entry, invoke, steps, wait_for

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.findings import Finding
from cgtop.core.protocol.frames import Decoder, encode
from cgtop.core.protocol.state import Reset, RunState
from cgtop.core.runs import folder, local
from cgtop.core.runs.errors import BadRequest
from cgtop.core.runs.folder import Claim, find_run
from cgtop.core.runs.journal_reader import read_state
from cgtop.core.runs.local import LocalFeed
from cgtop.core.runs.removing import remove_run
from cgtop.core.runs.serving.host import RunHost
from cgtop.core.runs.sockets import connect


@pytest.fixture
def host():
    host = RunHost.create("a")
    host.publish(ev.StatusChanged("running"))
    yield host
    host.close()


@pytest.fixture
def view():
    viewers = []
    yield lambda folder: viewers.append(Viewer(LocalFeed(folder))) or viewers[-1]
    for viewer in viewers:
        viewer.feed.close()


def test_early_late_and_finished_viewers_all_get_the_whole_run(host, view):
    early = view(host.folder)
    early.until_link("live")
    for first in range(1, 30_000, 3):
        host.publish(steps(first, first + 2))
    host.flush()
    late = view(host.folder)
    late.until_link("live")
    host.publish(ev.StatusChanged("finished"))
    host.close()
    for viewer in (early, late, view(host.folder)):
        state = viewer.until_link("ended")
        assert (state.status.status, state.totals.step, state.totals.skipped) == ("finished", 30_000, 4285)
        records = state.history.series().records
        assert (records["count"].sum(), records["high"][0, 0]) == (30_000, 1)
        assert not viewer.feed.send(Command("stop"))
    assert (host.folder / "journal").stat().st_size < 18 * 30_000


def test_each_finding_is_logged_once_and_a_resume_forgets_them(host):
    first, second = (Finding("error", code, "why") for code in ("first", "second"))
    for findings in [(first,), (second, first), (first,), (first, second)]:
        host.publish(ev.Findings(3, findings))
    host.close()
    assert re.findall(r"\[(\w+)\]", invoke("logs", "a").stdout) == ["first", "second", "second"]
    assert read_state(host.folder)[0].findings == (first, second)
    RunHost(Claim.existing(host.folder)).close()
    assert read_state(host.folder)[0].findings == ()


def test_commands_wait_for_a_driver_and_garbage_is_ignored(host, view):
    viewer = view(host.folder)
    viewer.until_link("live")
    host.command(Command("pause"))
    received = []
    host.on_command = received.append
    noise = random.Random(0).randbytes(100_000)
    with connect(host.folder / "socket", 30) as sock:
        sock.sendall(noise + bytes(5000) + encode(ev.StatusChanged("failed")) + encode(Command("eager")))
        sock.sendall(encode(Command("stop"))[:-1])
    wait_for(lambda: len(received) == 2)
    assert viewer.feed.send(Command("lr", 0.25))
    wait_for(lambda: len(received) == 3)
    assert received == [Command("pause"), Command("eager"), Command("lr", 0.25)]
    assert entry("a").status == "running"


def test_a_bad_event_or_handler_does_not_end_the_record(host, view):
    viewer = view(host.folder)
    viewer.until_link("live")
    host.on_command = lambda command: 1 / 0
    viewer.feed.send(Command("pause"))
    viewer.until(lambda state: "ZeroDivisionError" in str(state.log))
    for event in (steps(1, 5), ev.Steps(6, ("loss",), b"", b"\1"), ev.Timing(5, "fast", 1), steps(6, 9)):
        host.publish(event)
    assert viewer.until(lambda state: state.totals.step == 9).history.series().records["count"].sum() == 9
    assert "could not record a Timing" in str(view(host.folder).until(lambda state: len(state.log) == 5).log)


def test_a_frozen_viewer_loses_detail_and_catches_up_exactly(host):
    with connect(host.folder / "socket", 30) as frozen:
        data = frozen.recv(100)
        for round in range(30):
            for _ in range(250):
                host.publish(ev.Output("x" * 1000))
            host.publish(steps(round * 10 + 1, round * 10 + 10))
            host.flush()
        state, decoder, events = RunState(), Decoder(), []
        while state.totals.step < 300:
            for event in decoder.events(data + frozen.recv(1 << 20)):
                state.apply(event)
                events.append(event)
            data = b""
    assert sum(isinstance(event, Reset) for event in events) == 2
    assert sum(isinstance(event, ev.Output) for event in events) < 5000
    assert state.history.series().records["count"].sum() == 300


def test_a_viewer_follows_a_run_into_its_resume(host, view):
    host.publish(steps(1, 10))
    host.close()
    viewer = view(host.folder)
    assert viewer.until_link("ended").status.status == "stopped"
    again = RunHost(Claim.new("a", reuse=True))
    again.publish(ev.Rewound(5))
    again.publish(steps(6, 20))
    state = viewer.until(lambda state: state.totals.step == 20)
    again.close()
    assert not state.ended
    assert state.history.series().records["first"].tolist() == list(range(1, 21))


def test_a_run_is_private_and_opens_no_network_port(cgtop_home):
    before = set(psutil.Process().net_connections("inet"))
    host = RunHost.create("a")
    assert set(psutil.Process().net_connections("inet")) <= before
    assert stat.S_IMODE((host.folder / "socket").stat().st_mode) == 0o600
    host.close()
    for path in (cgtop_home, *cgtop_home.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_long_folder_path_still_gets_a_socket(tmp_path, monkeypatch, view):
    monkeypatch.setenv("CGTOP_HOME", str(tmp_path / ("deep é " * 30)))
    host = RunHost.create("a")
    (viewer := view(host.folder)).until_link("live")
    assert viewer.until(lambda state: state.started).started.name == "a"
    host.close()


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "/x", "a/b", "-x", "a:b", "a\nb", "\x1b[2J", "a\0", "\udcff", "é" * 51]
)
def test_a_name_cannot_escape_or_act(name, tmp_path):
    with pytest.raises(BadRequest, match="cannot name a run"):
        RunHost.create(name)
    assert not list(tmp_path.iterdir())


def test_a_run_is_never_overwritten_or_shared(host):
    with pytest.raises(BadRequest, match="exists"):
        RunHost.create("a")
    with pytest.raises(BadRequest, match="still running"):
        Claim.new("a", reuse=True)
    names = [Claim.new(None, source) for source in ("x/a.yaml", "a.yaml", "my é\x1b.yaml", "...")]
    assert [claim.folder.name for claim in names] == ["a-2", "a-3", "my-é", "run"]


def test_a_run_is_found_by_name_prefix_or_folder(host):
    for name in ("linear", "linear-2", "mlp"):
        Claim.new(name).release()
    assert [find_run(run).name for run in ("linear", "m", str(host.folder))] == ["linear", "mlp", "a"]
    for run, message in [("lin", "any of linear, linear-2"), ("lniear", "mean `linear`"), ("..", "no run")]:
        with pytest.raises(BadRequest, match=message):
            find_run(run)


def test_only_a_run_folder_is_removed(tmp_path):
    (tmp_path / "journal").write_text("dear diary")
    with pytest.raises(BadRequest, match="not a run folder"):
        remove_run(find_run(str(tmp_path)))
    assert os.listdir(tmp_path) == ["journal"]


def test_another_hosts_run_is_followed_read_only_and_is_not_dead(monkeypatch, view):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "node7")
        host = RunHost.create("far")
    # Neither its lock nor its socket reaches this host.
    host._claim.release()
    (host.folder / "socket").unlink()
    host.publish(ev.StatusChanged("running"))
    viewer = view(host.folder)
    viewer.until_link("read-only")
    host.publish(steps(1, 40))
    viewer.until(lambda state: state.totals.step == 40)
    assert viewer.feed.link.host == "node7" and not viewer.feed.send(Command("stop"))
    assert (entry("far").status, entry("far").host) == ("running", "node7")
    with pytest.raises(BadRequest, match="still running on node7"):
        remove_run(host.folder)
    monkeypatch.setattr(local, "_FOREIGN_STALE", 0.2)
    viewer.until_link("stale")
    host.close()
    assert viewer.until_link("ended").status.status == "stopped"


def test_a_silent_run_of_another_host_can_be_taken_over(monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "node7")
        Claim.new("far").release()
    assert entry("far").status == "starting"
    monkeypatch.setattr(folder, "_SILENCE", 0.3)
    Claim.new("far", reuse=True).release()
    assert entry("far").host == socket.gethostname()
