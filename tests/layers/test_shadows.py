"""Going back to sound weights runs none of the user's Python again, and changes no result."""

import gc
import math
import threading
import weakref
from collections import Counter

import pytest
import torch
from own_loops import state_of
from planting import START, named, nested_net, plant
from torch import nn
from torch.nn import functional
from training_tools import assert_identical, regression

from cgtop.core import watch
from cgtop.core.graphs._torch import compilations, in_dispatch_mode
from cgtop.core.layers.intercepting import Interception
from cgtop.core.layers.look import Look
from cgtop.core.layers.shadowing import Shadowing
from cgtop.core.layers.shadows import Shadows
from cgtop.core.layers.spare_weights import SpareWeights

STEPS = START + 80
calls = Counter()


@torch.library.custom_op("cgtop_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    calls["op"] += 1
    return x * 2


doubled.register_autograd(lambda ctx, gradient: gradient * 2)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        calls["function"] += 1
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        calls["backward"] += 1
        return gradient


class Counting(nn.Module):
    def forward(self, x):
        calls["forward"] += 1
        thread = threading.Thread(target=print, args=("from another thread",))
        thread.start()
        thread.join()
        return doubled(Counted.apply(x))


def event_of(model, device, loss=functional.mse_loss):
    """Of a plain loop in fp32."""
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
    with watch("shadows") as run:
        for x, y in regression(STEPS):
            value = loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            run.log(loss=value)
    assert not in_dispatch_mode()
    return named(state_of("shadows").log)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_users_python_runs_once_a_step_and_another_threads_prints_all_arrive(device, capsys, phase):
    calls.clear()
    model = plant(nested_net(), "1.3", phase, math.nan)
    model[1][1] = Counting()
    model[0].register_forward_hook(lambda *_: calls.update(["hook"]))
    model[0].weight.register_hook(lambda _: calls.update(["gradient hook"]))
    event = event_of(model, device)
    assert (event.module, event.phase) == ("1.3", phase) and "with the weights of step" in event.message
    assert calls == dict.fromkeys(("forward", "function", "backward", "op", "hook", "gradient hook"), STEPS)
    assert capsys.readouterr().out.count("from another thread") == STEPS


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state = nn.LSTM(16, 16), None

    def forward(self, x):
        x, state = self.rnn(x[None], self.state)
        self.state = tuple(each.detach() for each in state)
        return x[0]


class Routing(nn.Module):
    """Its sizes depend on the weights."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 2), nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(x[chosen == number])
        return out * shares[:, None]


PARTS = {
    "carried state": Carrying,
    "routing": Routing,
    "batch norm": lambda: nn.BatchNorm1d(16),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
}


@pytest.mark.parametrize("phase", ["forward", "gradient"])
@pytest.mark.parametrize("part", PARTS)
def test_what_the_nan_has_spread_to_gets_no_blame(device, part, phase):
    model = plant(nested_net(), "1.3", phase, math.nan)
    model[1][1] = PARTS[part]()
    event = event_of(model, device)
    assert (event.module, event.phase, event.cause) == ("1.3", phase, "overflow")


def test_a_loss_that_has_ruined_the_weights_is_told(device):
    count, model = iter(range(1, STEPS + 1)), nested_net()
    event = event_of(model, device, lambda out, y: (out.tanh().mean() / 4 + START - 0.5 - next(count)).sqrt())
    assert all(each.isnan().any() for each in model.parameters())
    assert event.module == "" and "though every module's output is" in event.message


class Awkward(nn.Module):
    """It draws, writes to buffers, and has ops that take another path under a dispatch mode."""

    def __init__(self, device):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.RReLU(), nn.Linear(64, 16)
        )
        self.fill, self.generator = nn.Parameter(torch.ones(())), torch.Generator(device).manual_seed(3)

    def forward(self, x):
        x = self.net(x)
        x = x + torch.empty_like(x).normal_(generator=self.generator) * torch.bernoulli(x.detach().sigmoid())
        x = x.masked_fill(x < 0, self.fill) / torch.linalg.svdvals(x.detach())[0] + 1
        x = x.detach()[None, :4, :4] @ x.view(-1, 4, 4)
        return x.prod(-1).sum() + x.cumprod(-1).sum()


def test_a_shadowed_step_gives_the_bits_of_a_plain_one_and_measures_the_spare_weights(device):
    def step(shadowed, factor):
        torch.manual_seed(0)
        model, x, spare = Awkward(device).to(device), torch.randn(32, 8, device=device), SpareWeights()
        spare.keep(list(model.parameters()), 0, False)
        model.net[0].weight.data *= factor
        look = Look(True, lambda leaves: None, Shadowing(spare.before(1), 4) if shadowed else None)
        interception = Interception(
            look.around if shadowed is not None else lambda _, run, args, __: run(*args)
        )
        try:
            (loss := model(x)).backward()
        finally:
            interception.end()
            look.close()
        assert look.failure is None
        extents = look.extents.read()
        gradients = [each.grad for each in model.parameters()]
        results = (
            loss.detach(),
            gradients,
            model.state_dict(),
            model.generator.get_state(),
            torch.rand(1, device=device),
        )
        return results, [extents[each.result[0]] for each in look.calls[:5]]

    results, measured = step(True, 3)
    assert_identical(results, step(None, 3)[0])
    assert measured == step(False, 1)[1]


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, RuntimeError])
def test_shadows_that_fail_cost_no_step(device, monkeypatch, failure):
    def fail(self, tensor):
        if tensor.grad_fn is not None:
            raise failure
        return usual(self, tensor)

    usual = Shadows.of
    monkeypatch.setattr(Shadows, "of", fail)
    event = event_of(plant(nested_net(), "1.3", "forward", math.nan), device)
    assert (event.module, event.cause) == ("", "weights")


def test_shadows_keep_no_model_alive(device):
    model = plant(nested_net(), "1.3", "backward", math.nan)
    weights = weakref.ref(model[0].weight)
    assert event_of(model, device).module == "1.3"
    del model
    gc.collect()
    assert weights() is None


def test_a_compiled_part_stays_compiled_and_a_layer_after_it_is_named(device):
    def backend(graph, inputs):
        return lambda *args: (calls.update(["compiled"]), graph(*args))[1]

    calls.clear()
    model, before = plant(nested_net(), "3", "forward", math.nan), compilations()
    model[1].compile(backend=backend)
    model[1].forward = lambda x, parts=tuple(model[1]): parts[3](parts[0](x).tanh())
    assert event_of(model, device).module == "3"
    assert calls["compiled"] == STEPS and compilations() == before + 1


def test_a_look_leaves_attention_on_its_fast_path(device):
    """Off it, the places that are padded are not zero."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    teacher = nn.TransformerEncoder(layer, 1).to(device).eval()
    x, padding = torch.randn(2, 4, 16, device=device), torch.eye(4, device=device)[[3, 3]].bool()

    class Student(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                target = teacher(x, src_key_padding_mask=padding)
            return super().forward(x), target

    student, look = Student(16, 16).to(device), Look(True, lambda leaves: None)
    interception = Interception(look.around)
    try:
        _, target = student(x)
    finally:
        interception.end()
        look.close()
    assert look.calls and not target[padding].any() and torch.equal(target, student(x)[1])
