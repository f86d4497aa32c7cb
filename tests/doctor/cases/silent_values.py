"""Host numbers, random draws and tensor bindings that a graph would freeze."""

import collections
import copy
import itertools
import math
import random
from random import uniform

import numpy as np
import torch
from case_base import Base, batches  # noqa: F401
from torch import nn

TEMPERATURE = torch.tensor(1.0)


class CosineWeight(Base):
    def forward(self, x, y):
        self.calls += 1  # <- here
        return self.loss(x, y) * (1 + math.cos(self.calls / 100))  # <- here


class LateRamp(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) * (1 + max(0.0, self.calls - 2_000) / 500)  # <- here


class Staircase(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) * 0.5 ** int(self.calls / 3_000)  # <- here


class BooleanFactor(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) + (self.calls > 80) * self.net(x).abs().mean()  # <- here


class DropoutSchedule(Base):
    def setup(self):
        self.drop = nn.Dropout(0.5)

    def forward(self, x, y):
        self.drop.p *= 0.99  # <- here
        return self.loss(self.drop(x), y)  # <- here


class GrowingSlice(Base):
    def forward(self, x, y):
        self.calls += 1
        rows = min(16, 4 + self.calls // 30)
        return self.loss(x[:rows], y[:rows])  # <- here


class RoundRobinHeads(Base):
    def setup(self):
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, y):
        self.calls += 1
        return self.loss(self.heads[self.calls % 3](x), y)  # <- here


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, strength):
        ctx.strength = strength
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None  # <- BackwardOnly


class BackwardOnly(Base):
    def forward(self, x, y):
        self.calls += 1
        return (Reverse.apply(self.net(x), self.calls / 100) - y).square().mean()


class FilledBuffer(Base):
    def setup(self):
        self.register_buffer("weight", torch.ones(()))

    def forward(self, x, y):
        self.calls += 1
        self.weight.fill_(1 / self.calls)  # <- here
        return self.loss(x, y) * self.weight


class CounterInEachLayer(Base):
    class _Layer(nn.Linear):
        age = 0

        def forward(self, x):
            self.age += 1  # <- here
            return super().forward(x) * min(1.0, self.age / 50)  # <- here

    def setup(self):
        self.layers = nn.Sequential(*(self._Layer(8, 8) for _ in range(6)))

    def forward(self, x, y):
        return self.loss(self.layers(x), y)


class ListOfWeights(Base):
    def setup(self):
        self.weights = iter([1.0] * 60 + [0.5] * 60)

    def forward(self, x, y):
        return self.loss(x, y) * next(self.weights, 0.5)  # <- here


class Generated(Base):
    def setup(self):
        self.weights = (1 / count for count in itertools.count(1))

    def forward(self, x, y):
        return self.loss(x, y) * next(self.weights)  # <- here


class GlobalHostTensor(Base):
    def forward(self, x, y):
        TEMPERATURE.add_(0.1)  # <- here
        return self.loss(x, y) / TEMPERATURE  # <- here


class ReboundHostTensor(Base):
    def setup(self):
        self.scale = torch.tensor(1.0)

    def forward(self, x, y):
        self.scale = self.scale * 0.9  # <- here
        return self.loss(x, y) * self.scale


class HostTensorFromCounter(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) * torch.sigmoid(torch.tensor(self.calls / 10))  # <- here


class Mixup(Base):
    def forward(self, x, y):
        share = np.random.beta(0.4, 0.4)  # <- here
        return self.loss(share * x + (1 - share) * x.flip(0), y)  # <- here


class ImportedDraw(Base):
    def forward(self, x, y):
        return self.loss(x * uniform(0.9, 1.1), y)  # <- here


class RandomRoll(Base):
    def forward(self, x, y):
        return self.loss(x.roll(int(torch.randint(8, ())), 1), y)  # <- here


class HostScalarNoise(Base):
    def forward(self, x, y):
        return self.loss(x + 0.1 * torch.randn(()), y)  # <- here


class RareDraw(Base):
    def forward(self, x, y):
        if random.random() < 1e-4:  # <- here
            x = x * 0
        return self.loss(x, y)


