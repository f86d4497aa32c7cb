"""A script replaces what its graphed step uses. It keeps being replayed, and trains as without cgtop."""

import pytest
import torch
from torch import optim
from training_tools import regression, small_net

from cgtop.core import graphed
from cgtop.core.protocol.events import Captured


def rebuilt_optimizer(wrap, device):
    model = small_net().to(device)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()

    for number, (x, y) in enumerate(regression(40)):
        if number == 14:
            saved, optimizer = optimizer.state_dict(), optim.AdamW(model.parameters())
            optimizer.load_state_dict(saved)
        step(x.to(device), y.to(device))
    return model, step


def accelerated_schedule(wrap, device):
    accelerator = pytest.importorskip("accelerate").Accelerator(device_placement=False)
    model = small_net().to(device)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    scheduler = optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 40)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    @wrap
    def step(x, y):
        accelerator.backward((model(x) - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    for x, y in regression(40):
        step(x.to(device), y.to(device))
        scheduler.step()
    return model, step


def new_rollouts(wrap, device):
    model, rollout = small_net().to(device), None
    optimizer = optim.SGD(model.parameters(), lr=0.01)

    @wrap
    def step(rows):
        optimizer.zero_grad()
        model(rollout[rows]).square().mean().backward()
        optimizer.step()

    for x, _ in regression(12):
        rollout = x.to(device)
        for rows in torch.arange(16, device=device).split(4):
            step(rows)
    return model, step


@pytest.mark.parametrize("script", [rebuilt_optimizer, accelerated_schedule, new_rollouts])
def test_a_script_is_mostly_replayed_and_equals_the_plain_one(script, device):
    (model, step), (plain, _) = script(graphed, device), script(lambda fn: fn, device)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    assert step.stats.eager < step.stats.calls / 3, step.stats


def test_a_tensor_that_keeps_being_replaced_is_not_captured_for_ever(monkeypatch):
    events = []
    monkeypatch.setattr("cgtop.core.control.run_control.RunControl.publish", lambda _, e: events.append(e))
    new_rollouts(graphed, "cpu")
    assert 0 < sum(isinstance(each, Captured) for each in events) < 7  # of 12 rollouts
