"""Blockers that take more than one expression: in hooks, helpers, libraries, streams and later branches."""

import functools
import logging
import random

import numpy as np
import torch
from case_base import Base, batches  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

LOG = logging.getLogger(__name__)
OFFSETS = torch.linspace(0, 1, 8)


def scalar(tensor):
    return tensor.item()  # <- InHelper


class InHelper(Base):
    def forward(self, x, y):
        return self.loss(x / scalar(x.std()), y)


class Several(Base):
    def forward(self, x, y):
        top = x.max().item()  # <- here
        kept = x[x > 0].sum()  # <- here
        shift = torch.tensor([1.0] * 8, device=x.device)  # <- here
        return self.loss(x / top + shift, y) + 0 * kept


class ForwardHook(Base):
    def setup(self):
        self.peaks = []
        self.net[1].register_forward_hook(self.watch)

    def watch(self, module, inputs, output):
        self.peaks.append(output.detach().cpu())  # <- here

    def forward(self, x, y):
        return self.loss(x, y)


class PrintInBackward(Base):
    def forward(self, x, y):
        out = self.net(x)
        out.register_hook(self.show)
        return (out - y).square().mean()

    def show(self, grad):
        print(grad[0].tolist())  # <- here


class Logged(Base):
    def forward(self, x, y):
        loss = self.loss(x, y)
        LOG.warning("loss %s", loss)  # <- here
        return loss


class Checkpointed(Base):
    def block(self, x):
        h = self.net[0](x)
        return h / float(h.detach().abs().max())  # <- here

    def forward(self, x, y):
        return self.loss(checkpoint(self.block, x, use_reentrant=False), y)


class PlainAttribute(Base):
    def setup(self):
        self.mask = torch.ones(8)

    def forward(self, x, y):
        return self.loss(x * self.mask.to(x.device), y)  # <- here


class GlobalTable(Base):
    def forward(self, x, y):
        return self.loss(x + OFFSETS.type_as(x), y)  # <- here


@functools.cache
def ramp(size):
    return torch.arange(size) / size


class CachedOnHost(Base):
    def forward(self, x, y):
        return self.loss(x + ramp(8).to(x), y)  # <- here


class FromNumpy(Base):
    def forward(self, x, y):
        noise = torch.from_numpy(np.random.rand(8).astype("float32")).to(x.device)  # <- here
        return self.loss(x + noise, y)


class HostPermutation(Base):
    def forward(self, x, y):
        return self.loss(x, y[torch.randperm(len(y))])  # <- here


class HostPrior(Base):
    def setup(self):
        self.prior = torch.distributions.Uniform(0.0, 1.0)

    def forward(self, x, y):
        return self.loss(x + self.prior.sample(x.shape).to(x.device), y)  # <- here


class CumulativeNorm(Base):
    def setup(self):
        self.norm = nn.BatchNorm1d(8, momentum=None)

    def forward(self, x, y):
        return self.loss(self.norm(x), y)  # <- here


class UndeclaredCausalMask(Base):
    def setup(self):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))

    def forward(self, x, y):
        return self.loss(self.encoder(x[None], self.mask)[0], y)  # <- here


class UntilConverged(Base):
    def forward(self, x, y):
        while x.abs().max() > 1:  # <- here
            x = x / 2
        return self.loss(x, y)


class TorchCond(Base):
    def forward(self, x, y):
        x = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))  # <- here
        return self.loss(x, y)


class OnCudaOnly(Base):
    def forward(self, x, y):
        loss = self.loss(x, y)
        if x.is_cuda:
            torch.cuda.synchronize()  # <- here
        return loss


class EventWait(Base):
    def forward(self, x, y):
        done = torch.get_device_module(x.device).Event()
        done.record()
        done.synchronize()  # <- here
        return self.loss(x, y)


class UnforkedStream(Base):
    def forward(self, x, y):
        backend = torch.get_device_module(x.device)
        with backend.stream(backend.Stream()):
            x.sum()  # <- here
        return self.loss(x, y)


class UnjoinedStream(Base):
    def forward(self, x, y):
        backend = torch.get_device_module(x.device)
        side = backend.Stream()
        side.wait_stream(backend.current_stream())
        with backend.stream(side):
            x.sum()  # <- here
        return self.loss(x, y)


class FreshGenerator(Base):
    def forward(self, x, y):
        rng = torch.Generator(x.device).manual_seed(5)  # <- here
        return self.loss(x + torch.randn(x.shape, device=x.device, generator=rng), y)


class Reseeded(Base):
    def forward(self, x, y):
        torch.manual_seed(5)  # <- here
        return self.loss(x + torch.randn_like(x), y)


class EveryOtherStep(Base):
    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(x, y)
        if self.calls % 2:
            print(loss.item())  # <- here
        return loss


class PeriodicGuard(Base):
    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(x, y)
        if self.calls % 100 == 0 and loss.isnan():  # <- here
            raise FloatingPointError
        return loss


class PeriodicPlateau(Base):
    def setup(self):
        self.history, self.weight = [], 1.0

    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(x, y)
        if self.calls % 25 == 0:
            self.history.append(loss.item())  # <- here
            if self.history[-1] > min(self.history):
                self.weight /= 2
        return loss * self.weight


class RareGuard(Base):
    def forward(self, x, y):
        if random.random() < 1e-3:
            assert x.isfinite().all()  # <- here
        return self.loss(x, y)


class PackedByTheData(Base):
    def forward(self, x, y):
        lengths = (x[:4, 0] < 99).long() * 4
        return self.loss(nn.utils.rnn.pack_padded_sequence(x.view(4, 4, 8), lengths.cpu()).data, y)  # <- here
