"""Two real gloo ranks under torchrun, against one plain process on the joined batches."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import ranks_scenarios
import torch
from paths import HELPERS
from training_tools import Record, assert_identical, assert_same_rows

from cgtop.core.checkpoints.files import read_weights
from cgtop.core.protocol import events as ev

pytestmark = pytest.mark.xdist_group("ranks")

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(HELPERS), os.environ.get("PYTHONPATH", "")])}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    (out / "ranks.yaml").write_text(ranks_scenarios.CONFIG)
    command = [*TORCHRUN, "-m", "ranks_scenarios", out]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-6000:]
    records = {}
    for name, events in torch.load(out / "rank0.pt", weights_only=False).items():
        records[name] = Record(folder=out / name.replace("resumed", "stopped"), events=events)
        for event in events:
            records[name].state.apply(event)
    return records


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    model = ranks_scenarios.Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    scaler, rows = torch.amp.GradScaler("cpu", 1024, growth_interval=5), []
    loader = torch.utils.data.DataLoader(ranks_scenarios.samples(), 16)
    for x, y in itertools.islice(itertools.cycle(list(loader)), 24):
        optimizer.zero_grad()
        loss, scale, lr = model(x, y), scaler.get_scale(), scheduler.get_last_lr()[0]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if not (skipped := scaler.get_scale() < scale):
            scheduler.step()
        rows.append((loss.item(), scale, lr, skipped))
    return np.array(rows, np.float32), model.state_dict()


@pytest.mark.parametrize(
    "name", ["ddp", "switching", "failing", "followed", "stale", "resumed", "fsdp resumed", "fsdp reading"]
)
def test_two_ranks_match_one_process_on_the_joined_batches(runs, plain, name):
    record, (expected, weights) = runs[name], plain
    before = [runs[name.replace("resumed", "stopped")].rows] if "resumed" in name else []
    rows = np.concatenate([*before, record.rows])
    assert_same_rows(rows, expected)
    assert rows[:, 3].sum() == 4  # the overflows that one rank had alone
    torch.testing.assert_close(read_weights(record.folder), weights, rtol=1e-4, atol=1e-5)


def test_switches_and_resumes_change_no_bit(runs):
    for name in ("switching", "failing", "followed", "resumed"):
        assert_identical(read_weights(runs[name].folder), read_weights(runs["ddp"].folder))
    assert runs["ddp"].replayed >= 10 and runs["ddp"].sealed and runs["resumed"].sealed
    assert ev.StepMode.EAGER in runs["switching"].modes[13:] and runs["switching"].state.verified.same
    assert 6 <= runs["stopped"].state.totals.step < 24


def test_a_sharded_run_keeps_its_best_checkpoint(runs):
    validations = [each for name in ("best stopped", "best resumed") for each in runs[name].of(ev.Validated)]
    step = min(validations, key=lambda each: each.metrics["loss"]).step
    folder = runs["best resumed"].folder / "checkpoints"
    assert step > 2  # so one folder has replaced another
    assert_identical(read_weights(folder / "best.pt"), read_weights(folder / f"step-{step}"))


@pytest.mark.parametrize("name", ["failing", "followed"])
def test_what_one_rank_cannot_seal_is_followed_on_both_and_names_the_rank(runs, name):
    assert runs[name].replayed
    assert {each.rank for each in runs[name].state.findings if each.effect == "python"} == {1}


def test_a_change_on_one_rank_makes_both_capture_again(runs):
    assert "MEDDLING[0]" in runs["stale"].messages and len(runs["stale"].state.capture_steps) > 1


def test_the_first_rank_reports_for_all(runs):
    assert set(runs["ddp"].state.rank_timing) == {0, 1} and runs["ddp"].state.setup.ranks == 2


def test_a_killed_rank_ends_the_run_with_its_cause(tmp_path):
    (tmp_path / "ranks.yaml").write_text(ranks_scenarios.CONFIG)
    command = [*TORCHRUN, "-m", "cgtop.tui", tmp_path / "ranks.yaml", "steps=100000000", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes) as torchrun:
        try:
            assert any(json.loads(line)["type"] == "captured" for line in torchrun.stdout)
            ranks = psutil.Process(torchrun.pid).children()
            next(each for each in ranks if each.environ()["RANK"] == "1").send_signal(signal.SIGKILL)
            killed = time.monotonic()
            lines = [json.loads(line) for line in torchrun.stdout]
            assert torchrun.wait() != 0 and time.monotonic() - killed < 30
        finally:
            torchrun.terminate()
    assert lines[-1]["status"] == "failed"
    assert any("rank" in line.get("cause", "").lower() for line in lines)
    assert not any(each.is_running() for each in ranks)


@pytest.mark.parametrize("name", ["overflow", "fsdp overflow"])
def test_trouble_on_the_second_rank_is_named_by_the_first(runs, name):
    batch, layer = runs[name].of(ev.Overflow)
    assert batch.cause == "batch" and batch.message.startswith("On rank 1: The input batch of step 5 ")
    assert (layer.module, layer.phase) == ("net.0.0", "gradient") and layer.message.startswith("On rank 1")
