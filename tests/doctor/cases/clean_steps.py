"""Steps that look like faults and replay faithfully."""

import collections
import functools
import itertools
import logging
import random
import time

import numpy as np
import torch
from case_base import Base, batches  # noqa: F401
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from cgtop.core import cond

DEVICE = "cpu"
LOG = logging.getLogger(__name__)


class PrintsEveryStep(Base):
    def forward(self, x, y):
        print("batch of", len(x), x.shape, x.device)  # <- here
        return self.loss(x, y)


class CounterGatesPrint(Base):
    def forward(self, x, y):
        self.calls += 1  # <- here
        if self.calls % 3 == 0:
            print("step", self.calls)  # <- here
        return self.loss(x, y)


class RareReport(Base):
    def setup(self):
        self.curve = []

    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(x, y)
        if self.calls % 100 == 0:
            LOG.warning("loss %.3f, norm %.3f", loss.item(), self.net[0].weight.norm().item())  # <- here
            self.curve.append(loss.item())  # <- here
        return loss


class RareStatistic(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls % 50 == 0:
            self.spread = x.std()  # <- here
        return self.loss(x, y)


class FirstCallOnly(Base):
    def setup(self):
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x, y):
        if self.calls == 0:
            self.centre.copy_(x.mean(0))
            self.scale = x.std().item()
        self.calls += 1
        return self.loss((x - self.centre) / self.scale, y)


class FinishedRamp(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) * min(1.0, self.calls / 2)


class NeverNegative(Base):
    def forward(self, x, y):
        self.calls += 1
        assert self.calls > 0
        return self.loss(x, y) if self.calls >= 0 else -self.loss(x, y)


class ConstantRatio(Base):
    def setup(self):
        self.stats = {"rows": 0, "batches": 0}

    def forward(self, x, y):
        self.stats["rows"] += len(x)
        self.stats["batches"] += 1
        return self.loss(x, y) * (self.stats["rows"] // self.stats["batches"]) / 16


class Timed(Base):
    def setup(self):
        self.times = collections.deque(maxlen=20)

    def forward(self, x, y):
        start = time.perf_counter()
        loss = self.loss(x, y)
        self.times.append(time.perf_counter() - start)  # <- here
        return loss


class RandomlyLogged(Base):
    def forward(self, x, y):
        if random.random() < 0.1:  # <- here
            print("still here")
        return self.loss(x, y)


class RandomlyLoggedByEquality(Base):
    def forward(self, x, y):
        if np.random.randint(50) == 7:  # <- here
            print("still here")
        return self.loss(x, y)


class LayerDropOff(Base):
    def forward(self, x, y):
        if torch.rand([]) < 0.0:  # <- here
            return self.loss(-x, y)
        return self.loss(x, y)


class NumberedBatches(Base):
    def setup(self):
        self.numbers = itertools.count()

    def forward(self, x, y):
        self.number = next(self.numbers)  # <- here
        return self.loss(x, y)


class NumberedByGenerator(Base):
    def setup(self):
        self.names = (f"batch {number}" for number in itertools.count())

    def forward(self, x, y):
        print(next(self.names))  # <- here
        return self.loss(x, y)


class Stashed(Base):
    def setup(self):
        self.losses = []

    def forward(self, x, y):
        self.hidden = self.net[0](x).detach()  # <- here
        loss = self.loss(x, y)
        self.losses.append(loss.detach())  # <- here
        return loss


class StashedThenUsed(Base):
    def forward(self, x, y):
        self.penalty = self.net[0](x).abs().mean()
        return self.loss(x, y) + self.penalty


class LazyCache(Base):
    def setup(self):
        self.positions = None

    def forward(self, x, y):
        if self.positions is None:
            self.positions = torch.arange(8).flip(0).to(x.device)
        return self.loss(x[:, self.positions], y)


class MovedOnce(Base):
    def setup(self):
        self.order = torch.arange(8).flip(0)

    def forward(self, x, y):
        self.order = self.order.to(x.device)
        return self.loss(x[:, self.order], y)


class MovedIfNeeded(Base):
    def setup(self):
        self.order = torch.arange(8).flip(0)

    def forward(self, x, y):
        if self.order.device != x.device:
            self.order = self.order.to(x.device)
        return self.loss(x[:, self.order], y)


class ConstantOnHost(Base):
    def setup(self):
        self.temperature, self.sizes = torch.tensor(2.0), torch.tensor([4, 4])

    def forward(self, x, y):
        first, second = x.split(self.sizes.tolist(), 1)
        if self.temperature > 1:
            x = torch.cat([second, first], 1) / self.temperature
        return self.loss(x * self.temperature.sqrt().item() * np.sqrt(2.0), y)


class HostCounterUnused(Base):
    def setup(self):
        self.count = torch.zeros(())

    def forward(self, x, y):
        self.count += 1  # <- here
        return self.loss(x, y)


class DeviceByName(Base):
    def forward(self, x, y):
        device = "cuda" if x.is_cuda else DEVICE
        return self.loss(x.to(device) + torch.rand(8, device=device), y)


class RingOnDevice(Base):
    def setup(self):
        self.register_buffer("bank", torch.zeros(64, 8))
        self.register_buffer("cursor", torch.zeros((), dtype=torch.long))

    def forward(self, x, y):
        self.bank.index_copy_(0, self.cursor + torch.arange(len(x), device=x.device), x)
        self.cursor.add_(len(x)).remainder_(len(self.bank))
        return self.loss(x - self.bank.mean(0), y)


class InPlaceData(Base):
    def forward(self, x, y):
        self.net[0].weight.data.clamp_(-0.3, 0.3)
        self.net[2].weight.data *= 0.999
        return self.loss(x, y)


class ToggledAndBack(Base):
    def setup(self):
        self.drop = nn.Dropout(0.2)

    def forward(self, x, y):
        self.drop.eval()
        with torch.no_grad():
            teacher = self.net(self.drop(x))
        self.drop.train()
        return self.loss(self.drop(x), (y + teacher) / 2)


class Normed(Base):
    def setup(self):
        self.layers = nn.Sequential(
            nn.utils.weight_norm(nn.Linear(8, 8)),
            nn.utils.spectral_norm(nn.Linear(8, 8)),
            parametrizations.weight_norm(nn.Linear(8, 8)),
            parametrizations.spectral_norm(nn.Linear(8, 8)),
        )

    def forward(self, x, y):
        return self.loss(self.layers(x), y)


class Recurrent(Base):
    def setup(self):
        self.lstm, self.gru = nn.LSTM(8, 8, 2), nn.GRU(8, 8)

    def forward(self, x, y):
        return self.loss(self.gru(self.lstm(x[:, None])[0])[0][:, 0], y)


class Encoder(Base):
    def setup(self):
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)

    def forward(self, x, y):
        mask = nn.Transformer.generate_square_subsequent_mask(16, device=x.device)
        return self.loss(self.encoder(self.encoder(x[None]), mask, is_causal=True)[0], y)


