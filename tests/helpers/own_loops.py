"""Helpers for tests of training whose loop is not cgtop's."""

import json

import torch
from run_helpers import invoke
from torch import nn

from cgtop.core import graphed
from cgtop.core.runs.folder import find_run
from cgtop.core.runs.journal_reader import read_state


def network(device, seed=0, dropout=0.1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2)).to(device)


def batches(device, count, size=4):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, size, 6, generator=generator).to(device)
    return [(x, x[:, :2] * 2 - x[:, 2:4]) for x in inputs]


def assert_same(actual, expected, device, loose=False):
    """Exact on the CPU. On a GPU the optimizer's kernel differs from the plain one."""
    tolerance = 0 if device == "cpu" else 2e-2 if loose else 2e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


def state_of(name):
    return read_state(find_run(name))[0]


def rows_of(name):
    return [json.loads(line) for line in invoke("export", name, "--format", "jsonl").stdout.splitlines()]


def messages_of(name):
    return " ".join(getattr(event, "text", "") for event in state_of(name).log)


def update(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def both_ways(script, device, loose=False, **options):
    """`script(wrap)` gives what is to be compared. Returns the `stats` of the last function wrapped."""
    steps = []

    def wrap(fn):
        steps.append(graphed(fn, **options))
        return steps[-1]

    expected = script(lambda fn: fn)
    assert_same(script(wrap), expected, device, loose)
    return steps[-1].stats
