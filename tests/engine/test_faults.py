"""Each fault ends in a true status and a clear message, with the steps and the checkpoint before it kept."""

import gc
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from paths import HELPERS, TESTS
from torch import nn, optim
from training_tools import regression, small_net, train

from cgtop.core.checkpoints import files as checkpoint_files
from cgtop.core.config.schema import Checkpoint, Graph, LossScale
from cgtop.core.data.source import Loading
from cgtop.core.data.sources import source_of
from cgtop.core.protocol import events as ev

FIXTURE = TESTS / "checkpoints" / "fixtures" / "checkpoint-format-1.pt"


def run(data, device="cpu", model=None, **options):
    model = model or small_net()
    options = {"loss": nn.MSELoss(), "steps": 60, "expect": "failed"} | options
    return train(model, optim.SGD(model.parameters(), lr=0.05), data, device=device, **options)


def line_of(cause):
    file, line, _ = cause.split(":", 2)
    return Path(file).read_text().splitlines()[int(line) - 1]


def test_a_loader_that_raises_loses_no_step_before_it(device, tmp_path):
    def batches():
        yield from regression(23)
        raise OSError("disk gone")

    record = run(batches, device, folder=tmp_path, checkpoint=Checkpoint(every=10), graph=Graph(unroll=4))
    assert record.state.totals.step == 23 and record.state.checkpoint.step == 20
    assert record.state.status.cause.endswith("OSError: disk gone")
    assert "raise OSError" in line_of(record.state.status.cause)


def test_a_model_that_raises_is_named_by_its_line(device):
    class Picky(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(16, 8))

    record = run(regression(last=5), device, Picky(8, 2))
    assert record.state.totals.step == 11
    assert "x.view(16, 8)" in line_of(record.state.status.cause)


@pytest.mark.parametrize(
    ("data", "loss", "words"),
    [
        ([], nn.MSELoss(), "gave no batches"),
        (regression(), nn.MSELoss(reduction="none"), "not a tensor of shape [16, 2]"),
        ([{"x": torch.ones(1)}], nn.MSELoss(), "must be (inputs..., target)"),
    ],
)
def test_unusable_data_and_losses_are_explained(data, loss, words):
    status = run(data, loss=loss).state.status
    assert words in status.cause and not status.traceback


def test_running_out_of_memory_suggests_a_way_out(device):
    def greedy(out, y):
        if device == "cpu":
            raise torch.OutOfMemoryError("out of memory")
        return torch.empty(1 << 42, device=device)

    assert "smaller batch" in run(regression(), device, loss=greedy).state.status.cause


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.rand(2)


