"""The graph of a stock optimizer's update, in a followed step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from own_loops import batches, both_ways, network
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from cgtop.core.follow.launching.updates import Updates

pytestmark = pytest.mark.gpu
STEPS, CHANGE = 26, 17


@pytest.fixture
def eager_updates(monkeypatch):
    """For each followed update, whether the optimizer's Python ran."""
    ran, run = [], Updates.run

    def counted(self, optimizer, attempt):
        ran.append(False)
        run(self, optimizer, lambda: (ran.__setitem__(-1, True), attempt())[1])

    monkeypatch.setattr(Updates, "run", counted)
    return ran


def train(make, change, scales=False):
    def script(wrap):
        model, seen = network("cuda"), []
        optimizer, scaler = make(model.parameters()), torch.amp.GradScaler(init_scale=256, enabled=scales)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append(None)

        for index, (x, y) in enumerate(batches("cuda", STEPS)):
            if index == CHANGE:
                change(model, optimizer)
            optimizer.param_groups[0]["lr"] *= 0.98
            step(x, y * torch.inf if scales and index == CHANGE else y)
        return model.state_dict(), scaler.get_scale()

    both_ways(script, "cuda")


OPTIMIZERS = {
    "AdamW": lambda weights: optim.AdamW(weights, 0.01, eps=0.01),
    "SGD": lambda weights: optim.SGD(weights, 0.05, momentum=0.9),
    "RMSprop": lambda weights: optim.RMSprop(weights, 0.01, eps=0.1),
}
CHANGES = {
    "a setting": lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "cleared state": lambda model, optimizer: optimizer.state.clear(),
    "loaded state": lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "a frozen weight": lambda model, optimizer: model[0].bias.requires_grad_(False),
    "moved weights": lambda model, optimizer: setattr(model[0].weight, "data", model[0].weight.data * 0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("change", CHANGES)
def test_it_replays_until_something_changes(eager_updates, name, change):
    train(OPTIMIZERS[name], CHANGES[change])
    assert eager_updates.count(False) >= 4


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_skips_where_the_scaler_says(eager_updates, name):
    train(OPTIMIZERS[name], lambda model, optimizer: None, scales=True)
    assert not any(eager_updates[-10:])


def test_a_hook_for_all_optimizers_sees_every_update(eager_updates):
    calls, handles = [], []

    def add_hook(model, optimizer):
        handles.append(register_optimizer_step_post_hook(lambda own, *_: calls.append(own is optimizer)))

    def make(weights):
        while handles:
            handles.pop().remove()
        return OPTIMIZERS["AdamW"](weights)

    try:
        train(make, add_hook)
    finally:
        handles.pop().remove()
    assert sum(calls) == 2 * (STEPS - CHANGE)
    assert 0 < len(eager_updates) < CHANGE and not eager_updates[-1]


def test_an_optimizer_of_weights_on_the_host_updates_as_plainly():
    def script(wrap):
        model, head = network("cuda"), torch.nn.Linear(1, 1)
        optimizers = [optim.SGD(each.parameters(), 0.02) for each in (model, head)]

        @wrap
        def step(x):
            head(model(x).cpu().reshape(-1, 1)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        for x, _ in batches("cuda", STEPS):
            step(x)
        return model.state_dict(), head.state_dict()

    assert both_ways(script, "cuda").followed > STEPS / 2
