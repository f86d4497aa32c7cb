"""Replay never waits for the device, and capturing again and again takes no more memory."""

import pytest
import torch
from torch import nn, optim
from torch.utils.data import TensorDataset
from training_tools import Record, assert_identical, small_net, train

from cgtop.core import Engine
from cgtop.core.config.schema import Graph, LossScale
from cgtop.core.engine.scaler import Scaler
from cgtop.core.graphs._torch import check_and_unscale
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("optimizer", "unroll"), [(optim.AdamW, "auto"), (optim.RMSprop, 1)])
def test_ten_thousand_replayed_steps_make_no_synchronizing_call(optimizer, unroll, monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("a sync during replay")

    def forbid():
        torch.cuda.set_sync_debug_mode("error")
        monkeypatch.setattr(torch.cuda, "synchronize", forbidden)  # the debug mode lets these two pass
        monkeypatch.setattr(torch.cuda.Event, "synchronize", forbidden)

    def allow():
        torch.cuda.set_sync_debug_mode("default")
        monkeypatch.undo()

    model = small_net(noisy=True)
    optimizer = optimizer(model.parameters(), lr=1e-3)
    try:
        record = train(
            model, optimizer, TensorDataset(torch.randn(4096, 8), torch.randn(4096, 2)), batch_size=16,
            shuffle=True, loss=nn.MSELoss(), scheduler=optim.lr_scheduler.ExponentialLR(optimizer, 0.9999),
            precision="fp16", clip_grad_norm=1.0, graph=Graph(unroll=unroll), steps=20_000,
            script={2_000: [forbid], 14_000: [allow]},
        )  # fmt: skip
    finally:
        allow()
    assert set(record.modes[2_000:]) == {ev.StepMode.GRAPH} and record.state.totals.skipped


class Recaptures(Record):
    def __init__(self, times):
        super().__init__()
        self.times, self.reserved = times, []

    def publish(self, event):
        super().publish(event)
        failed = isinstance(event, ev.Phase) and event.name == "capturing" and self.times == 20
        if failed or (isinstance(event, ev.Captured) and event.unroll > 1):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # it cannot free a leaked pool
            self.reserved.append(torch.cuda.memory_reserved())
            self.driver.send(Command("recapture" if len(self.reserved) < self.times else "stop"))


class Wide(nn.Sequential):
    def __init__(self, fault):
        super().__init__(nn.Linear(1024, 4096), nn.Dropout(0.1), nn.Linear(4096, 2))
        self.fault = fault

    def forward(self, x):
        out = super().forward(x)
        self.fault(out)
        return out


def in_captures(fault):
    """A fault that the watched steps showed would keep the step from being captured at all."""
    return lambda out: torch.cuda.is_current_stream_capturing() and fault(out)


@pytest.mark.parametrize(
    ("fault", "times"),
    [
        (lambda out: None, 100),
        (in_captures(lambda out: out.sum().item()), 20),
        (in_captures(lambda out: torch.cuda.synchronize()), 20),
    ],
    ids=["sound", "item", "synchronize"],
)
def test_recaptures_and_failed_captures_leave_reserved_memory_flat(fault, times):
    model, record = Wide(fault), Recaptures(times)
    data, graph = [(torch.randn(2048, 1024), torch.randn(2048, 2))], Graph(unroll=2, force=True)
    optimizer = optim.SGD(model.parameters(), lr=1e-3)
    record.run(Engine(model, optimizer, data, loss=nn.MSELoss(), graph=graph, sink=record), "stopped")
    assert bool(record.of(ev.Captured)) == (times == 100)
    # One leaked pool is over 100 MB.
    assert max(record.reserved[times // 2 :]) <= max(record.reserved[: times // 4]) + (32 << 20), (
        record.reserved
    )


@pytest.mark.parametrize("bad", [None, 0, 63, 64, 149])
def test_the_unscale_kernel_equals_torchs(bad):
    torch.manual_seed(0)
    sizes = [1, 2047, 2048, 2049, 0, 300_000, *torch.randint(1, 9000, (144,)).tolist()]
    grads = [torch.randn(size, device="cuda") for size in sizes]
    grads += [torch.randn(2, 3, 4, 5, device="cuda").to(memory_format=torch.channels_last)]
    grads += [torch.randn(7, device="cuda").half()]
    if bad is not None:
        grads[bad][-1] = torch.inf
    expected, found = [grad.clone() for grad in grads], torch.zeros((), device="cuda")
    scaler = Scaler(LossScale(init=96), torch.device("cuda", 0))
    assert not scaler.no_kernels
    for grad in expected:
        check_and_unscale([grad], found, scaler.scale.reciprocal())
    scaler.unscale(grads)
    assert_identical(grads, expected)
    assert scaler.found_inf.item() == found.item() == (bad is not None)
