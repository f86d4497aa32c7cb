"""A DDP script under torchrun: both ranks are replayed, and obey a command at the same step."""

import json
import subprocess
import sys

import pytest
from own_loops import state_of
from user_scripts import LEAVE_GROUP

SCRIPT = (
    """
import contextlib, json, os, subprocess, sys, time
import torch, torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, stops, device = dist.get_rank(), sys.argv[1] == "stop", sys.argv[2]
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 2))
model = nn.parallel.DistributedDataParallel(net.to(device))
optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
torch.manual_seed(rank)
try:
    while stops or len(losses) < 60:
        for last in (False, True):
            with contextlib.nullcontext() if last else model.no_sync():
                loss = model(torch.randn(12, 8).to(device)).square().mean()
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item())
        if stops and rank == 0 and len(losses) == 20:
            subprocess.Popen([sys.executable, "-m", "cgtop.tui", "ctl", "ddp", "stop"])
except KeyboardInterrupt:
    pass
with open(f"rank{rank}.json", "w") as file:
    json.dump(losses + [each.sum().item() for each in net.parameters()], file)
"""
    + LEAVE_GROUP
)


def run(folder, *command):
    (folder / "train.py").write_text(SCRIPT)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = subprocess.run([sys.executable, *torchrun, *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.slow
def test_ddp_is_replayed_and_trains_as_plainly(tmp_path, device):
    want = run(tmp_path, "train.py", "end", device)
    got = run(tmp_path, "-m", "cgtop.tui", "--name", "ddp", "train.py", "end", device)
    assert got == [pytest.approx(each, rel=0, abs=0 if device == "cpu" else 1e-3) for each in want]
    totals = state_of("ddp").totals
    assert (totals.step, totals.graph_steps >= 48) == (60, True)


@pytest.mark.slow
def test_all_ranks_stop_at_the_same_step(tmp_path):
    first, second = run(tmp_path, "-m", "cgtop.tui", "--name", "ddp", "train.py", "stop", "cpu")
    assert first == second
    assert state_of("ddp").status.status == "stopped"
