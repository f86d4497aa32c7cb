"""The command line with the real engine."""

import csv
import io
import os
import signal
import sys

import pytest
from paths import SCRIPTS
from run_helpers import entry, finish, invoke, strict_json, wait_for_steps

from cgtop.core.runs.journal_reader import final_state

CONFIG = """
model: {class_path: core.nets.Net}
loss: {class_path: torch.nn.MSELoss}
data:
  class_path: cgtop.core.workloads.RandomRegression
  init_args: {in_features: 16, out_features: 4}
  batch_size: 32
  shuffle: true
optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.01}}
scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.999}}
"""
NETS = """
from torch import nn
from tui import GREETING

def Net():
    print(GREETING)
    return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4))
"""


@pytest.fixture
def project(shell):
    """A user's project, with a `core` and a `tui` of its own."""
    for path, text in {
        "a.yaml": CONFIG,
        "core/__init__.py": "",
        "core/nets.py": NETS,
        "tui/__init__.py": "GREETING = 'my own tui'",
    }.items():
        (shell.folder / path).parent.mkdir(exist_ok=True)
        (shell.folder / path).write_text(text)
    return shell


def rows_without_mode(run):
    """A resumed run warms up again, and its export says so."""
    return [row[:5] + row[6:] for row in csv.reader(io.StringIO(invoke("export", run).stdout))]


def weights(run, folder):
    import torch

    assert invoke("export", run, "--format", "weights", "-o", folder / f"{run}.pt").exit_code == 0
    return torch.load(folder / f"{run}.pt", map_location="cpu", weights_only=True)


def test_kill_9_and_resume_change_nothing(project, device):
    settings = f"device: {device}\nsteps: 700\ncheckpoint: {{every: 25}}\nprecision: fp16\n"
    (project.folder / "a.yaml").write_text(CONFIG + settings + "loss_scale: {init: 256, growth_interval: 5}")
    script = SCRIPTS / "kill_and_resume.py"
    kills = 20 if device == "cpu" else 4  # each process has to start CUDA
    project.env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import could start it before the fork
    result = project.run("a.yaml", kills, command=[sys.executable, script])
    assert result.stdout.splitlines() == ["0 finished", *["-9 failed"] * kills, "0 finished"], result.stderr
    whole, killed = rows_without_mode("whole"), rows_without_mode("killed")
    assert killed == whole
    assert [row[0] for row in killed[1:]] == [str(step) for step in range(1, 701)]
    totals = final_state(entry("killed").folder).totals
    assert totals.skipped == sum(row[4] == "1" for row in whole) > 0
    assert invoke("logs", "killed").stdout.count("resumed after step") >= kills // 4
    for name, tensor in weights("whole", project.folder).items():
        assert tensor.equal(weights("killed", project.folder)[name])


def test_ctrl_c_checkpoints_though_it_reaches_the_loaders_workers_too(project):
    process = project.start("a.yaml", "device=cpu", "data.num_workers=1", "--json", start_new_session=True)
    wait_for_steps("a")
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process)
    *events, summary = strict_json(result.stdout)
    assert (result.returncode, summary["status"]) == (0, "stopped"), result.stderr
    assert [each["step"] for each in events if each["type"] == "checkpointed"] == [summary["steps"]]
    assert [each["text"] for each in events if each["type"] == "output"] == ["my own tui"]
    project.assert_no_process_left()
