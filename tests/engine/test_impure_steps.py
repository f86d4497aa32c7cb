"""Steps and data whose Python matters, against a plain loop over the same code."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from training_tools import assert_same_rows, plain_loop, regression, small_net, train

from cgtop.core.config.schema import Graph
from cgtop.core.data.overlap import copies_that_overlap, overlap
from cgtop.core.data.randomness import seed_all
from cgtop.core.purity.subject import Subject

STEPS = 30


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def agree(device, build, accumulate=1, **options):
    """`build` gives a model, a step function and data, or a function that gives an epoch."""

    def built():
        seed_all(0)
        model, step, data = build()
        return model.to(device), optim.SGD(model.parameters(), lr=0.05), step, data

    plain, optimizer, step, data = built()
    batches = (batch for _ in itertools.count() for batch in (data() if callable(data) else data))
    expected = np.zeros(STEPS)
    for number in range(STEPS):
        optimizer.zero_grad()
        for batch in itertools.islice(batches, accumulate):
            loss = step(plain, [each.to(device) for each in batch]) / accumulate
            loss.backward()
            expected[number] += loss.item()
        optimizer.step()
    model, optimizer, step, data = built()
    options |= {"step": step, "steps": STEPS, "accumulate": accumulate, "device": device}
    record = train(model, optimizer, data, **options)
    np.testing.assert_allclose(record.rows[:, 0], expected, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    return record


@pytest.mark.parametrize("length", [1, 257, 20_000])
@pytest.mark.parametrize("every", [4, 12], ids=["within an epoch", "between epochs"])
def test_a_curriculum_in_a_list_acts_on_its_own_batch(device, length, every):
    def build():
        weights = [0.0] * length

        def epoch():
            for number, batch in enumerate(regression()):
                weights[-1] += 0.25 * (number % every == 0)
                yield batch

        return small_net(), lambda model, batch: mse(model, batch) * weights[-1], epoch

    assert agree(device, build).replayed > STEPS / 2


def test_a_followed_step_and_its_data_take_turns_at_a_generator(device):
    def build():
        def collate(batch):
            return batch[0] * random.random(), batch[1]

        data = DataLoader(regression(), None, collate_fn=collate)
        return small_net(), lambda model, batch: mse(model, batch) * random.random(), data

    assert agree(device, build, graph=Graph(unroll=4)).followed


def test_data_sees_what_the_step_before_it_has_noted(device):
    def build():
        last = [1.0]

        def step(model, batch):
            last[0] = (loss := mse(model, batch)).item()
            return loss

        return small_net(), step, lambda: ((x, y / (1 + last[0])) for x, y in regression())

    assert agree(device, build, graph=Graph(unroll=4)).followed


def windows(device):
    rows = torch.randn(6, 16, 9, generator=torch.Generator().manual_seed(2)).to(device)
    return [(each[:, :-1], each[:, -2:]) for each in rows]


def damps_its_input(model, batch):
    batch[0].mul_(0.75)
    return mse(model, batch)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("kept", [True, False], ids=["list", "generator"])
def test_a_write_to_one_part_of_a_batch_shows_in_a_part_that_overlaps_it(device, kept, mode, accumulate):
    def build():
        return small_net(), damps_its_input, windows(device) if kept else lambda: iter(windows(device))

    assert not agree(device, build, accumulate, mode=mode, graph=Graph(unroll=4)).sealed


def test_overlapping_parts_that_are_only_read_are_sealed(device):
    assert agree(device, lambda: (small_net(), mse, windows(device)), graph=Graph(unroll=4)).sealed


def test_a_write_to_a_batch_on_the_device_lasts_into_the_next_epoch(device):
    def build():
        return small_net(), damps_its_input, [(x.to(device), y.to(device)) for x, y in regression(5)]

    assert agree(device, build, graph=Graph(unroll=4)).sealed


def test_copies_overlap_as_their_originals_do():
    numbers = torch.arange(100.0)
    originals = [numbers[41:51:2], numbers[45:60].view(torch.int32), torch.zeros(0)]
    copies = copies_that_overlap(originals)
    torch.testing.assert_close(copies, originals)
    copies[0].zero_()
    assert (copies[1][0], numbers[45]) == (0, 45)
    assert overlap(copies) and not overlap([numbers[:50], numbers[50:]])


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.05, step_size_up=7),
    ],
    ids=["one cycle", "cyclic"],
)
@pytest.mark.parametrize("kind", [partial(optim.SGD, dampening=0.1), optim.RMSprop])
def test_a_schedule_that_moves_a_momentum_that_the_device_does_not_hold_is_followed(device, kind, schedule):
    def built():
        model = small_net().to(device)
        optimizer = kind(model.parameters(), lr=0.01)
        return model, optimizer, schedule(optimizer)

    model, optimizer, scheduler = built()
    expected = plain_loop(model, optimizer, regression(), STEPS, device, scheduler=scheduler)
    model, optimizer, scheduler = built()
    options = {"loss": nn.MSELoss(), "scheduler": scheduler, "steps": STEPS, "device": device}
    record = train(model, optimizer, regression(), **options)
    assert_same_rows(record.rows, expected, 1e-3)
    assert record.followed and "frozen-hyperparameter" in record.costs


@pytest.mark.parametrize("shelves", [1, 100, 6000])
def test_data_that_a_model_holds_and_never_reads_is_not_walked(shelves):
    def build():
        model = small_net()
        model.notes = [[{"seen": [n]} for n in range(60_000 // shelves)] for _ in range(shelves)]
        model.teachers = [nn.Linear(1, 1)]
        return model, mse, regression()

    subject = Subject(torch.device("cpu"), (model := build()[0],))
    assert len(subject.inventory(glance=True).tables) < 6000
    assert subject.modules() == [model, *model.teachers]
    assert agree("cpu", build).sealed
