"""Each option of the YAML file, against a plain PyTorch loop."""

import runpy
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from configs import write_fixture  # noqa: F401
from launched import Launched
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from cgtop.core.protocol import events as ev

PROJECT = Path(__file__).parent / "project"
pieces = SimpleNamespace(**runpy.run_path(str(PROJECT / "pieces.py")))


@pytest.fixture
def train(device):
    return lambda *overrides: Launched(PROJECT / "base.yaml", f"device={device}", *overrides)


class Plain:
    """base.yaml, written out."""

    def __init__(self, device, model=pieces.network, optimizer=None, loss=F.mse_loss):
        torch.manual_seed(0)
        self.device, self.model, self.loss = device, model().to(device), loss
        self.optimizer = (
            optimizer(self.model)
            if optimizer
            else torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        )
        self.seen = defaultdict(list)

    def forward(self, batch):
        if isinstance(batch, dict):
            return self.model(**{key: value.to(self.device) for key, value in batch.items()})["loss"]
        return self.loss(self.model(batch[0].to(self.device)), batch[1].to(self.device))

    def step(self, *batches, clip=None):
        self.optimizer.zero_grad()
        loss = sum(map(self.forward, batches)) / len(batches)
        loss.backward()
        self.seen["loss"].append(loss.item())
        self.seen["lr"].append(self.optimizer.param_groups[0]["lr"])
        if clip:
            self.seen["grad_norm"].append(nn.utils.clip_grad_norm_(self.model.parameters(), clip).item())
        self.optimizer.step()

    def run(self, batches=None, steps=24, **options):
        for batch in islice(cycle(batches or pieces.batches()), steps):
            self.step(batch, **options)
        return self

    @torch.no_grad()
    def validate(self, batches):
        self.model.eval()
        loss = np.mean([self.forward(batch).item() for batch in batches])
        self.model.train()
        return loss


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-6)


def agree(run, plain):
    for name, values in plain.seen.items():
        close(run[name], values)
    run.assert_sealed(0.5)


def test_a_step_functions_other_scalars_are_metrics(train, device):
    def loss(out, y):
        plain.seen["mae"].append(F.l1_loss(out, y).item())
        return F.mse_loss(out, y)

    plain = Plain(device, loss=loss)
    agree(train("loss=null", "step=pieces.py:step_with_metrics"), plain.run())


def test_epochs_take_in_the_short_last_batch_and_advance_an_epoch_scheduler(train, device):
    plain = Plain(device)
    scheduler = lr_scheduler.ExponentialLR(plain.optimizer, 0.5)
    for _ in range(4):
        plain.run(steps=6)
        scheduler.step()
    spec = "{class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}, interval: epoch}"
    agree(train("steps=null", "epochs=4", f"scheduler={spec}"), plain)


HELD_OUT = "validate.data={class_path: pieces.py:samples, init_args: {count: 24, seed: 9}, batch_size: 8}"


@pytest.mark.parametrize(
    ("options", "every", "batches"), [((), 6, 3), (("validate.every=8", "validate.batches=2"), 8, 2)]
)
def test_validation_runs_in_eval_mode_and_leaves_training_alone(train, device, options, every, batches):
    plain, expected = Plain(device), {}
    for step, batch in enumerate(pieces.batches() * 4, 1):
        plain.step(batch)
        if step % every == 0:
            expected[step] = plain.validate(pieces.batches(count=24, seed=9)[:batches])
    run = train(HELD_OUT, *options)
    agree(run, plain)
    assert [event.step for event in run.all(ev.Validated)] == list(expected)
    close([event.metrics["loss"] for event in run.all(ev.Validated)], list(expected.values()))


def test_a_plateau_scheduler_follows_the_validation_loss(train, device):
    plain = Plain(device)
    scheduler = lr_scheduler.ReduceLROnPlateau(plain.optimizer, factor=0.5, patience=0, threshold=0.2)
    for _ in range(6):
        scheduler.step(plain.run(steps=6).validate(pieces.batches(count=24, seed=9)))
    assert 2 < len(set(plain.seen["lr"])) < 6
    run = train(
        HELD_OUT,
        "steps=36",
        "scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau",
        "scheduler.init_args={factor: 0.5, patience: 0, threshold: 0.2}",
    )
    agree(run, plain)


