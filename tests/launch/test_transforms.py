"""torch.compile, float8, DDP and FSDP, alone and together, at world size 1."""

import numpy as np
import pytest
import torch
from training_tools import Record

from cgtop.core.checkpoints.files import read_weights
from cgtop.core.config.loader import load_config
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol import events as ev

# pytest would keep each of torchao's in a list, and the step would not be pure.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CONFIG = """
model: {class_path: net.py:Net}
loss: {class_path: torch.nn.MSELoss}
data:
  class_path: cgtop.core.workloads.RandomRegression
  init_args: {in_features: 32, out_features: 4, samples: 4096}
  batch_size: 32
optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.003}}
scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.99}}
precision: bf16
graph: {unroll: 4}
steps: 30
"""
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1)), nn.Linear(64, 4))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "run.yaml").write_text(CONFIG)

    def run(*overrides, folder=None, resume=False, script=()):
        if folder:
            folder.mkdir(exist_ok=True)
        record = Record(dict(script), folder)
        return record.run(launch(load_config(tmp_path / "run.yaml", overrides), record, resume=resume))

    yield run
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("float8", ["false", "true"])
@pytest.mark.parametrize("compiled", ["false", "true"])
@pytest.mark.parametrize("parallel", ["null", "ddp", "fsdp"])
def test_each_combination_replays_and_matches_eager(run, parallel, compiled, float8):
    overrides = (f"parallel={parallel}", f"compile={compiled}", f"float8={float8}")
    record, eager = run(*overrides, script={12: ["recapture"]}), run(*overrides, "mode=eager")
    assert record.replayed >= 17 and record.sealed, record.state.findings
    np.testing.assert_array_equal(record.rows, eager.rows)
    np.testing.assert_allclose(record.rows[0], run("mode=eager", "steps=1").rows[0], rtol=0.1)
    assert record.rows[-5:, 0].mean() < 0.9 * record.rows[:5, 0].mean()
    assert ("compiling" in [each.name for each in record.of(ev.Phase)]) == (compiled == "true")


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "RMSprop"])
def test_a_sharded_fp16_run_resumes_and_matches_an_unsharded_one(run, device, optimizer, tmp_path):
    overrides = (f"device={device}", "precision=fp16", "loss_scale.init=1e7", "clip_grad_norm=0.5")
    overrides += (f"optimizer.class_path=torch.optim.{optimizer}",)
    expected = run(*overrides, folder=tmp_path / "whole")
    first = run(*overrides, "parallel=fsdp", "steps=15", folder=tmp_path / "sharded")
    second = run(*overrides, "parallel=fsdp", folder=tmp_path / "sharded", resume=True)
    np.testing.assert_allclose(np.concatenate([first.rows, second.rows]), expected.rows, rtol=5e-3)
    torch.testing.assert_close(
        read_weights(second.folder), read_weights(expected.folder), rtol=1e-2, atol=1e-3
    )
    assert expected.state.totals.skipped and second.sealed == (device == "cuda"), second.state.findings


@pytest.mark.gpu
def test_a_recompile_after_capture_is_noticed(run):
    record = run("compile=true", "data.init_args.samples=330", "steps=60")
    assert "compiled the model again" in record.messages and record.state.graph.graphs == 2


def test_the_cpu_emulates_float8_ignores_compile_and_says_both(run):
    overrides = ("device=cpu", "float8=true", "compile=true", "steps=8")
    record = run(*overrides)
    for words in ("converted 1 of 2", "left 1 (64×4)", "emulated", "ignores `compile`"):
        assert words in record.messages
    assert record.replayed == 5 and record.sealed, record.state.findings
    np.testing.assert_array_equal(record.rows, run(*overrides, "mode=eager").rows)
    assert not np.array_equal(record.rows, run("device=cpu", "steps=8").rows)


def test_ddp_names_a_parameter_that_the_loss_does_not_use(run, tmp_path):
    (tmp_path / "spare.py").write_text(
        NET + "        self.spare = nn.Parameter(self[1].bias.detach().clone())\n"
    )
    record = Record()
    config = load_config(tmp_path / "run.yaml", ["model=spare.py:Net", "parallel=ddp", "device=cpu"])
    assert "does not depend on `spare`" in record.run(launch(config, record), "failed").state.status.cause


@pytest.mark.parametrize("parallel", ["null", "fsdp"])
def test_a_loss_with_parameters_is_trained_and_resumed(run, tmp_path, parallel):
    (tmp_path / "weighted.py").write_text(
        "import torch\n"
        "class Loss(torch.nn.Linear):\n"
        "    def forward(self, out, y): return (out - y).square().mean() + self.weight.square().sum()\n"
    )
    overrides = (
        "device=cpu",
        f"parallel={parallel}",
        "loss={class_path: weighted.py:Loss, init_args: [64, 9, false]}",
    )
    whole, folder = run(*overrides, "steps=12").rows, tmp_path / "run"
    parts = run(*overrides, "steps=6", folder=folder), run(*overrides, "steps=12", folder=folder, resume=True)
    np.testing.assert_array_equal(np.concatenate([each.rows for each in parts]), whole)
    assert whole[-1, 0] < whole[0, 0] - 1
