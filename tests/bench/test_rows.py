"""The rows themselves, in this process, and the whole command."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from configs import DEMOS, write_fixture  # noqa: F401
from launched import Launched

from cgtop.core.bench.endless import without_end
from cgtop.core.bench.plain_rows import PlainRows
from cgtop.core.bench.results import CHECKED_STEPS
from cgtop.core.config.loader import load_config

BASE = Path(__file__).parents[1] / "launch/project/base.yaml"
ONE_CYCLE = "torch.optim.lr_scheduler.OneCycleLR"
OPTIONS = {
    "short batches": [],
    "accumulation": ["accumulate=4", "clip_grad_norm=0.5", "data.shuffle=true"],
    "overflows": [
        *("precision=fp16", "loss_scale.init=4e6"),
        *(f"scheduler={ONE_CYCLE}", "scheduler.init_args={max_lr: 0.1, total_steps: 20, cycle_momentum: no}"),
    ],
    "groups": ["optimizer={class_path: pieces.py:grouped_adamw, init_args: {lr: 0.02}}"],
}


@pytest.mark.parametrize("options", OPTIONS)
def test_a_plain_row_trains_as_the_engine_does(device, options):
    overrides = [f"device={device}", f"steps={CHECKED_STEPS}", *OPTIONS[options]]
    expected = Launched(BASE, *overrides)["loss"]
    config = without_end(load_config(BASE, overrides))
    for name, row in [("eager", "eager"), ("graph", "graph"), ("graph", "bare")][
        : 3 if device == "cuda" else 1
    ]:
        rows = PlainRows(name, config, torch.device("cuda:0" if device == "cuda" else "cpu"))
        try:
            np.testing.assert_allclose(rows.prepare().losses, expected, rtol=0.01)
            assert rows.time(row, 0.02, 0.02) > 0  # past the scheduler's end
        finally:
            if device == "cuda":
                torch.cuda.synchronize()
                torch.cuda.set_stream(torch.cuda.default_stream())


def bench(*args):
    command = [sys.executable, "-m", "cgtop.tui", "bench", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


@pytest.mark.slow
def test_the_command_times_rows_in_turns(write, cgtop_home):
    """Fetching a batch takes 5 ms. Only the engine fetches while it is timed."""
    write(
        "slow.py",
        """
        import time, torch
        def batches():
            print("kept out of the report")
            for x in torch.randn(100, 8, 16, generator=torch.Generator().manual_seed(0)):
                time.sleep(0.005)
                yield x, x[:, :4]
        """,
    )
    config = write("c.yaml", (DEMOS / "linear.yaml").read_text())
    start = time.monotonic()
    done = bench(
        config, "device=cpu", "data=slow.py:batches", "--rows=eager,bare,cgtop", "--seconds=1", "--json"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    eager, bare, cgtop = report["rows"]
    assert bare["problem"] == "needs a CUDA device"
    assert (cgtop["label"], cgtop["replayed"], report["losses_agree"]) == ("cgtop (cpu tape)", 1, True)
    assert len(eager["rounds_us"]) == len(cgtop["rounds_us"]) == 5
    assert 4000 < cgtop["us_per_step"] < (time.monotonic() - start) * 1e6 / CHECKED_STEPS
    assert eager["kernels_per_step"] > 5 and cgtop["kernels_per_step"] > 5
    assert not cgtop_home.exists()


def test_bad_usage_exits_with_2():
    done = bench(DEMOS / "linear.yaml", "--rows=eger")
    assert (done.returncode, "Did you mean `eager`?" in done.stderr) == (2, True)
    done = bench(DEMOS / "linear.yaml", "model.init_args.bais=no", "--rows=eager")
    assert (done.returncode, "Did you mean `bias`?" in done.stderr, done.stdout) == (2, True, "")


@pytest.mark.gpu
def test_a_row_that_cannot_be_captured_says_why_and_the_others_go_on(write):
    write("reads.py", "def loss(out, y):\n    return (out - y).square().mean() * (out.sum().item() != 0)")
    config = write("c.yaml", (DEMOS / "linear.yaml").read_text())
    done = bench(config, "loss=reads.py:loss", "--rows=eager,graph,cgtop", "--seconds=1", "--json")
    report = json.loads(done.stdout)
    eager, graph, cgtop = report["rows"]
    assert "reads.py:2" in graph["problem"]
    assert cgtop["us_per_step"] > 0 and report["losses_agree"]  # followed, or eager where that is quicker
    assert eager["peak_memory_bytes"] > 0