def test_nested_objects_in_a_project_with_its_own_core(write, device):
    write("core/__init__.py", "")
    write("core/data.py", (PROJECT / "pieces.py").read_text())
    path = write(
        "nested.yaml",
        """
        model:
          class_path: torch.nn.Sequential
          init_args:
            - {class_path: torch.nn.Linear, init_args: [6, 5]}
            - {class_path: torch.nn.SiLU}
            - class_path: torch.nn.Linear
              init_args: {in_features: 5, out_features: 2, dtype: {ref: torch.float32}}
        loss: {class_path: torch.nn.functional.huber_loss, init_args: {delta: 0.5}}
        data: core.data.batches
        optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.05, momentum: 0.9}}
        scheduler:
          class_path: torch.optim.lr_scheduler.SequentialLR
          init_args:
            milestones: [5]
            schedulers:
              - {class_path: torch.optim.lr_scheduler.LinearLR}
              - {class_path: torch.optim.lr_scheduler.CosineAnnealingLR, init_args: {T_max: 30}}
        steps: 24
        """,
    )
    plain = Plain(
        device,
        lambda: nn.Sequential(nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 2)),
        loss=nn.HuberLoss(delta=0.5),
    )
    stages = [lr_scheduler.LinearLR(plain.optimizer), lr_scheduler.CosineAnnealingLR(plain.optimizer, 30)]
    scheduler = lr_scheduler.SequentialLR(plain.optimizer, stages, [5])
    for batch in pieces.batches() * 4:
        plain.step(batch)
        scheduler.step()
    agree(Launched(path, f"device={device}"), plain)


def test_an_optimizer_factory_gets_the_model(train, device):
    run = train("optimizer={class_path: pieces.py:grouped_adamw, init_args: {lr: 0.02}}")
    agree(run, Plain(device, optimizer=lambda model: pieces.grouped_adamw(model, 0.02)).run())


@pytest.mark.parametrize("scaling", ["false", "true"])
def test_accumulated_gradients_are_unscaled_then_clipped(train, device, scaling):
    plain, batches = Plain(device), cycle(pieces.batches())
    for _ in range(24):
        plain.step(*islice(batches, 3), clip=0.8)
    assert min(plain.seen["grad_norm"]) < 0.8 < max(plain.seen["grad_norm"])
    agree(train("accumulate=3", "clip_grad_norm=0.8", f"loss_scale={scaling}"), plain)


@pytest.mark.parametrize("workers", [0, 2])
def test_loader_options(train, device, workers):
    loader = DataLoader(pieces.OneByOne(), 8, collate_fn=pieces.collate_doubled, drop_last=True)
    run = train(
        "data.class_path=pieces.py:OneByOne",
        "data.collate_fn=pieces.py:collate_doubled",
        "data.drop_last=true",
        f"data.num_workers={workers}",
    )
    agree(run, Plain(device).run(list(loader)))


@pytest.mark.parametrize("source", ["samples", "OneByOne"])
def test_shuffling_takes_each_sample_once_an_epoch_in_a_new_order(train, source):
    options = ("loss=null", "step=pieces.py:step_with_ids", f"data.class_path=pieces.py:{source}")
    run = train(*options, "data.shuffle=true")
    close(run["sum"].reshape(4, 6).sum(1), [pieces.samples().tensors[0][:, 0].sum().item()] * 4)
    assert len({tuple(epoch) for epoch in run["first"].reshape(4, 6)}) == 4


def test_ready_batches_on_the_device(train, device):
    run = train(f"data={{class_path: pieces.py:batches, init_args: {{device: {device}}}}}")
    agree(run, Plain(device).run())


def test_a_generator_function_is_called_again_each_epoch(train, device):
    agree(train("data=pieces.py:generated"), Plain(device).run())


def test_padding_leaves_two_graphs_and_the_same_losses(train, device):
    batches = list(DataLoader(pieces.sequences(), 2, collate_fn=pieces.collate_sequences))
    assert len({batch["labels"].shape for batch in batches}) > 8
    data = "{class_path: pieces.py:sequences, batch_size: 2, collate_fn: pieces.py:collate_sequences, pad: 8}"
    run = train("model=pieces.py:NextToken", "loss=null", f"data={data}", "steps=60")
    agree(run, Plain(device, pieces.NextToken).run(batches, 60))
    run.assert_sealed(0.9)
    assert max(capture.graphs for capture in run.all(ev.Captured)) == 2


@pytest.mark.parametrize("on", [False, True])
def test_channels_last_and_tf32_reach_the_step(train, device, on, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    run = train(
        *("model=pieces.py:convolutions", "data.class_path=pieces.py:images"),
        *("loss=null", "step=pieces.py:step_with_settings", f"channels_last={on}", f"tf32={on}"),
    )
    assert {*run["images"], *run["weights"], *run["tf32"]} == {on}
    plain = Plain(device, pieces.convolutions, loss=F.cross_entropy).run(list(DataLoader(pieces.images(), 8)))
    np.testing.assert_allclose(run["loss"], plain.seen["loss"], rtol=0.02)
    run.assert_sealed(0.5)
