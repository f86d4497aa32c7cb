"""A viewer, a run and a relay of version 0.1.0 each work with today's other side."""

import subprocess
from contextlib import closing
from pathlib import Path

import msgspec
from run_helpers import CGTOP, Viewer, steps

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.excerpts import Excerpt, Query
from cgtop.core.protocol.frames import Decoder
from cgtop.core.protocol.state import RunState, Standing
from cgtop.core.runs.serving.host import RunHost
from cgtop.core.runs.ssh.remote import RemoteFeed

STREAM = Path(__file__).with_name("relay-0.1.0.stream")  # what its relay sent for a run of 600 steps
# Its frames and their fields, besides `time`. It steps over other frames, and ignores other fields.
FRAMES = {
    "started": "host name pid source",
    "setup": "backend device device_name gpu_uuid parameters precision ranks total_steps",
    "phase": "detail name",
    "status_changed": "bad_config cause status traceback",
    "mode_changed": "fallback step wanted",
    "steps": "first modes names values",
    "rewound": "graph_steps skipped step",
    "timing": "data_wait device host mode rank step wall",
    "captured": "graphs memory nodes seconds step unroll",
    "findings": "findings repeated step",
    "verified": "compared message same step",
    "profiled": "idle kernels_per_step mode seconds step steps top trace",
    "validated": "metrics step",
    "checkpointed": "path step",
    "message": "level text",
    "output": "stream text",
    "machine": "cpu gpu_problem gpus memory_total memory_used rank rss",
    "buckets": "names records",
    "totals": "graph_steps last_skip latest mode skipped step",
    "reset": "",
    "standing": """capture_steps checkpoint findings graph machines mode phases profiles rank_timing
        setup started status timing totals validations verified""",
    "heartbeat": "detail folder state",
    "joined": "pid rank",
    "flush": "",
    "covers": "size",
    "command": "action value",
}


def test_its_frames_have_lost_no_field_and_need_no_new_one():
    kinds = {kind.__struct_config__.tag: kind for kind in (*ev.Event.__subclasses__(), Command)}
    for tag, names in FRAMES.items():
        fields = msgspec.structs.fields(kinds[tag])
        assert {each.name for each in fields if each.required} <= set(names.split()), tag
        assert set(names.split()) <= {each.name for each in fields}, tag


def test_its_viewer_gets_the_whole_run_from_the_frames_that_it_knows(cgtop_home):
    with closing(RunHost.create("a")) as host:
        host.publish(ev.Provenance(("cgtop", "a.yaml")))
        host.publish(steps(1, 7000))
    state, decoder = RunState(), Decoder()
    with subprocess.Popen([*CGTOP, "relay", "a"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        events = []
        while not any(isinstance(event, Standing) for event in events):
            data = relay.stdout.read1()
            assert data
            events += decoder.events(data)
    for event in events:
        if event.__struct_config__.tag in FRAMES:
            state.apply(event)
    assert (state.status.status, state.totals.skipped) == ("stopped", 1000)
    assert state.history.series().records["count"].sum() == 7000


def test_its_relay_shows_a_run_and_a_query_is_told_why_it_has_no_answer(tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text(f"#!/bin/sh\ncat '{STREAM}'\ncat > /dev/null\n")
    ssh.chmod(0o700)
    with closing(RemoteFeed("box", "released", ssh=str(ssh))) as feed:
        viewer = Viewer(feed)
        viewer.until_link("ended")
        state = viewer.until(lambda state: state.ended)
        assert (state.totals.step, state.provenance) == (600, None)
        assert state.history.series().records["high"].max() == 1
        feed.ask(Query("window", 1, 50))
        viewer.until(lambda _: isinstance(viewer.events[-1], Excerpt))
        assert "cgtop on box is too old" in viewer.events[-1].problem
