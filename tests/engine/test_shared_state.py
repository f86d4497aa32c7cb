"""A step, its data and its scheduler that share the optimizer, gradients or tensors, against a plain loop."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset
from training_tools import assert_same_rows, plain_loop, regression, small_net, train

from cgtop.core.config.schema import Checkpoint, Graph, LossScale
from cgtop.core.protocol import events as ev

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")

EPOCHS, BATCHES = 3, 8


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def built(case, device):
    """`case` changes what it likes. `seen` gives what must agree at the end, beside the weights."""
    model = small_net().to(device)
    run = SimpleNamespace(
        model=model, optimizer=optim.SGD(model.parameters(), lr=0.05, momentum=0.5), step=mse, device=device,
        data=[(x.to(device), y.to(device)) for x, y in regression(BATCHES)], scheduler=None, seen=list,
        options={},
    )  # fmt: skip
    case(run)
    return run


def by_engine(run, **more):
    options = {"epochs": EPOCHS, "graph": Graph(unroll=4), "device": run.device} | run.options | more
    return train(run.model, run.optimizer, run.data, step=run.step, scheduler=run.scheduler, **options)


def agree(case, device):
    plain = built(case, device)
    by_epoch, accumulate = "interval" in plain.options, plain.options.get("accumulate", 1)
    for _ in range(EPOCHS):
        data = plain.data() if callable(plain.data) else plain.data
        if size := plain.options.get("batch_size"):
            data = DataLoader(data, size, generator=torch.Generator())
        for number, batch in enumerate(data, 1):
            if (number - 1) % accumulate == 0:
                plain.optimizer.zero_grad()
            (plain.step(plain.model, batch) / accumulate).backward()
            if number % accumulate == 0:
                plain.optimizer.step()
                if plain.scheduler and not by_epoch:
                    plain.scheduler.step()
        if by_epoch:
            plain.scheduler.step()
    record = by_engine(run := built(case, device))
    got, expected = ([each.model.state_dict(), each.seen()] for each in (run, plain))
    torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-5)
    return record


def unrolled(record):
    return any(each.unroll > 1 for each in record.of(ev.Captured))


def each_epoch(run, action):
    batches, count = run.data, itertools.count()

    def epoch():
        action(next(count))
        yield from batches

    run.data = epoch


def data_sets_the_lr(run):
    group = run.optimizer.param_groups[0]
    each_epoch(run, lambda epoch: group.update(lr=0.05 / 3**epoch))


def data_and_scheduler_set_the_lr(run):
    run.scheduler, group = lr_scheduler.ExponentialLR(run.optimizer, 0.95), run.optimizer.param_groups[0]
    each_epoch(run, lambda _: group.update(lr=group["lr"] * 1.5))


def data_sets_a_second_optimizers_lr(run):
    run.optimizer, other = (optim.SGD(run.model[at].parameters(), lr=0.05) for at in (2, 0))

    def step(model, batch):
        other.step()
        other.zero_grad()
        return mse(model, batch)

    run.step = step
    each_epoch(run, lambda epoch: epoch == 1 and other.param_groups[0].update(lr=0.01))


def data_adds_a_group(run):
    optimizer = run.optimizer = optim.SGD(run.model[2].parameters(), lr=0.05)
    late = {"params": list(run.model[0].parameters()), "lr": 0.01}
    each_epoch(run, lambda epoch: epoch == 1 and optimizer.add_param_group(late))


class KeepsGroups:
    def __init__(self, optimizer):
        self.groups = optimizer.param_groups

    def step(self):
        self.groups[0]["lr"] *= 0.9


class KeepsGroupsAndState(KeepsGroups):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def scheduler_keeps_the_groups(run):
    run.scheduler = KeepsGroups(run.optimizer)


def epoch_scheduler_keeps_the_groups(run):
    run.scheduler, run.options = KeepsGroups(run.optimizer), {"interval": "epoch"}


def scheduler_draws(run):
    run.model.insert(1, nn.Dropout(0.2))
    run.scheduler = lr_scheduler.LambdaLR(run.optimizer, lambda _: torch.rand(()).item())


@pytest.mark.parametrize(
    "case",
    [
        data_sets_the_lr,
        data_and_scheduler_set_the_lr,
        data_sets_a_second_optimizers_lr,
        data_adds_a_group,
        scheduler_keeps_the_groups,
        epoch_scheduler_keeps_the_groups,
        scheduler_draws,
    ],
)
def test_an_lr_that_is_written_between_steps_reaches_the_sealed_step(device, case):
    assert agree(case, device).sealed


def step_sets_the_lr(run):
    count, group = itertools.count(1), run.optimizer.param_groups[0]

    def step(model, batch):
        group["lr"] = 0.003 * next(count)
        return mse(model, batch)

    run.step = step


def step_scales_a_tensor_lr(run):
    lr = torch.tensor(0.02, device=run.device)
    run.optimizer = optim.SGD(run.model.parameters(), lr=lr)

    def step(model, batch):
        lr.mul_(0.9)
        return mse(model, batch)

    run.step = step


def step_reads_the_scheduler(run):
    scheduler = run.scheduler = lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    run.step = lambda model, batch: mse(model, batch) * scheduler.last_epoch / 20


def hook_sets_the_lr(run):
    run.scheduler = lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    run.optimizer.register_step_pre_hook(
        lambda optimizer, *_: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] + 0.001)
    )


def scheduler_sets_a_weight_of_the_loss(run):
    weights = {"loss": 1.0}

    def factor(step):
        weights["loss"] = 1 / (1 + step)
        return 1.0

    run.scheduler = lr_scheduler.LambdaLR(run.optimizer, factor)
    run.step = lambda model, batch: mse(model, batch) * weights["loss"]


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


def scheduler_has_the_inner_optimizer(run):
    run.scheduler, run.optimizer = lr_scheduler.ExponentialLR(run.optimizer, 0.9), Wrapper(run.optimizer)


@pytest.mark.parametrize(
    "case",
    [
        step_sets_the_lr,
        step_scales_a_tensor_lr,
        step_reads_the_scheduler,
        hook_sets_the_lr,
        scheduler_sets_a_weight_of_the_loss,
        scheduler_has_the_inner_optimizer,
    ],
)
def test_a_step_that_takes_part_in_the_schedule_is_followed(device, case):
    assert agree(case, device).followed


@pytest.mark.parametrize(
    "make",
    [
        KeepsGroupsAndState,
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=EPOCHS * BATCHES),
    ],
)
def test_a_scheduler_that_nobody_sees_runs_ahead_and_ends_where_training_did(device, make):
    def case(run):
        run.scheduler = make(run.optimizer)
        run.seen = lambda: [run.optimizer.param_groups[0]["lr"], getattr(run.scheduler, "last_epoch", 0)]

    assert unrolled(agree(case, device))


def test_an_lr_that_is_written_from_outside_brings_the_scheduler_back(device):
    run = built(
        lambda run: setattr(run, "scheduler", lr_scheduler.ExponentialLR(run.optimizer, 0.99)), device
    )
    record = by_engine(run, epochs=12, script={12: [lambda: run.optimizer.param_groups[0].update(lr=0.07)]})
    lrs = torch.from_numpy(record.rows[:, 2])
    jump, decay = int(lrs.argmax()), 0.99 ** torch.arange(len(lrs))
    torch.testing.assert_close(lrs, torch.cat([0.05 * decay[:jump], 0.07 * decay[: len(lrs) - jump]]))
    assert jump and "cannot run ahead" in record.messages


def test_a_scheduler_in_step_waits_out_skips_and_resumes(device, tmp_path):
    def case(run):
        run.data = regression(BATCHES, overflow_at=(5,))
        run.scheduler = lr_scheduler.LambdaLR(run.optimizer, lambda step: 0.9**step if run.model else 0)

    run, scale = built(case, device), LossScale(init=2.0**10)
    options = {"dtype": torch.float16, "scale": scale, "scheduler": run.scheduler}
    expected = plain_loop(run.model, run.optimizer, run.data, 20, device, **options)
    options = {
        "precision": "fp16",
        "loss_scale": scale,
        "folder": tmp_path,
        "checkpoint": Checkpoint(every=9),
    }
    by_engine(built(case, device), steps=9, **options)
    record = by_engine(built(case, device), steps=20, resume=True, **options)
    assert_same_rows(record.rows, expected[9:], 5e-3)
    assert record.sealed and "each waits" in record.messages


class DecayFromArray(lr_scheduler.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] = np.linspace(0.1, 2, 1000)[self.last_epoch] * 10
        return self.base_lrs


def decay_from_an_array(run):
    run.scheduler = DecayFromArray(run.optimizer)


def plateau_by_epoch(run):
    run.scheduler = lr_scheduler.ReduceLROnPlateau(run.optimizer, factor=0.5, patience=0, threshold=0.9)
    run.options = {"validation_data": run.data[:2]}


@pytest.mark.parametrize(
    ("case", "first"), [(decay_from_an_array, 9), (plateau_by_epoch, 11), (plateau_by_epoch, 2 * BATCHES)]
)
def test_a_finished_run_that_is_made_longer_equals_a_long_one(device, tmp_path, case, first):
    by_engine(whole := built(case, device), steps=22)
    by_engine(built(case, device), steps=first, folder=tmp_path)
    record = by_engine(resumed := built(case, device), steps=22, folder=tmp_path, resume=True)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=2e-4, atol=2e-5)
    assert record.replayed


def learned_batches(run):
    run.data = [(x.clone().requires_grad_(), y) for x, y in run.data]
    run.optimizer.add_param_group({"params": (codes := [x for x, _ in run.data])})
    run.seen = lambda: codes


def data_runs_the_encoder(run):
    batches, encoder = run.data, run.model[0]
    run.data, run.options = lambda: ((encoder(x), y) for x, y in batches), {"accumulate": 2}
    run.step = lambda model, batch: mse(model[2], (model[1](batch[0]), batch[1])).add(1).log()


def learned_dataset(run):
    x, y = map(torch.cat, zip(*run.data, strict=True))
    run.optimizer.add_param_group({"params": [codes := nn.Parameter(x)]})
    run.data, run.options, run.seen = TensorDataset(codes, y), {"batch_size": 16}, lambda: codes


def data_reads_its_gradient(run):
    batches, x = run.data, run.data[0][0].clone().requires_grad_()

    def epoch():
        for _, y in batches:
            yield x, y
            x.data += x.grad

    run.data = epoch


def marked_batches(run):
    for x, _ in run.data:
        x.weight = 0.3
    run.step = lambda model, batch: mse(model, batch) * getattr(batch[0], "weight", 1)


class Special(torch.Tensor):
    pass


def batches_of_a_subclass(run):
    def step(model, batch):
        weight = 0.3 if isinstance(batch[0], Special) else 1
        return mse(model, (batch[0].as_subclass(torch.Tensor), batch[1])) * weight

    run.data, run.step = [(x.as_subclass(Special), y) for x, y in run.data], step


@pytest.mark.parametrize(
    "case",
    [
        learned_batches,
        data_runs_the_encoder,
        learned_dataset,
        data_reads_its_gradient,
        marked_batches,
        batches_of_a_subclass,
    ],
)
def test_a_batch_that_is_more_than_its_values_is_given_as_it_is(device, case):
    record = agree(case, device)
    assert record.replayed and "unsupported" in record.costs


def multiplier_climbs_its_gradient(run):
    multiplier = torch.zeros(1, device=run.device, requires_grad=True)

    def step(model, batch):
        if multiplier.grad is not None:
            multiplier.detach().add_(multiplier.grad * 0.01)
        multiplier.grad = None
        return mse(model, batch) * (1 + multiplier)

    run.step, run.seen = step, lambda: multiplier


def data_updates_the_first_layer(run):
    run.optimizer, other = (optim.SGD(run.model[at].parameters(), lr=0.02) for at in (2, 0))
    each_epoch(run, lambda _: (other.step(), other.zero_grad()))


def offset_gathers_its_gradient(run):
    offset = torch.zeros(1, device=run.device, requires_grad=True)
    run.step, run.seen = lambda model, batch: mse(model, batch) + offset, lambda: offset.grad


class KeepsHalf(optim.SGD):
    def zero_grad(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.mul_(0.5)


def optimizer_keeps_half(run):
    run.optimizer = KeepsHalf(run.model.parameters(), lr=0.02)


@pytest.mark.parametrize(
    "case",
    [
        multiplier_climbs_its_gradient,
        data_updates_the_first_layer,
        offset_gathers_its_gradient,
        optimizer_keeps_half,
    ],
)
def test_gradients_that_the_optimizer_does_not_drop_outlive_a_sealed_step(device, case):
    record = agree(case, device)
    assert record.sealed and unrolled(record)


def test_a_hook_may_run_a_second_optimizer(device):
    def case(run):
        run.optimizer, other = (optim.SGD(run.model[at].parameters(), lr=0.02) for at in (2, 0))
        run.optimizer.register_step_post_hook(lambda *_: (other.step(), other.zero_grad()))

    assert agree(case, device).replayed > BATCHES


def step_writes_to_the_dataset(run):
    (x, y), rows = run.data[0], torch.arange(16, device=run.device)
    weights = torch.ones(16, device=run.device)

    def step(model, batch):
        weights.index_copy_(0, batch[3] % 4, batch[2] * 0.9)
        return mse(model, batch) * batch[2].mean()

    run.data, run.step, run.options = TensorDataset(x, y, weights, rows), step, {"batch_size": 2}


def step_edits_a_generators_batches(run):
    def step(model, batch):
        batch[0].mul_(0.8)
        return mse(model, batch)

    batches = run.data
    run.data, run.step, run.options = lambda: iter(batches), step, {"accumulate": 2}


def step_relies_on_strides(run):
    def step(model, batch):
        return mse(model, batch) * batch[0].permute(1, 2, 0).view(-1)[3].abs()

    run.data = [(x.view(2, 8, 8).permute(2, 0, 1), y.view(8, 2, 2)) for x, y in run.data]
    run.step = step


class OnlyMany(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitems__(self, rows):
        return [(self.x[row], self.y[row]) for row in rows]


def dataset_gives_whole_batches(run):
    run.data, run.options = OnlyMany(*run.data[0]), {"batch_size": 2}


@pytest.mark.parametrize(
    "case",
    [
        step_writes_to_the_dataset,
        step_edits_a_generators_batches,
        step_relies_on_strides,
        dataset_gives_whole_batches,
    ],
)
def test_a_sealed_step_meets_its_data_as_in_a_plain_loop(device, case):
    assert agree(case, device).sealed


@pytest.mark.parametrize("kept", [True, False])
def test_a_change_to_a_batchs_dict_is_warned_of_if_the_data_keeps_it(device, kept):
    def case(run):
        batches = run.data
        run.data = [dict(enumerate(each)) for each in batches]
        if not kept:
            run.data = lambda: (dict(enumerate(each)) for each in batches)
        run.step = lambda model, batch: mse(model, (batch.pop(0), batch[1]))

    record = by_engine(built(case, device))
    assert record.sealed and ("the step gets a copy" in record.messages) == kept


def test_data_that_begins_to_draw_while_it_is_ahead_is_warned_of(device):
    def case(run):
        count = itertools.count()

        def collate(batch):
            return batch[0] + (torch.rand((), device=device) if next(count) > 16 else 0), batch[1]

        run.data = DataLoader(run.data, None, collate_fn=collate, generator=torch.Generator())

    assert "graph.unroll: 1" in by_engine(built(case, device)).messages
