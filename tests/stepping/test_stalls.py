"""Replays that stop finishing, and process groups that are destroyed under live graphs."""

import json
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from terminal import CGTOP
from torch import nn, optim
from training_tools import Record, regression

from cgtop.core import Engine, graphed
from cgtop.core.config.schema import Graph
from cgtop.core.graphs.cuda import CudaGraph
from cgtop.core.graphs.tape import Tape
from cgtop.core.protocol import events as ev
from cgtop.core.runs.folder import runs_home
from cgtop.core.runs.journal_reader import final_state

# From its tenth launch on, the device is busy for minutes; on a GPU the launch itself returns at once.
HANGING = """
import itertools, time, torch
from cgtop.core.graphs.cuda import CudaGraph
from cgtop.core.graphs.tape import Tape

launches = itertools.count()
for kind, hang in ((Tape, lambda: time.sleep(200)), (CudaGraph, lambda: torch.cuda._sleep(4 * 10**11))):
    kind.replay = lambda self, replay=kind.replay, hang=hang: (replay(self), next(launches) < 10 or hang())

def Net():
    return torch.nn.Linear(16, 4)
"""
CONFIG = """
model: {class_path: "hanging.py:Net"}
loss: torch.nn.MSELoss
data: {class_path: cgtop.core.workloads.RandomRegression, batch_size: 32}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.01}}
graph: {timeout: 2}
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=150)


def test_a_run_is_shown_as_stalled_and_then_fails(device, tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING)
    (tmp_path / "a.yaml").write_text(CONFIG)
    done = run(CGTOP, "a.yaml", f"device={device}", "--json", cwd=tmp_path)
    *_, summary = objects = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, summary["status"]) == (1, "failed") and summary["graph_steps"]
    assert [each["timeout"] for each in objects if each["type"] == "stalled"] == [2]
    assert "no replay has finished for 2 s" in final_state(runs_home() / "a").status.cause


def test_a_script_that_waits_for_a_stalled_replay_is_ended(device, tmp_path):
    script = f"""
        from cgtop.core import graphed, watch
        model = Net().to("{device}")
        step = graphed(lambda x: model(x).sum().detach(), timeout=2)
        with watch("own"):
            while True:
                step(torch.ones(2, 16, device="{device}")).item()
    """
    (tmp_path / "own.py").write_text(HANGING + textwrap.dedent(script))
    done = run(sys.executable, "own.py", cwd=tmp_path)
    status = final_state(runs_home() / "own").status
    assert (done.returncode, status.status) == (1, "failed")
    assert status.cause.startswith("Stalled") and status.cause in done.stderr


def test_a_stall_that_ends_costs_nothing(monkeypatch):
    noticed, replay = threading.Event(), Tape.replay

    class Noticing(Record):
        def publish(self, event):
            super().publish(event)
            if isinstance(event, ev.Stalled):
                noticed.set()
                if event.over:
                    self.script[0] = ["stop"]

    monkeypatch.setattr("cgtop.core.stepping.stalls.WARN_SECONDS", 0.5)
    monkeypatch.setattr(Tape, "replay", lambda tape: (noticed.wait(60), replay(tape)))
    model, record = nn.Linear(8, 2), Noticing()
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    options = {"loss": nn.MSELoss(), "device": "cpu", "graph": Graph(timeout=None), "sink": record}
    record.run(Engine(model, optimizer, regression(), **options), "stopped")
    assert [each.over for each in record.of(ev.Stalled)] == [False, True]
    assert record.replayed and record.state.stalled is None


@pytest.mark.parametrize("timeout", [0, -1, "soon"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="`timeout` is a number of seconds"):
        graphed(print, timeout=timeout)


@pytest.mark.gpu
def test_graphs_that_hold_collectives_are_freed_before_their_group(monkeypatch):
    import torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        graphs, replay = set(), CudaGraph.replay
        monkeypatch.setattr(CudaGraph, "replay", lambda graph: (graphs.add(graph), replay(graph)))

        @graphed
        def step(x):
            dist.all_reduce(doubled := x * 2)
            return doubled

        assert [step(torch.full((), n, device="cuda")).item() for n in range(8)] == list(range(0, 16, 2))
        graphs.clear()  # of a toy's
        step(torch.full((), 0, device="cuda"))
        assert graphs and not any(graph.closed for graph in graphs)
    finally:
        dist.destroy_process_group()
    assert all(graph.closed for graph in graphs)
