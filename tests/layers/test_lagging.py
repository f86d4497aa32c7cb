"""A device that finishes nothing until the host waits for it, as a shared GPU may."""

import math
import time
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from own_loops import state_of
from planting import named, nested_net, plant, trained
from torch import nn
from training_tools import regression

from cgtop.core import graphed, watch
from cgtop.core.control import reporter, rows
from cgtop.core.engine import loop
from cgtop.core.engine.pace import Pace


@pytest.fixture(autouse=True)
def lagging(monkeypatch):
    queue = deque()

    class Event:
        def record(self):
            queue.append(self)

        def query(self):
            return self not in queue

        def elapsed_time(self, end):
            return 0.01  # ms, so that hundreds of steps seem to be no wait

    clock = SimpleNamespace(sleep=lambda _: queue.popleft(), perf_counter=time.perf_counter)
    monkeypatch.setattr(reporter, "_HostEvent", Event)
    monkeypatch.setattr(reporter, "time", clock)
    monkeypatch.setattr(rows, "BLOCK_SECONDS", 1000)
    monkeypatch.setattr(rows, "LONGEST_SECONDS", 1000)
    monkeypatch.setattr(loop, "Pace", lambda unroll, cuda, ranks: Pace(unroll, True, ranks))


@pytest.mark.parametrize(
    ("precision", "phase", "gain", "start"),
    [("fp16", "backward", 1e9, 50), ("fp16", "gradient", 3e4, 58), ("bf16", "backward", math.nan, 64)],
)
def test_the_engine_names_the_layer_within_50_steps(precision, phase, gain, start):
    model = plant(nested_net(), "1.3", phase, gain, start)
    record = trained(model, regression(), "cpu", precision, start + 60)
    event = named(record.events, start)
    assert (event.module, event.phase) == ("1.3", phase) and event.step > start + 12
    assert record.state.graph.unroll > 1


def test_so_does_a_loop_of_ones_own():
    model = plant(nested_net(), "3", "backward", 1e9, 31)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", 1024)

    @graphed
    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    with watch("lagging") as run:
        for x, y in regression(90):
            run.log(loss=step(x, y))
    event = named(state_of("lagging").log, 31)
    assert (event.module, event.phase) == ("3", "backward") and event.step > 43
