"""Ops that take functions: compiled flex_attention is sealed, and the others run between two graphs."""

import pytest
import torch
from doctoring import load
from own_loops import assert_same, state_of
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from cgtop.core import graphed, watch
from cgtop.core.purity.subject import Subject
from cgtop.core.stepping.edits import Edits

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH, WIDTH, STEPS = 128, 16, 10


class Attention(nn.Module):
    def __init__(self, device, fades=False, compiled=True):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.before.requires_grad_(device == "cuda")  # it has no backward on the CPU
        self.bias = nn.Parameter(torch.randn(LENGTH), requires_grad=device == "cuda")
        self.mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, device)
        self.attend = torch.compile(flex_attention) if device == "cuda" and compiled else flex_attention
        self.fades, self.calls = fades, 0

    def forward(self, x):
        if self.fades:
            self.calls += 1
        weight, bias, h = 1 / (1 + self.calls), self.bias, self.before(x)
        h = self.attend(h, h, h, lambda score, b, head, q, k: score + weight * bias[k], self.mask)
        return (self.after(h) - x).square().mean()


def losses_of(wrap, model, device):
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return [step(x) for x in torch.randn(STEPS, 2, 2, LENGTH, WIDTH).to(device)]


def compare(build, device):
    torch.manual_seed(0)
    expected = losses_of(lambda fn: fn, build(), device)
    torch.manual_seed(0)
    with watch("run"):
        assert_same(losses_of(graphed, build(), device), expected, device)
    return state_of("run")


def named(state):
    return any(found.file == __file__ and found.effect for found in state.findings)


@pytest.mark.gpu
def test_flex_attention_is_replayed():
    assert compare(lambda: Attention("cuda"), "cuda").totals.graph_steps >= STEPS - 5


def test_uncompiled_flex_attention_trains_the_same(device):
    assert named(compare(lambda: Attention(device, compiled=False), device))


def test_a_changing_number_reaches_a_score_mod():
    assert named(compare(lambda: Attention("cpu", fades=True), "cpu"))


class Halving(nn.Linear):
    def forward(self, x):
        (x,) = while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))
        return super().forward(x).square().mean()


def test_a_while_loop_runs_as_often_as_it_must_and_is_named(device):
    state = compare(lambda: Halving(WIDTH, WIDTH), device)
    assert named(state)
    assert any("while_loop(" in found.source for found in state.findings)


@pytest.mark.parametrize("call", ["flex_attention(x, x, x)", "torch.cond(x.sum() > 0, abs, abs, (x,))"])
def test_an_edit_beside_one_is_tried_and_kept(call, tmp_path):
    source = (
        "import torch\nfrom torch.nn.attention.flex_attention import flex_attention\n"
        f"def step(x):\n    return {call}.sum() * 0 + 1\n"
    )
    (path := tmp_path / "edited.py").write_text(source)
    step, x, events = load(path).step, torch.ones(1, 1, 4, WIDTH), []
    edits = Edits(Subject(x.device, (step,)), events.append)
    path.write_text(source.replace("+ 1", "+ 22"))
    assert edits.load()
    edits.try_out(lambda: step(x))
    assert step(x) == 22, events