def test_a_dead_loader_worker_fails_the_run_and_does_not_hang_it(tmp_path):
    config = "model: {class_path: torch.nn.PReLU}\noptimizer: {class_path: torch.optim.SGD}\n"
    config += "data: {class_path: dying.py:Data, batch_size: 8, num_workers: 1}\nstep: dying.py:step\n"
    (tmp_path / "run.yaml").write_text(config)
    (tmp_path / "dying.py").write_text(
        "import os, torch\n"
        "def step(model, x): return model(x).sum()\n"
        "class Data:\n"
        "    def __len__(self): return 64\n"
        "    def __getitem__(self, index): return os._exit(3) if index == 40 else torch.rand(2)\n"
    )
    command = [sys.executable, "-m", "cgtop.tui", tmp_path / "run.yaml", "--headless"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "worker" in done.stdout + done.stderr


class Collects(Noise):
    def __getitem__(self, index):
        gc.collect()
        return torch.tensor(len(self.collected))


def test_a_worker_leaves_the_garbage_that_it_inherits_alone():
    data = Collects()
    data.collected, cycle = [], Noise()
    gc.disable()
    try:
        cycle.itself = cycle
        weakref.finalize(cycle, data.collected.append, True)
        del cycle
        source = source_of(data, Loading(batch_size=32, num_workers=1))
        source.open(0)
        assert not next(source).any()
    finally:
        gc.enable()


def test_workers_give_the_same_random_batches_after_a_skip():
    def batches(skip):
        source = source_of(Noise(), Loading(batch_size=8, num_workers=2))
        source.open(1, skip)
        return torch.stack(list(source))

    whole = batches(0)
    assert torch.equal(batches(1), whole[1:]) and len(whole.unique()) == whole.numel()


@pytest.mark.parametrize(
    ("spoil", "scale", "words"),
    [
        (lambda out, y: out.sum() * torch.nan, None, "not been finite since step 1."),
        (
            lambda out, y: (out * 0).sum().sqrt(),
            LossScale(init=4, min=1),
            "lowest loss scale, 1: every step since step 3",
        ),
    ],
)
def test_a_run_that_cannot_learn_warns_and_then_fails(spoil, scale, words, monkeypatch, tmp_path):
    monkeypatch.setattr("cgtop.core.control.health.FAIL_AFTER", 55)
    record = run(regression(), loss=spoil, loss_scale=scale, folder=tmp_path, checkpoint=Checkpoint(every=50))
    assert words in record.messages and words in record.state.status.cause
    assert (record.state.checkpoint is None) == (scale is None)  # NaN weights are never saved


def test_a_checkpoint_that_cannot_be_written_is_a_warning_until_the_end(tmp_path):
    (tmp_path / "checkpoints").write_text("in the way")
    record = run(regression(), folder=tmp_path, steps=8, checkpoint=Checkpoint(every=5))
    assert "No checkpoint at step 5" in record.messages and record.state.totals.step == 8
    assert "ended at step 8 without a checkpoint: File exists" in record.state.status.cause


def test_a_format_1_checkpoint_resumes(tmp_path):
    def momentum_run(**options):
        model = small_net()
        optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        options |= {
            "scheduler": optim.lr_scheduler.StepLR(optimizer, 4),
            "loss_scale": LossScale(growth_interval=4),
        }
        return train(model, optimizer, regression(), loss=nn.MSELoss(), steps=14, device="cpu", **options)

    (tmp_path / "checkpoints").mkdir()
    shutil.copy(FIXTURE, tmp_path / "checkpoints" / "step-6.pt")
    record = momentum_run(folder=tmp_path, resume=True)
    assert record.of(ev.Rewound)[0].step == 6
    np.testing.assert_allclose(record.rows, momentum_run().rows[6:], rtol=1e-5)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:999]), "cannot read"),
        (lambda path: torch.save({"cgtop_format": checkpoint_files.FORMAT + 1}, path), "Update cgtop"),
        (lambda path: torch.save({"model": nn.Linear(1, 1)}, path), "objects other than tensors"),
        (
            lambda path: torch.save(nn.Linear(1, 1), path, _use_new_zipfile_serialization=False),
            "objects other than tensors",
        ),
        (lambda path: path.write_text("cGLOBAL warming\nis no checkpoint\n"), "not from torch.save"),
    ],
)
def test_an_unreadable_checkpoint_is_refused_and_kept(write, words, tmp_path):
    path = tmp_path / "checkpoints" / "step-6.pt"
    path.parent.mkdir()
    write(path)
    assert words in run(regression(), folder=tmp_path, resume=True).state.status.cause
    assert path.exists()


def test_resuming_with_another_scheduler_is_refused(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(FIXTURE, tmp_path / "checkpoints" / "step-6.pt")
    cause = run(regression(), folder=tmp_path, resume=True).state.status.cause
    assert "trained with StepLR, and this run has no scheduler" in cause


@pytest.mark.gpu
def test_a_device_side_assert_fails_the_run_with_advice():
    script = """
import torch
from training_tools import train
model = torch.nn.Embedding(4, 2)
batches = [(torch.tensor([9 if step == 30 else 1]), torch.ones(1, 2)) for step in range(200)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
record = train(model, optimizer, batches, loss=torch.nn.MSELoss(), steps=200, expect="failed")
print(record.state.status.cause, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=HELPERS, capture_output=True, text=True)
    assert "index or class label out of range" in done.stdout, done.stderr
