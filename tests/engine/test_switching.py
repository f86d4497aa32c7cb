"""Commands, failed captures and resumes change nothing about what is learnt."""

import random
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset
from training_tools import assert_identical, regression, small_net, train

from cgtop.core import Engine
from cgtop.core.config.schema import Checkpoint, Graph, LossScale
from cgtop.core.engine.checkpoints import export_weights
from cgtop.core.graphs.backend import capturing
from cgtop.core.protocol import events as ev


def noisy_run(device, data=None, model=None, **options):
    model = model or small_net(noisy=True)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    record = train(
        model, optimizer, data or regression(overflow_at=(0, 7), last=5), loss=nn.MSELoss(), device=device,
        scheduler=optim.lr_scheduler.CosineAnnealingLR(optimizer, 500), precision="fp16",
        loss_scale=LossScale(init=2.0**12, growth_interval=4), **options,
    )  # fmt: skip
    return record, (model.state_dict(), optimizer.state_dict()["state"])


@pytest.mark.parametrize(("seed", "unroll"), [(0, 1), (1, 3), (2, "auto")])
def test_random_commands_equal_an_all_eager_run_bit_for_bit(device, seed, unroll, tmp_path):
    steps = 150 if device == "cpu" else 1200
    expected, final = noisy_run(device, steps=steps, mode="eager")
    choose = random.Random(seed)
    actions = [
        "graph",
        "eager",
        "recapture",
        "pause",
        "recapture",
        "verify",
        "checkpoint",
        "profile",
        "graph",
    ] * 2
    moments = sorted(choose.sample(range(1, steps - 20), len(actions)))
    script = {
        step: [action] for step, action in zip(moments, choose.sample(actions, len(actions)), strict=True)
    }
    record, state = noisy_run(device, steps=steps, script=script, graph=Graph(unroll=unroll), folder=tmp_path)
    np.testing.assert_array_equal(record.rows, expected.rows)
    assert_identical(state, final)
    assert expected.replayed == 0 and expected.rows[0, 3] == 1
    assert 0 < record.replayed < steps - 5 and len(record.state.capture_steps) > 3
    assert all(each.same for each in record.of(ev.Verified) if each.compared)
    assert [each.first for each in record.of(ev.Steps)][1:] == [
        each.last + 1 for each in record.of(ev.Steps)
    ][:-1]


class FailsToCapture(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        if capturing(x.device):
            raise ArithmeticError("not while capturing")
        return out


def test_a_failed_capture_names_the_line_and_the_step_is_followed(device):
    _, final = noisy_run(device, steps=30, mode="eager")
    model = FailsToCapture(*small_net(noisy=True))
    record, state = noisy_run(
        device, model=model, steps=30, script={10: ["recapture"]}, graph=Graph(force=True)
    )
    assert_identical(state, final)
    note = next(each for each in record.state.findings if "not while capturing" in each.message)
    assert "raise ArithmeticError" in Path(note.file).read_text().splitlines()[note.line - 1]
    assert note.effect == "python" and record.replayed


def test_verifying_a_step_with_a_data_dependent_shape_changes_nothing(device):
    def rows(script):
        model = small_net()
        options = {"loss": lambda out, y: (out - y)[y > 0].square().mean(), "device": device, "steps": 20}
        return train(model, optim.SGD(model.parameters(), lr=0.1), regression(), script=script, **options)

    record = rows({10: ["verify"]})
    assert record.state.verified.same or not record.state.verified.compared
    np.testing.assert_array_equal(record.rows, rows({}).rows)


def tensors():
    x, y = (torch.cat(column) for column in zip(*regression(5, last=7), strict=True))
    return TensorDataset(x, y)


def generated():
    for _ in range(6):
        x = torch.randn(16, 8) * random.random() + np.random.rand()
        yield x, x[:, :2]


DATA = {
    "tensors": lambda: {"data": tensors(), "batch_size": 16, "shuffle": True, "accumulate": 2},
    "samples": lambda: {"data": list(tensors()), "batch_size": 16, "shuffle": True},
    "loader": lambda: {"data": DataLoader(tensors(), 16, shuffle=True)},
    "generator": lambda: {"data": generated},
}


@pytest.mark.parametrize("kind", DATA)
def test_a_resumed_run_equals_an_uninterrupted_one(device, kind, tmp_path):
    def run(steps, **options):
        random.seed(steps if options.get("resume") else 0)
        np.random.seed(0)
        return noisy_run(device, steps=steps, **DATA[kind](), **options)

    expected, final = run(40, mode="eager")
    rows = []
    for steps in (9, 18, 40):
        options = {"checkpoint": Checkpoint(every=4, keep=2), "graph": Graph(unroll=2)}
        record, state = run(steps, folder=tmp_path, resume=bool(rows), **options)
        rows.append(record.rows)
    np.testing.assert_array_equal(np.concatenate(rows), expected.rows)
    assert_identical(state, final)
    assert record.state.totals.skipped == expected.state.totals.skipped and record.replayed
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-36.pt", "step-40.pt"]
    assert export_weights(tmp_path, tmp_path / "weights.pt") == 40
    plain = small_net(noisy=True)
    plain.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert_identical(plain.to(device).state_dict(), final[0])


Pair = namedtuple("Pair", "left right")


@dataclass
class Target:
    y: torch.Tensor
    weight: float


class Nested(nn.Linear):
    def forward(self, inputs, target, flags):
        (pair,) = inputs["pairs"]
        out = super().forward(pair.left + pair.right.float()) * flags[:, None]
        return {"loss": (out - target.y).square().mean() * target.weight, "size": out.abs().mean()}


def test_any_nesting_is_sealed_up_to_the_limit_of_signatures_and_followed_beyond(device):
    def run(**options):
        torch.manual_seed(0)
        model, batches = Nested(8, 2), []
        for number, (x, y) in enumerate(regression()):
            inputs = {"pairs": [Pair(x, x.numpy().astype(np.int8))]}
            batches.append({"inputs": inputs, "target": Target(y, 1.0 + number % 3), "flags": x[:, 0] > 0})
        return train(
            model, optim.SGD(model.parameters(), lr=0.05), batches, steps=33, device=device, **options
        )

    record = run(graph=Graph(max_graphs=2))
    np.testing.assert_array_equal(record.rows, run(mode="eager").rows)
    assert record.replayed > 20 and "size" in record.state.totals.latest
    assert "not-graphed" in [each.code for each in record.state.findings]


def test_events_can_be_read_without_a_sink(device):
    model = small_net()
    engine = Engine(
        model, optim.SGD(model.parameters(), lr=0.1), iter(regression()), loss=nn.MSELoss(), device=device
    )
    events = list(engine.start().events())
    assert sum(len(each.modes) for each in events if isinstance(each, ev.Steps)) == 12
    assert events[-1].status == "finished"


def test_the_profile_counts_kernels_in_both_modes(device, tmp_path):
    script = {1: ["profile"], 40: ["graph"], 80: ["profile"]}
    record, _ = noisy_run(device, regression(), steps=600, mode="eager", script=script, folder=tmp_path)
    assert set(record.state.profiles) == {"eager", "graph"}
    for profile in record.state.profiles.values():
        assert profile.kernels_per_step > 10 and profile.top[0].seconds > 0
        assert "traceEvents" in Path(profile.trace).read_text()
    if device == "cuda":
        assert record.state.profiles["eager"].idle > record.state.profiles["graph"].idle