class Checkpointed(Base):
    def setup(self):
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh())

    def forward(self, x, y):
        x = checkpoint(self.block, x, use_reentrant=False)
        return self.loss(checkpoint(self.block, x, use_reentrant=True), y)


class Lazy(Base):
    def setup(self):
        self.first = nn.LazyLinear(8)

    def forward(self, x, y):
        return self.loss(self.first(x), y)


class GradientPenalty(Base):
    def forward(self, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return self.loss(x, y) + slope.square().mean()


class UncheckedDistribution(Base):
    def forward(self, x, y):
        policy = torch.distributions.Normal(self.net(x), torch.ones_like(y), validate_args=False)
        return (policy.rsample() - y).square().mean() - policy.log_prob(y).mean()


class ForkedAndJoined(Base):
    def setup(self):
        self.side = None

    def forward(self, x, y):
        backend = torch.get_device_module(x.device)
        self.side = self.side or backend.Stream()
        self.side.wait_stream(backend.current_stream())
        with backend.stream(self.side):
            centre = x.mean(0)
        backend.current_stream().wait_stream(self.side)
        return self.loss(x - centre, y)


class ChecksUnlessCapturing(Base):
    def forward(self, x, y):
        if x.is_cuda and not torch.cuda.is_current_stream_capturing():
            assert x.isfinite().all()
        return self.loss(x, y)


class DeviceBranch(Base):
    def forward(self, x, y):
        return self.loss(cond(x.sum() > 0, lambda: x.sin(), lambda: x.cos()), y)


@functools.cache
def reversed_rows(count, device):
    return torch.arange(count).flip(0).to(device)


class CachedOnDevice(Base):
    def forward(self, x, y):
        return self.loss(x[reversed_rows(len(x), x.device)], y)


class SeededOnHost(Base):
    def forward(self, x, y):
        scale = torch.rand((), generator=torch.Generator().manual_seed(0)).item()
        return self.loss(x * scale * random.Random(0).random(), y)


class ReportInAHelper(Base):
    def report(self, loss):
        value = loss.item()  # <- here
        print(f"{self.calls}: {value}")

    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(x, y)
        if self.calls % 500 == 0:
            self.report(loss)
        return loss


class RecurrentWithDropout(Base):
    def setup(self):
        self.lstm = nn.LSTM(8, 8, 2, dropout=0.3)

    def forward(self, x, y):
        return self.loss(self.lstm(x[:, None])[0][:, 0], y)
