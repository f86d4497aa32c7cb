"""Faults planted in a model from a given step on, and runs that train it. Graphs can replay them all."""

import torch
from torch import nn
from training_tools import train

from cgtop.core.config.schema import LossScale
from cgtop.core.protocol import events as ev
from cgtop.core.workloads import GPT, token_cross_entropy

START = 16  # the first step with the fault


class Amplified(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(gain)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.float() * ctx.saved_tensors[0]).to(gradient.dtype), None


class Faulty(nn.Linear):
    def __init__(self, linear, fault, gain, start):
        super().__init__(linear.in_features, linear.out_features, linear.bias is not None)
        self.load_state_dict(linear.state_dict())
        self.fault, self.gain, self.start = fault, gain, start
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        gain = torch.where(self.calls.add_(1) >= self.start, self.gain, 1.0)
        weight = Amplified.apply(self.weight.to(x.dtype), gain) if self.fault == "gradient" else self.weight
        y = nn.functional.linear(
            Amplified.apply(x, gain) if self.fault == "backward" else x, weight, self.bias
        )
        return (y.float() * gain).to(y.dtype) if self.fault == "forward" else y


def plant(model, path, fault, gain=1e9, start=START):
    """`fault` is the phase in which values grow by `gain`."""
    model.set_submodule(path, Faulty(model.get_submodule(path), fault, gain, start))
    return model


def small_gpt():
    torch.manual_seed(0)
    return GPT(width=16, depth=2, heads=2, context=8, vocabulary=32)


def token_batches(count=8):
    tokens = torch.randint(32, (count, 4, 9), generator=torch.Generator().manual_seed(1))
    return [(each[:, :-1].clone(), each[:, 1:].clone()) for each in tokens]


def nested_net():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 16))
    return nn.Sequential(nn.Linear(8, 16), inner, nn.Tanh(), nn.Linear(16, 2))


def trained(model, data, device, precision="fp16", steps=START + 24, **options):
    options.setdefault("loss", token_cross_entropy if isinstance(model, GPT) else nn.functional.mse_loss)
    if precision == "fp16":
        options.setdefault("loss_scale", LossScale(init=1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    record = train(model, optimizer, data, device=device, precision=precision, steps=steps, **options)
    assert "no longer watched" not in record.messages
    return record


def named(events, start=START):
    """The one overflow that was reported."""
    (event,) = (each for each in events if isinstance(each, ev.Overflow))
    assert start <= event.step <= start + 50, event
    return event