class RareHighDraw(Base):
    def setup(self):
        self.rng = random.Random(1)

    def forward(self, x, y):
        if self.rng.randint(1, 300) == 300:  # <- here
            x = x * 0
        return self.loss(x, y)


class RareMiddleDraw(Base):
    def forward(self, x, y):
        if random.randrange(5_000) == 1_234:  # <- here
            x = x * 0
        return self.loss(x, y)


class RareNumpyDraw(Base):
    def forward(self, x, y):
        if np.random.rand() > 0.9999:  # <- here
            x = x * 0
        return self.loss(x, y)


class RareModernNumpyDraw(Base):
    def setup(self):
        self.rng = np.random.default_rng(1)

    def forward(self, x, y):
        if self.rng.integers(1_000) == 0:  # <- here
            x = x * 0
        return self.loss(x, y)


class RareTorchDraw(Base):
    def setup(self):
        self.rng = torch.Generator().manual_seed(1)

    def forward(self, x, y):
        if torch.rand(1, generator=self.rng).item() < 1e-4:  # <- here
            x = x * 0
        return self.loss(x, y)


class RareDrawLater(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls > 300 and random.random() < 1e-3:  # <- here
            x = x * 0
        return self.loss(x, y)


class SeededByStep(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x * random.Random(self.calls).random(), y)  # <- here


class CarriedState(Base):
    def setup(self):
        self.cell, self.state = nn.LSTMCell(8, 8), None

    def forward(self, x, y):
        h, c = self.cell(x, self.state)
        self.state = h.detach(), c.detach()  # <- here
        return self.loss(h, y)


class PreviousBatch(Base):
    def setup(self):
        self.memory = {}

    def forward(self, x, y):
        before = self.memory.get("x", x)
        self.memory["x"] = x * 1  # <- here
        return self.loss(x - 0.5 * before, y)


class ReboundData(Base):
    def forward(self, x, y):
        self.net[0].weight.data = self.net[0].weight.data.clamp(-0.3, 0.3)  # <- here
        return self.loss(x, y)


class MomentumEncoder(Base):
    def setup(self):
        self.slow = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, x, y):
        for slow, fast in zip(self.slow.parameters(), self.net.parameters(), strict=True):
            slow.data = slow.data * 0.9 + fast.data * 0.1  # <- here
        return self.loss(x, y + self.slow(x))


class RunningTotal(Base):
    def setup(self):
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, y):
        loss = self.loss(x, y)
        self.total = self.total + loss.detach()  # <- here
        return loss


class SwappedBuffers(Base):
    def setup(self):
        self.register_buffer("front", torch.zeros(8))
        self.register_buffer("back", torch.ones(8))

    def forward(self, x, y):
        self.back.copy_(x.mean(0))
        self.front, self.back = self.back, self.front  # <- here
        return self.loss(x - self.back, y)


class QueueOfFeatures(Base):
    def setup(self):
        self.queue = collections.deque(maxlen=2)

    def forward(self, x, y):
        self.queue.append(x.mean(0))  # <- here
        return self.loss(x - torch.stack(list(self.queue)).mean(0), y)


class QueueUsedWhenFull(Base):
    def setup(self):
        self.queue = []

    def forward(self, x, y):
        self.queue.append(x.mean(0))
        if len(self.queue) == 40:  # <- here
            x = x - torch.stack(self.queue).mean(0)
            self.queue.clear()
        return self.loss(x, y)


class HookOnEveryStep(Base):
    def forward(self, x, y):
        self.net[2].weight.register_hook(lambda grad: grad * 0.9)  # <- here
        return self.loss(x, y)


class ThroughAModule(Base):
    def setup(self):
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x, y):
        self.calls += 1  # <- here
        self.norm.momentum = 1 / self.calls  # <- here
        return self.loss(self.norm(x), y)  # <- here


class NormalTail(Base):
    def forward(self, x, y):
        if abs(np.random.randn()) > 4:  # <- here
            x = x * 0
        return self.loss(x, y)
