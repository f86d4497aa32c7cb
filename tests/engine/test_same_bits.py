"""Weight copies, half-precision gradients, branches and launches in a row change no bit of eager mode's."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hostile_order import in_hostile_order
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from training_tools import assert_identical, regression, small_net, train

from cgtop.core.config.schema import Graph, LossScale
from cgtop.core.follow.graphed_step import GraphedStep
from cgtop.core.protocol import events as ev
from cgtop.core.workloads.models import TransformerBlock


def run(make, steps, optimizer=optim.AdamW, data=None, **options):
    torch.manual_seed(0)
    model = make()
    optimizer = optimizer([each for each in model.parameters() if each.requires_grad], lr=0.003)
    options = {"precision": "fp16", "loss_scale": LossScale(init=2.0**12, growth_interval=4)} | options
    record = train(
        model, optimizer, data or regression(overflow_at=(0, 7)), loss=nn.MSELoss(), steps=steps,
        scheduler=optim.lr_scheduler.OneCycleLR(optimizer, 0.003, steps), **options,
    )  # fmt: skip
    rows = np.concatenate([each.rows for each in record.of(ev.Steps)])
    return record, (torch.from_numpy(rows), model.state_dict(), optimizer.state_dict()["state"])


def tensors(overflow_at=(7,)):
    return TensorDataset(*map(torch.cat, zip(*regression(200, overflow_at), strict=True)))


@pytest.mark.gpu
def test_ten_thousand_steps_with_dropout_batch_norm_and_overflows():
    both = partial(
        run, partial(small_net, noisy=True), 10_000, data=tensors(), batch_size=16, clip_grad_norm=1
    )
    _, expected = both(mode="eager")
    for graph in (Graph(), Graph(branches=True), Graph(branches=True, unroll=1)):
        record, got = both(graph=graph)
        assert_identical(got, expected)
        assert record.replayed > 9_900 and record.sealed and record.state.totals.skipped > 100


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.last = kind, nn.Linear(8, 32), nn.Linear(32, 2)
        self.middle, self.other = nn.Linear(32, 32), nn.Linear(32, 32)
        if kind == "tied":
            self.other.weight = self.middle.weight
        if kind == "frozen":
            self.middle.requires_grad_(False)
        if kind == "hook":
            self.middle.weight.register_hook(lambda grad: grad * 0.5)
        if kind == "late hook":
            self.middle.weight.register_post_accumulate_grad_hook(self.clamp)
        if kind == "reading hook":
            self.register_buffer("total", torch.zeros(32, 32))
            self.middle.weight.register_post_accumulate_grad_hook(self.add_up)
        if kind == "weight norm":
            nn.utils.parametrizations.weight_norm(self.middle)

    def clamp(self, weight):
        weight.grad.clamp_(-1, 1)

    def add_up(self, weight):
        self.total.add_(weight.grad.nan_to_num(0, 0, 0))

    def forward(self, x):
        x, weight = self.first(x).tanh(), self.middle.weight
        if self.kind == "clamped":
            weight.data.clamp_(-0.1, 0.1)
        if self.kind == "unseen":
            from triton_kernels import add_scaled

            add_scaled(weight.data, weight.data, weight.data, -0.01)
        if self.kind == "read" and x.max().item() > 2:
            raise ValueError("tanh is at most 1")
        if self.kind == "twice":
            x = self.middle(x).tanh()
        if self.kind == "also whole":
            x = x + weight.square().mean()
        x = checkpoint(self.middle, x, use_reentrant=False) if self.kind == "checkpoint" else self.middle(x)
        return self.last(self.other(x.tanh()))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8 * 64), nn.Linear(8, 2)
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=each) for each in (True, False))
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.first(x).view(-1, 8, 8, 8)
        return self.last(F.max_pool2d(self.norm(self.convs[0](x)).relu_() + self.convs[1](x), 2).mean((2, 3)))


def transformer():
    blocks = [TransformerBlock(64, 2, 0.1) for _ in range(2)]
    return nn.Sequential(
        nn.Linear(8, 512), nn.Unflatten(1, (8, 64)), *blocks, nn.Flatten(), nn.Linear(512, 2)
    )


def wide():
    return nn.Sequential(nn.Linear(8, 1024), *(nn.Linear(1024, 1024) for _ in range(4)), nn.Linear(1024, 2))


KINDS = "tied,twice,also whole,frozen,hook,late hook,reading hook,weight norm,clamped,unseen,checkpoint"
CASES = {kind: (partial(Odd, kind), {}) for kind in KINDS.split(",")} | {
    "convolutions": (Convolutional, {}),
    "channels last": (Convolutional, {"channels_last": True, "precision": "bf16", "loss_scale": None}),
    "updated in parts": (wide, {"precision": "bf16", "loss_scale": None}),
    "float32 in parts": (wide, {"precision": "fp32", "loss_scale": None}),
    "transformer": (transformer, {"clip_grad_norm": 0.5}),
    "accumulated": (transformer, {"accumulate": 2}),
    "float32": (transformer, {"precision": "fp32", "optimizer": partial(optim.SGD, momentum=0.9)}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_unusual_uses_of_weights_in_a_hostile_order(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    (make, options), branched = CASES[name], in_hostile_order(monkeypatch)
    record, got = run(make, 60, graph=Graph(unroll=3, force=name == "unseen"), **options)
    assert_identical(got, run(make, 60, mode="eager", **options)[1])
    assert record.replayed > 50 and record.sealed and branched == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["convolutions", "updated in parts", "transformer"])
def test_kernels_that_really_overlap_share_no_workspace(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    make, options = CASES[name]
    both = partial(
        run, make, 150, data=tensors(overflow_at=()), batch_size=1600, **options
    )  # cuBLAS splits long sums
    record, got = both(graph=Graph(branches=True, unroll=2))
    assert_identical(got, both(mode="eager")[1])
    assert record.replayed > 140 and record.sealed and got[0][:, 3].sum() < 100


@pytest.mark.gpu
@pytest.mark.slow
def test_compiled_kernels_in_a_hostile_order(monkeypatch):
    def compiled():
        model = transformer()
        model.compile()
        return model

    branched = in_hostile_order(monkeypatch)
    record, got = run(compiled, 60, graph=Graph(unroll=3))
    assert_identical(got, run(compiled, 60, mode="eager")[1])
    assert record.replayed > 50 and record.sealed and branched == [True, True]


@pytest.mark.gpu
def test_a_further_layer_adds_no_cast():
    def nodes(depth, precision):
        def make():
            return nn.Sequential(nn.Linear(8, 8), *(nn.Linear(8, 8) for _ in range(depth)), nn.Linear(8, 2))

        return run(make, 12, precision=precision, graph=Graph(unroll=1))[0].of(ev.Captured)[0].nodes

    # Four casts a layer would make 40. cuBLAS may split a product in one precision and not in the other.
    assert nodes(11, "fp16") - nodes(1, "fp16") <= nodes(11, "fp32") - nodes(1, "fp32") + 10


@pytest.mark.gpu
def test_a_weight_that_is_written_between_two_launches_is_cast_afresh():
    def trained(**options):
        model = small_net()

        def data():
            model[0].weight.data.mul_(0.5)
            yield from regression(6)

        return run(lambda: model, 60, data=data, **options)

    record, got = trained(graph=Graph(unroll=3))
    assert_identical(got, trained(mode="eager")[1])
    assert record.replayed > 50 and record.of(ev.Captured)[-1].unroll == 3


@pytest.mark.gpu
def test_a_followed_step_has_the_same_update():
    both = partial(run, partial(Odd, "read"), 60, clip_grad_norm=0.1)
    record, got = both()
    assert_identical(got, both(mode="eager")[1])
    assert record.followed


def test_a_step_hook_that_comes_late_is_run(device):
    model, seen = small_net(), []
    optimizer = optim.AdamW(model.parameters())

    def data():
        for number, batch in enumerate(regression(30)):
            if number == 20:
                optimizer.register_step_post_hook(lambda *args: seen.append(0))
            yield batch

    record = train(model, optimizer, data, loss=nn.MSELoss(), steps=30, device=device)
    assert len(seen) == 10 and record.modes[19] == ev.StepMode.GRAPH


def test_launches_in_a_row_share_one_fetch(device, monkeypatch):
    monkeypatch.setattr("cgtop.core.engine.pace.Pace.round_steps", lambda *args: 5)
    calls, again = [], GraphedStep.again
    monkeypatch.setattr(GraphedStep, "again", lambda self, call: calls.append(0) or again(self, call))
    both = partial(run, partial(small_net, noisy=True), 43, device=device)
    record, got = both(graph=Graph(unroll=1))
    assert_identical(got, both(mode="eager")[1])
    assert record.sealed and len(calls) > 25
