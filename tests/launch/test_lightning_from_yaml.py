"""A config whose model is a LightningModule."""

import runpy
from pathlib import Path

import pytest
import torch
from lightning_modules import fit
from own_loops import assert_same, rows_of, state_of

from cgtop.core.config.loader import load_config
from cgtop.core.engine.checkpoints import export_weights
from cgtop.core.launch.checking import check
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol.commands import Command
from cgtop.core.runs.folder import Claim, find_run
from cgtop.core.runs.serving.host import RunHost

PROJECT = """
import argparse
import lightning
import torch
from lightning_modules import Regressor, loader

class Model(Regressor):
    def __init__(self, odd=argparse.Namespace(a=1)):
        super().__init__()
        self.save_hyperparameters()
        self.network[2].p = 0

class Reading(Regressor):
    def training_step(self, batch):
        return self.loss(batch) / batch[0].max().item()

def stream():
    yield from (loader().dataset[index] for index in torch.randperm(10).tolist())

class Batches(lightning.LightningDataModule):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(2)
"""
CONFIG = """
model: {class_path: project.py:Regressor}
data:
  class_path: cgtop.core.workloads.RandomRegression
  init_args: {in_features: 6, out_features: 2, samples: 40}
  batch_size: 4
  shuffle: true
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "project.py").write_text(PROJECT)

    def load(*overrides, data=None):
        text = (
            CONFIG
            if data is None
            else f"model: {{class_path: project.py:Model}}\ndata: {{class_path: {data}}}"
        )
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def train(config, name, *commands, resume=False):
    host = RunHost(Claim.new(name, reuse=resume))
    driver = launch(config, host, resume=resume)
    for command in commands:
        driver.send(command)
    driver.start().join()
    host.close()
    return state_of(name)


def weights(name, tmp_path):
    export_weights(find_run(name), tmp_path / "weights.pt")
    return torch.load(tmp_path / "weights.pt")


@pytest.mark.parametrize("data", ["project.py:Batches", "project.py:loader"])
def test_it_trains_as_the_same_trainer_would(config, device, data, tmp_path):
    keys = (f"device={device}", "epochs=3", "accumulate=2", "clip_grad_norm=0.5", "checkpoint.every=4")
    state = train(config(*keys, data=data), "run")
    module = runpy.run_path(str(tmp_path / "project.py"))["Model"]()
    fit(module, device, max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=0.5, logger=False)
    assert (state.status.status, state.totals.step, state.setup.total_steps) == ("finished", 15, 15)
    assert state.totals.graph_steps >= 10 and not state.totals.followed_steps
    assert_same(weights("run", tmp_path), dict(module.state_dict()), device)
    assert {path.name for path in (find_run("run") / "checkpoints").iterdir()} == {"step-12.pt", "step-15.pt"}
    assert [each.step for each in state.validations] == ([5, 10, 15] if "Batches" in data else [])


@pytest.mark.parametrize(("first", "every"), [(7, "null"), (10, "null"), (7, 7)])
def test_a_resumed_run_equals_an_unbroken_one(config, device, first, every, tmp_path):
    held_out = "{class_path: project.py:loader}"
    keys = (
        f"device={device}",
        "precision=fp16",
        "loss_scale={init: 1e6, growth_interval: 3}",
        f"validate.data={held_out}",
        f"validate.every={every}",
    )
    whole = train(config(*keys, "steps=24"), "whole", Command("lr", 0.005))
    train(config(*keys, f"steps={first}"), "broken", Command("lr", 0.005), resume=True)
    for _ in range(2):  # the second time there is nothing left to do
        state = train(config(*keys, "steps=24"), "broken", resume=True)
        assert (state.status.status, state.totals.step) == ("finished", 24)
    assert state.totals.skipped == whole.totals.skipped > 0
    expected, actual = ([row | {"mode": 0} for row in rows_of(name)] for name in ("whole", "broken"))
    assert_same(actual, expected, device, loose=True)
    assert_same(weights("broken", tmp_path), weights("whole", tmp_path), device, loose=True)
    assert expected[1]["lr"] == pytest.approx(0.005)


def test_a_periodic_checkpoint_at_an_epochs_end_resumes_exactly(config, tmp_path):
    keys = (
        "device=cpu",
        "epochs=3",
        "checkpoint={every: 10, keep: 3}",
        "validate.data={class_path: project.py:loader}",
    )
    train(config(*keys), "run")
    expected = rows_of("run"), weights("run", tmp_path)
    for step in (20, 30):
        (find_run("run") / "checkpoints" / f"step-{step}.pt").unlink()
    assert train(config(*keys), "run", resume=True).totals.step == 30
    assert [row["loss"] for row in rows_of("run")] == [row["loss"] for row in expected[0]]
    assert_same(weights("run", tmp_path), expected[1], "cpu")


@pytest.mark.parametrize("first", [10, 14])
def test_a_stream_of_unknown_length_resumes_where_it_was(config, first):
    for name, steps in (("whole", 25), ("broken", first), ("broken", 25)):
        train(config("device=cpu", f"steps={steps}", data="project.py:stream"), name, resume=True)
    expected, actual = ([row["loss"] for row in rows_of(name)] for name in ("whole", "broken"))
    assert (len(actual), actual) == (25, expected)


def test_stop_saves_a_checkpoint(config):
    state = train(config("device=cpu", "mode=eager"), "run", Command("stop"))
    assert (state.status.status, state.totals.step, state.checkpoint.step) == ("stopped", 1, 1)


@pytest.mark.parametrize(
    "override",
    [
        "optimizer={class_path: torch.optim.SGD}",
        "loss=torch.nn.MSELoss",
        "graph.unroll=4",
        "parallel=fsdp",
        "loss_scale=true",
    ],
)
def test_a_key_that_cannot_apply_is_an_error(config, override):
    status = train(config("device=cpu", "steps=1", override), "run").status
    assert status.bad_config
    assert f"`{override.partition('=')[0]}` cannot apply" in status.cause


def test_check_verifies_a_sound_module_and_names_a_bad_line(config, device):
    findings, verified = check(config(f"device={device}", "accumulate=2"))
    assert verified.same
    assert all(each.severity == "note" for each in findings)
    findings, _ = check(config(f"device={device}", "model.class_path=project.py:Reading"))
    assert findings[0].code == "host-read"
    assert ".item()" in PROJECT.splitlines()[findings[0].line - 1]


def test_the_demo_config_is_replayed(device):
    keys = [
        f"device={device}",
        "steps=12",
        "model.init_args.width=16",
        "validate.every=6",
        "data.init_args.samples=1024",
    ]
    state = train(load_config(Path(__file__).parents[2] / "demo_configs" / "lightning.yaml", keys), "run")
    assert (state.status.status, state.totals.graph_steps) == ("finished", 8)
    assert [list(each.metrics) for each in state.validations] == [["loss", "accuracy"]] * 2
