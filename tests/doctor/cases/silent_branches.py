"""Branches on host values that go another way later."""

import bisect
import collections
import dataclasses
import datetime
import itertools
import math
import time
from time import monotonic
from types import SimpleNamespace

import numpy as np
import torch
from case_base import Base, batches  # noqa: F401
from torch import nn

STEPS = 0
PROGRESS = {"phase": "early", "steps": 0}


class FarThreshold(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls > 250_000_000:  # <- here
            y = y * 0.5
        return self.loss(x, y)


class OneStepOnly(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls == 7_777:  # <- here
            with torch.no_grad():
                self.net[2].weight.zero_()
        return self.loss(x, y)


class Window(Base):
    def forward(self, x, y):
        self.calls += 1
        if 1_200 < self.calls < 1_210:  # <- here
            x = -x
        return self.loss(x, y)


class LongPeriod(Base):
    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(x, y)
        if self.calls % 997 == 311:  # <- here
            loss = loss + self.net[0].weight.square().sum()
        return loss


class NestedPeriods(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls > 500 and self.calls % 13 == 0:  # <- here
            x = x.flip(0)
        return self.loss(x, y)


class ThirdEpoch(Base):
    def forward(self, x, y):
        self.calls += 1
        epoch = self.calls // 391
        if epoch == 3:  # <- here
            x = x * 2
        return self.loss(x, y)


class CountedEpochs(Base):
    def setup(self):
        self.epoch = 0

    def forward(self, x, y):
        self.calls += 1
        if self.calls == 50:
            self.calls = 0
            self.epoch += 1
        if self.epoch >= 4:  # <- here
            y = y.sign()
        return self.loss(x, y)


class DictEntry(Base):
    def setup(self):
        self.stats = collections.Counter()

    def forward(self, x, y):
        self.stats["rows"] += len(x)
        if self.stats["rows"] > 4_000:  # <- here
            x = x.clamp(-1, 1)
        return self.loss(x, y)


class Closure(Base):
    def setup(self):
        count = 0

        def warm():
            nonlocal count
            count += 1
            return count <= 40

        self.warm = warm

    def forward(self, x, y):
        if self.warm():  # <- here
            return self.loss(x, y) * 0.1
        return self.loss(x, y)


class Global(Base):
    def forward(self, x, y):
        global STEPS
        STEPS += 1
        return self.loss(x, y) if STEPS < 60 else self.loss(x, y).sqrt()  # <- here


class GlobalPhase(Base):
    def forward(self, x, y):
        if PROGRESS["phase"] == "late":  # <- here
            x = x / 2
        PROGRESS["steps"] += 1
        if PROGRESS["steps"] == 90:
            PROGRESS["phase"] = "late"
        return self.loss(x, y)


class ClassAttribute(Base):
    total = 0

    def forward(self, x, y):
        type(self).total += 1
        if self.total % 64 == 0:  # <- here
            x = x + 1
        return self.loss(x, y)


def tick(box=[0]):  # noqa: B006
    box[0] += 1
    return box[0]


class MutableDefault(Base):
    def forward(self, x, y):
        if tick() > 33:  # <- here
            x = x + 1
        return self.loss(x, y)


class ListLength(Base):
    def setup(self):
        self.sizes = []

    def forward(self, x, y):
        self.sizes.append(len(x))
        if len(self.sizes) % 77 == 0:  # <- here
            x = x + 1
        return self.loss(x, y)


class FullDeque(Base):
    def setup(self):
        self.recent = collections.deque(maxlen=100)

    def forward(self, x, y):
        self.recent.append(len(x))
        if len(self.recent) == self.recent.maxlen:  # <- here
            x = x + 1
        return self.loss(x, y)


class GrowingDict(Base):
    def setup(self):
        self.log = {}

    def forward(self, x, y):
        self.log[len(self.log)] = "done"
        if len(self.log) > 400:  # <- here
            x = x + 1
        return self.loss(x, y)


class ShrinkingList(Base):
    def setup(self):
        self.easy = list(range(45))

    def forward(self, x, y):
        if self.easy:  # <- here
            self.easy.pop()
            y = y * 0.5
        return self.loss(x, y)


class Milestones(Base):
    def setup(self):
        self.milestones = {137: 0.5, 911: 0.1}
        self.weight = 1.0

    def forward(self, x, y):
        self.calls += 1
        self.weight = self.milestones.get(self.calls, self.weight)
        return self.loss(x, y) * self.weight  # <- here


class LiteralSet(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls in {173, 419}:  # <- here
            x = x * 0
        return self.loss(x, y)


class Bisected(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) * 0.1 ** bisect.bisect([800, 1_600], self.calls)  # <- here


class FloatProgress(Base):
    def forward(self, x, y):
        self.calls += 1
        if math.sqrt(0.001 * self.calls) > 9:  # <- here
            x = x + 1
        return self.loss(x, y)


class Countdown(Base):
    def setup(self):
        self.state = SimpleNamespace(left=150)

    def forward(self, x, y):
        self.state.left = max(0, self.state.left - 1)
        if not self.state.left:  # <- here
            x = x + 1
        return self.loss(x, y)


@dataclasses.dataclass(slots=True)
class Decay:
    value: float = 1.0


class DecayedBelow(Base):
    def setup(self):
        self.epsilon = Decay()

    def forward(self, x, y):
        self.epsilon.value *= 0.999
        if self.epsilon.value < 0.05:  # <- here
            x = x + 1
        return self.loss(x, y)


class Toggle(Base):
    def setup(self):
        self.odd = False

    def forward(self, x, y):
        self.odd = not self.odd
        if self.odd:  # <- here
            x = -x
        return self.loss(x, y)


class Unfreezing(Base):
    def setup(self):
        self.net[0].requires_grad_(False)

    def forward(self, x, y):
        self.calls += 1
        if self.calls == 25:  # <- here
            self.net[0].requires_grad_(True)
        return self.loss(x, y)


class LateEval(Base):
    def setup(self):
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x, y):
        self.calls += 1
        loss = self.loss(self.norm(x), y)
        if self.calls == 30:  # <- here
            self.norm.eval()
        return loss


class TargetCopy(Base):
    def setup(self):
        self.target = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x, y):
        self.calls += 1
        if self.calls % 200 == 0:  # <- here
            self.target.load_state_dict(self.net[0].state_dict())
        return self.loss(self.target(x), y)


class PeriodicBuffer(Base):
    def setup(self):
        self.register_buffer("kept", torch.zeros(8))

    def forward(self, x, y):
        self.calls += 1
        if self.calls % 50 == 0:  # <- here
            self.kept = x.mean(0)
        return self.loss(x, y)


class MoreLayers(Base):
    def forward(self, x, y):
        self.calls += 1
        for _ in range(min(3, self.calls // 1_000)):  # <- here
            x = self.net[0](x)
        return self.loss(x, y)


class InBackward(Base):
    def forward(self, x, y):
        out = self.net(x)
        out.register_hook(self.damp)
        return (out - y).square().mean()

    def damp(self, grad):
        self.calls += 1
        if self.calls > 100:  # <- here
            return grad * 0.1
        return grad


class HostTensorCounter(Base):
    def setup(self):
        self.count = torch.zeros((), dtype=torch.long)

    def forward(self, x, y):
        self.count += 1
        if self.count % 250 == 0:  # <- here
            x = x + 1
        return self.loss(x, y)


class NumpyCounter(Base):
    def setup(self):
        self.count = np.zeros(2)

    def forward(self, x, y):
        self.count[0] += 1
        if self.count[0] > 70:  # <- here
            x = x + 1
        return self.loss(x, y)


class Counting(Base):
    def setup(self):
        self.counter = itertools.count(1)

    def forward(self, x, y):
        if next(self.counter) % 321 == 0:  # <- here
            x = x + 1
        return self.loss(x, y)


class BoundNext(Base):
    def setup(self):
        self.tick = itertools.count().__next__

    def forward(self, x, y):
        if self.tick() > 55:  # <- here
            x = x + 1
        return self.loss(x, y)


class Cycling(Base):
    def setup(self):
        self.turns = itertools.cycle(["plain"] * 40 + ["noisy"])

    def forward(self, x, y):
        if next(self.turns) == "noisy":  # <- here
            x = x + 1
        return self.loss(x, y)


class Deadline(Base):
    def setup(self):
        self.started = time.time()

    def forward(self, x, y):
        if time.time() - self.started > 6 * 3600:  # <- here
            x = x + 1
        return self.loss(x, y)


class EveryFewMinutes(Base):
    def setup(self):
        self.last = monotonic()

    def forward(self, x, y):
        now = monotonic()
        if now - self.last > 600:  # <- here
            self.last = now
            x = x + 1
        return self.loss(x, y)


class NextWeek(Base):
    def setup(self):
        self.end = datetime.datetime.now() + datetime.timedelta(days=7)

    def forward(self, x, y):
        if datetime.datetime.now() > self.end:  # <- here
            x = x + 1
        return self.loss(x, y)


class TwoFaults(Base):
    def setup(self):
        self.other = 0

    def forward(self, x, y):
        self.calls += 1
        self.other += 2
        if self.other > 900:  # <- here
            x = x + 1
        return self.loss(x, y) / self.calls  # <- here


class BesideALog(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls % 10 == 0:
            print("step", self.calls)
        weight = 1.0
        if self.calls >= 100:  # <- here
            weight = 0.5
        return self.loss(x, y) * weight


class RingOfLabels(Base):
    """The ring's index cannot be extrapolated, and must not hide the other counter."""

    def setup(self):
        self.ring, self.at = [0] * 10, 0

    def forward(self, x, y):
        self.ring[self.at] = len(x)
        self.at = (self.at + 1) % len(self.ring)
        self.calls += 1
        if self.calls == 640:  # <- here
            x = x + 1
        return self.loss(x, y)


def number(counter=itertools.count()):  # noqa: B008
    return next(counter)


class IteratorAsDefault(Base):
    def forward(self, x, y):
        if number() > 20:  # <- here
            x = x + 1
        return self.loss(x, y)


class Rotated(Base):
    def setup(self):
        self.turns = collections.deque([False] * 20 + [True])

    def forward(self, x, y):
        self.turns.rotate(-1)
        if self.turns[0]:  # <- here
            x = x + 1
        return self.loss(x, y)


class HostTensorEquals(Base):
    def setup(self):
        self.count = torch.tensor(0)

    def forward(self, x, y):
        self.count += 1
        if self.count.item() == 23:  # <- here
            x = x + 1
        return self.loss(x, y)


Progress = collections.namedtuple("Progress", "steps rows")


class Record(Base):
    def setup(self):
        self.progress = Progress(0, 0)

    def forward(self, x, y):
        self.progress = Progress(self.progress.steps + 1, self.progress.rows + len(x))
        if self.progress.steps > 1_000:  # <- here
            x = x + 1
        return self.loss(x, y)


class GradientsLater(Base):
    def forward(self, x, y):
        self.calls += 1
        with torch.set_grad_enabled(self.calls > 15):  # <- here
            h = self.net[0](x)
        return (self.net[2](h) - y).square().mean()
