"""Running an Engine in a test, and the plain PyTorch loop that it is compared with."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from cgtop.core import Engine
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.state import RunState


@dataclass
class Record:
    """A Sink that keeps everything. `script` maps a step to the commands to send once it is reported."""

    script: dict = field(default_factory=dict)
    folder: object = None
    events: list = field(default_factory=list)
    state: RunState = field(default_factory=RunState)
    driver: object = None

    def publish(self, event):
        self.events.append(event)
        self.state.apply(event)
        if isinstance(event, ev.StatusChanged) and event.status == "paused":
            self.driver.send(Command("resume"))
        for step in [step for step in self.script if step <= self.state.totals.step]:
            for action in self.script.pop(step):
                if callable(action):
                    action()
                else:
                    self.driver.send(Command(action) if isinstance(action, str) else action)

    def flush(self):
        pass

    def run(self, driver, expect="finished"):
        self.driver = driver
        assert driver.start().join(280)
        status = self.state.status
        assert status.status == expect, f"{status.cause}\n{status.traceback}"
        return self

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def rows(self):
        """[steps, 4]: loss, loss scale, lr, skipped."""
        return np.concatenate([steps.rows[:, :4] for steps in self.of(ev.Steps)])

    @property
    def modes(self):
        return b"".join(steps.modes for steps in self.of(ev.Steps))

    @property
    def replayed(self):
        return self.modes.count(ev.StepMode.GRAPH)

    @property
    def costs(self):
        """The codes of the findings that cost the step something."""
        return {each.code for each in self.state.findings if each.effect}

    @property
    def sealed(self):
        return ev.StepMode.GRAPH in self.modes[-2:] and not self.costs

    @property
    def followed(self):
        """Its Python ran, and graphs did most of the steps' work."""
        return bool(self.costs) and 2 * self.replayed > len(self.modes)

    @property
    def messages(self):
        return "\n".join(each.text for each in self.of(ev.Message))


def train(model, optimizer, data, *, script=None, folder=None, expect="finished", **options):
    record = Record(dict(script or {}), folder)
    return record.run(Engine(model, optimizer, data, sink=record, **options), expect)


def small_net(noisy=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if noisy else []
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 2))


def regression(count=12, overflow_at=(), last=16):
    """Batches of 16 rows, but `last` in the last. A huge target makes fp16 gradients overflow."""
    generator = torch.Generator().manual_seed(1)
    batches = []
    for index in range(count):
        x = torch.randn(last if index == count - 1 else 16, 8, generator=generator)
        batches.append((x, x[:, :2] - x[:, 2:4] + (1e7 if index in overflow_at else 0)))
    return batches


def plain_loop(
    model, optimizer, batches, steps, device, *, dtype=None, scale=None, scheduler=None, epochs=False
):
    """The loop from PyTorch's AMP recipe. The model must be on `device` already."""
    scaler = torch.amp.GradScaler(device, enabled=False)
    if scale:
        scaler = torch.amp.GradScaler(device, scale.init, scale.growth, scale.backoff, scale.growth_interval)
    rows = []
    for step, (x, y) in enumerate(itertools.islice(itertools.cycle(batches), steps), 1):
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        used, lr = scaler.get_scale(), optimizer.param_groups[0]["lr"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped = scaler.get_scale() < used
        if scheduler and (step % len(batches) == 0 if epochs else not skipped):
            scheduler.step()
        rows.append((loss.item(), used, lr, skipped))
    return np.array(rows, np.float32)


def assert_same_rows(got, expected, rtol=1e-4):
    np.testing.assert_array_equal(got[:, [1, 3]], expected[:, [1, 3]])
    np.testing.assert_allclose(got[:, 2], expected[:, 2], rtol=1e-6)
    np.testing.assert_allclose(got[:, 0], expected[:, 0], rtol=rtol)


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
