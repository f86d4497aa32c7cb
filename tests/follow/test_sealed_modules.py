"""Pure modules whose Python is skipped, inside a step whose own Python keeps running."""

import copy

import pytest
import torch
import torch.nn.functional as F
from own_loops import batches, both_ways, network, update
from torch import nn

from cgtop.core import graphed
from cgtop.core.follow.calls.matching import MISS
from cgtop.core.follow.modules import sealed_modules, skip

STEPS, CHANGE = 36, 20


@pytest.fixture
def jumps(monkeypatch):
    """How many torch calls each jump passed over."""
    taken, take = [], skip.Skip.take

    def counted(self, stretch, tensors):
        before = stretch.call.depth
        result = take(self, stretch, tensors)
        taken.extend([] if result is MISS else [stretch.call.depth - before])
        return result

    monkeypatch.setattr(skip.Skip, "take", counted)
    monkeypatch.setattr(sealed_modules, "FIRST_WATCH", 4)
    monkeypatch.setattr(skip, "FEWEST_CALLS", 3)
    monkeypatch.setattr(sealed_modules, "FEWEST_CALLS", 3)
    return taken


class Tower(nn.Module):
    """With views of its input and of a buffer, draws, a buffer write, a tied weight and a nested result."""

    def __init__(self):
        super().__init__()
        self.body, self.norm, self.gain = network("cpu"), nn.BatchNorm1d(6), 1.5
        self.register_buffer("table", torch.arange(12.0) / 12)

    def forward(self, x, scale=1.0):
        shifted = self.norm(x.view(-1, 6) + self.table[: x.shape[-1]])
        with torch.autocast(x.device.type, enabled=False):
            out = self.body(shifted) * self.gain * scale
        return {"out": out, "more": [F.linear(shifted, self.body[0].weight).mean(), None]}


def replace_layer(model):
    model.body[1] = nn.ReLU()


def swap_memory(model):
    model.body[0].weight.data = model.body[0].weight.data * 0.5


CHANGES = {
    "nothing": lambda model: None,
    "an attribute": lambda model: setattr(model, "gain", 0.5),
    "eval": nn.Module.eval,
    "a layer": replace_layer,
    "a hook": lambda model: model.body[1].register_forward_hook(lambda module, args, out: out * 2),
    "a frozen weight": lambda model: model.body[3].weight.requires_grad_(False),
    "a buffer": lambda model: setattr(model, "table", model.table.flip(0)),
    "a buffer's values": lambda model: model.table.mul_(3),
    "a weight's memory": swap_memory,
    "the seed": lambda model: torch.manual_seed(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_pure_model_is_skipped_until_it_changes(device, jumps, change):
    def script(wrap):
        model, seen = Tower().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            result = model(x, scale=1.0 if len(seen) < 30 else 2.0)
            loss = F.mse_loss(result["out"], y) + result["more"].pop(0) ** 2
            loss.backward()
            optimizer.step()
            seen.append(loss.item())

        for index, batch in enumerate(batches(device, STEPS)):
            if index == CHANGE:
                CHANGES[change](model)
            step(*batch)
        assert all("_compiled_call_impl" not in vars(each) for each in model.modules())
        return seen, model.state_dict(), torch.rand(2, device=device)

    assert both_ways(script, device).followed >= STEPS // 2
    assert len(jumps) >= 5
    assert min(jumps) >= 10


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.calls = nn.ModuleList([network("cpu", seed) for seed in range(2)]), 0

    def forward(self, x):
        self.calls += 1
        return self.blocks[0](x) + self.blocks[1](x) / self.calls


class Reading(Counting):
    def forward(self, x):
        first = self.blocks[0](x)
        return first + self.blocks[1](x) * (1.0 if first.sum() > 0 else 0.5)


class Sharing(Counting):
    """Its caller changes the list that it gives out."""

    def __init__(self):
        super().__init__()
        self.kept = [1.0]

    def forward(self, x):
        return (self.blocks[0](x) + self.blocks[1](x)), self.kept


@pytest.mark.parametrize("kind", [Counting, Reading, Sharing])
def test_the_pure_parts_of_another_module_are_skipped(device, jumps, monkeypatch, kind):
    monkeypatch.setattr(sealed_modules, "MOST_FAILURES", 2)

    def script(wrap):
        model, seen = kind().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        def forward(x):
            result = model(x)
            seen.append(kind is Sharing and result[1] is model.kept)
            return result[0] if kind is Sharing else result

        step = wrap(lambda x, y: update(forward, optimizer, x, y))
        return [step(*batch).clone() for batch in batches(device, 50)], seen, model.calls

    assert both_ways(script, device).followed >= 25
    assert len(jumps) >= 10
    assert set(jumps) == {4}


def test_a_copy_made_inside_the_step_uses_its_own_layers(device, jumps):
    def script(wrap):
        model, seen = network(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(x, y):
            seen.append(update(model, optimizer, x, y))
            if len(seen) == CHANGE:
                twin = copy.copy(model)
                vars(twin).update(vars(model), _modules={"0": nn.Tanh()})
                seen.append(twin(x))

        for batch in batches(device, STEPS):
            step(*batch)
        return seen

    both_ways(script, device)
    assert len(jumps) >= 15


def test_a_spot_check_ends_the_skipping_of_a_module_that_changed_unseen(jumps, monkeypatch):
    monkeypatch.setattr(sealed_modules, "SPOT_CHECK", 4)
    model, seen = Tower().eval(), []
    step = graphed(lambda x: seen.append(model(x)["out"].sum().item()))
    x = torch.ones(4, 6)
    for _ in range(16):
        step(x)
    assert jumps
    monkeypatch.setattr(sealed_modules.Guard, "changed", lambda self: "")
    model.gain = 0.0
    for _ in range(12):
        step(x)
    assert seen[0] != 0
    assert seen[-6:] == [0.0] * 6


def test_a_list_that_a_result_shares_with_its_module_stays_shared(device, jumps):
    class Result(dict):
        pass

    class Sharing(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.notes = nn.Sequential(network("cpu"), nn.Tanh()), []

        def forward(self, x):
            result = Result(out=self.body(x))
            result.notes = self.notes
            return result

    def script(wrap):
        model, seen = Sharing().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            result = model(x)
            F.mse_loss(result["out"], y).backward()
            optimizer.step()
            seen.append(result.notes is model.notes)

        for batch in batches(device, STEPS):
            step(*batch)
        return seen, model.state_dict()

    assert both_ways(script, device).followed >= STEPS // 2
