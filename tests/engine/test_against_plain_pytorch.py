"""Per-step losses, scales, lrs and skips, against a plain PyTorch loop."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from training_tools import assert_identical, assert_same_rows, plain_loop, regression, small_net, train

from cgtop.core.config.schema import Checkpoint, Graph, LossScale
from cgtop.core.protocol.commands import Command

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")

FROZEN = "frozen-hyperparameter"
SCALE = LossScale(init=2.0**10, growth_interval=7)
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def both(device, make_optimizer, make_scheduler=None, *, precision="fp16", steps=40, interval="step", **more):
    batches, scale = regression(overflow_at=(0, 7) if precision == "fp16" else (), last=5), None
    scale = SCALE if precision == "fp16" else None

    def built():
        model = small_net().to(device)
        optimizer = make_optimizer(model.parameters())
        return model, optimizer, make_scheduler and make_scheduler(optimizer)

    plain, optimizer, scheduler = built()
    expected = plain_loop(
        plain, optimizer, batches, steps, device,
        dtype=DTYPES[precision], scale=scale, scheduler=scheduler, epochs=interval == "epoch",
    )  # fmt: skip
    model, optimizer, scheduler = built()
    record = train(
        model, optimizer, batches, loss=nn.MSELoss(), scheduler=scheduler, interval=interval, steps=steps,
        device=device, precision=precision, loss_scale=scale, **more,
    )  # fmt: skip
    # Fused kernels round differently, and a half-precision forward magnifies that.
    tolerance = 1e-4 if precision == "fp32" else 2e-2 if precision == "bf16" else 3e-3
    assert_same_rows(record.rows, expected, tolerance)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=tolerance, atol=tolerance)
    return record


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    "optimizer",
    [
        partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.1),
        partial(optim.Adam, lr=0.01),
        partial(optim.AdamW, lr=0.01, weight_decay=0.1),
    ],
    ids=["sgd", "adam", "adamw"],
)
def test_fused_optimizers_in_each_precision(device, precision, optimizer):
    decay = partial(schedulers.ExponentialLR, gamma=0.97)
    record = both(device, optimizer, decay, precision=precision, graph=Graph(unroll=4))
    assert record.replayed >= 34 and record.sealed
    assert record.state.graph.graphs == 2  # the short last batch has its own
    assert bool(record.rows[0, 3]) == (precision == "fp16")


class SignDescent(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                parameter.add_(average.lerp_(parameter.grad, 0.5).tanh(), alpha=-group["lr"])


@pytest.mark.parametrize("name", ["RMSprop", "NAdam", "Adadelta", "Adamax", "ASGD", "RAdam", "Rprop"])
def test_every_capturable_optimizer_skips_on_overflow(device, name):
    decay = partial(schedulers.ExponentialLR, gamma=0.97)
    record = both(device, partial(getattr(optim, name), lr=0.002), decay, steps=24, graph=Graph(unroll=2))
    assert record.replayed >= 18 and record.sealed, record.state.findings


@pytest.mark.parametrize("name", ["RMSprop", "NAdam", "Adadelta", "SGD", "AdamW"])
def test_a_replayed_overflow_leaves_weights_and_state_untouched(device, name):
    def state_after(steps):
        model = small_net()
        optimizer = getattr(optim, name)(model.parameters(), lr=0.01)
        options = {"loss": nn.MSELoss(), "precision": "fp16", "loss_scale": SCALE, "device": device}
        record = train(model, optimizer, regression(overflow_at=(7,)), steps=steps, **options)
        return record, (model.state_dict(), optimizer.state_dict()["state"])

    (_, before), (record, after) = state_after(7), state_after(8)
    assert record.rows[-1, 3] and record.state.totals.mode.name == "GRAPH"
    assert_identical(after, before)


def test_an_optimizer_of_ones_own_keeps_up_with_its_lr(device):
    halve = partial(schedulers.StepLR, step_size=1, gamma=0.5)
    record = both(device, partial(SignDescent, lr=0.05), halve, interval="epoch")
    assert record.replayed >= 24


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "code"),
    [
        (partial(SignDescent, lr=0.05), partial(schedulers.ExponentialLR, gamma=0.9), FROZEN),
        (partial(optim.RAdam, lr=1), partial(schedulers.OneCycleLR, max_lr=0.02, total_steps=40), FROZEN),
        (partial(optim.Adagrad, lr=0.05, lr_decay=0.1), None, "uncapturable-optimizer"),
    ],
)
def test_what_a_sealed_step_would_freeze_is_followed_and_says_so(device, optimizer, scheduler, code):
    record = both(device, optimizer, scheduler)
    assert record.followed and code in record.costs
    assert not record.state.mode.fallback


class GrowingDecay(schedulers.ExponentialLR):
    def step(self):
        super().step()
        self.optimizer.param_groups[0]["weight_decay"] = 0.05 * self.last_epoch


ONE_CYCLE = partial(schedulers.OneCycleLR, max_lr=0.03, total_steps=40, base_momentum=0.2)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (partial(optim.AdamW, lr=1), ONE_CYCLE),
        (partial(optim.SGD, lr=1, momentum=0.9, nesterov=True), ONE_CYCLE),
        (partial(optim.AdamW, lr=0.02), partial(GrowingDecay, gamma=0.99)),
    ],
    ids=["betas", "momentum", "weight decay"],
)
def test_a_schedule_of_more_than_the_lr_is_replayed(device, optimizer, scheduler):
    record = both(device, optimizer, scheduler, graph=Graph(unroll=3))
    assert record.replayed >= 34 and record.sealed


def test_a_schedule_is_kept_to_with_weights_that_the_update_kernel_leaves_to_torch(device):
    def mixed(parameters):
        parameters = list(parameters)
        parameters[1].data = parameters[1].data.bfloat16()
        return optim.SGD(parameters, lr=1, momentum=0.9)

    assert both(device, mixed, ONE_CYCLE, precision="bf16").replayed > 20


def test_a_momentum_that_is_zero_at_a_checkpoint_comes_back(device, tmp_path):
    cyclic = partial(schedulers.CyclicLR, base_lr=0.01, max_lr=0.05, step_size_up=8, base_momentum=0)
    options = {"precision": "fp32", "checkpoint": Checkpoint(every=8), "folder": tmp_path, "mode": "eager"}
    both(device, partial(optim.SGD, lr=1, momentum=0.9), cyclic, steps=15, **options)


SCHEDULERS = {
    "cosine": partial(schedulers.CosineAnnealingWarmRestarts, T_0=9),
    "lambda": partial(schedulers.LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / 10)),
    "milestones": partial(schedulers.MultiStepLR, milestones=[2, 20]),
    "one cycle": partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=40, cycle_momentum=False),
    "sequence": lambda optimizer: schedulers.SequentialLR(
        optimizer,
        [schedulers.LinearLR(optimizer, total_iters=2), schedulers.PolynomialLR(optimizer, 50)],
        [2],
    ),
}


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_stock_schedulers(device, name, interval):
    record = both(
        device, partial(optim.SGD, lr=0.05), SCHEDULERS[name], interval=interval, graph=Graph(unroll=3)
    )
    assert record.replayed >= 34


def test_each_group_follows_its_own_lr(device):
    def two_groups(parameters):
        first, *rest = parameters
        return optim.SGD([{"params": [first], "lr": 0.2}, {"params": rest}], lr=0.01)

    both(device, two_groups, partial(schedulers.LambdaLR, lr_lambda=[lambda n: 0.9**n, lambda n: 1 + n / 9]))


def test_the_lr_table_wraps_around(device, monkeypatch):
    monkeypatch.setattr("cgtop.core.engine.lr_table.TABLE_ROWS", 64)
    monkeypatch.setattr("cgtop.core.engine.lr_table._CHUNK", 5)
    monkeypatch.setattr("cgtop.core.control.reporter.RUN_AHEAD_STEPS", 16)
    decay = partial(schedulers.ExponentialLR, gamma=0.99)
    both(device, partial(optim.SGD, lr=0.05), decay, precision="fp32", steps=150, graph=Graph(unroll=4))


def test_training_past_the_end_of_a_scheduler_fails_where_a_plain_loop_would(device):
    model = small_net()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=20, cycle_momentum=False)
    options = {"loss": nn.MSELoss(), "scheduler": scheduler, "device": device, "graph": Graph(unroll=4)}
    record = train(model, optimizer, regression(), steps=40, expect="failed", **options)
    assert record.state.totals.step == 21
    assert "Tried to step" in record.state.status.cause


def test_a_new_lr_scales_the_rest_of_the_schedule(device):
    model = small_net()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    options = {"loss": nn.MSELoss(), "scheduler": schedulers.ExponentialLR(optimizer, 0.99), "device": device}
    lrs = train(model, optimizer, regression(), steps=300, script={8: [Command("lr", 0.5)]}, **options).rows[
        :, 2
    ]
    jump = int(np.argmax(lrs))
    np.testing.assert_allclose(lrs[:jump], 0.1 * 0.99 ** np.arange(jump), rtol=1e-6)
    np.testing.assert_allclose(lrs[jump:], 0.5 * 0.99 ** np.arange(300 - jump), rtol=1e-6)


@pytest.mark.parametrize(("overflow_at", "end"), [((), 2.0**12), (range(1, 12), 2.0**-2)])
def test_the_scale_is_clamped_at_both_ends(device, overflow_at, end):
    model, scale = small_net(), LossScale(init=16, growth_interval=1, min=2.0**-2, max=2.0**12)
    batches = [(x, y * (torch.inf if y.max() > 1e6 else 1)) for x, y in regression(overflow_at=overflow_at)]
    options = {"loss": nn.MSELoss(), "loss_scale": scale, "device": device}
    record = train(model, optim.SGD(model.parameters(), lr=0.01), batches, steps=12, **options)
    assert record.rows[-3:, 1].tolist() == [end] * 3


def test_lbfgs_runs_its_closure_as_in_a_plain_loop(device):
    ((x, y),) = batches = regression(1)
    plain, model = small_net().to(device), small_net()
    optimizer = optim.LBFGS(plain.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(plain(x.to(device)), y.to(device))
        loss.backward()
        return loss.detach()

    expected = [optimizer.step(closure).item() for _ in range(7)]
    options = {"loss": nn.MSELoss(), "steps": 7, "device": device}
    record = train(model, optim.LBFGS(model.parameters(), max_iter=2), batches, **options)
    np.testing.assert_allclose(record.rows[:, 0], expected, rtol=1e-3)
    assert "uncapturable-optimizer" in record.costs
