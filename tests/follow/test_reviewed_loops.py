"""Loops that lean on what a copy, a skipped line or a stand-in tensor could lose, against plain PyTorch."""

import collections
import dataclasses
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cgtop.core import graphed
from cgtop.core.purity.sealing import facts, guard, reach, tracing, watcher

STEPS, LATE = 16, 11
LOOPS = {}


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9, foreach=True)

    def loss(self, x):
        return self.model(x).square().mean()

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def loop(way):
    """A loop gives its step, and `turn(step, x, late)`, which calls it and says what it saw."""
    return lambda build: LOOPS.setdefault(build.__name__, (build, way))


def call(step, x, late):
    return step(x)


def run(build, wrap):
    training = Training()
    step, turn = build(training)
    step = wrap(step)
    seen = [turn(step, torch.randn(6, 4), index >= LATE) for index in range(STEPS)]
    return [seen, list(training.model.parameters())], step


def compare(build):
    want, _ = run(build, lambda step: step)
    got, step = run(build, graphed)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    return step


def two_updates(training, key, first, second):
    def step(x):
        for value in (first, second):
            training.optimizer.param_groups[0][key] = value
            loss = training.update(training.loss(x))
        return loss

    return step, call


@loop("followed")
def two_rates_in_one_call(training):
    return two_updates(training, "lr", 0.1, 0.01)


@loop("followed")
def ascends_and_then_descends(training):
    return two_updates(training, "maximize", True, False)


@loop("followed")
def keeps_the_bound_step(training):
    update = training.optimizer.step

    def step(x):
        training.optimizer.zero_grad()
        training.loss(x).backward()
        update()

    def turn(step, x, late):
        training.optimizer.param_groups[0]["lr"] *= 0.9
        step(x)

    return step, turn


@loop("followed")
def forgets_its_momentum(training):
    def step(x):
        losses = [training.update(training.loss(x)) for _ in range(2)]
        training.optimizer.state.clear()
        return losses

    return step, call


@loop("followed")
def updates_a_master_copy(training):
    weight = training.model[0].weight
    master = weight.detach().clone()

    def step(x):
        training.optimizer.zero_grad()
        training.loss(x).backward()
        working, weight.data = weight.data, master
        training.optimizer.step()
        weight.data = working.lerp_(master, 0.5)

    return step, call


@loop("sealed")
def thaws_weights_only_inside(training):
    training.model.requires_grad_(False)

    def step(x):
        training.model.requires_grad_(True)
        training.loss(x).backward()
        training.model.requires_grad_(False)

    def turn(step, x, late):
        step(x)
        training.optimizer.step()
        training.optimizer.zero_grad()

    return step, turn


@loop("sealed")
def has_its_loss_scale_replaced(training):
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)

    def step(x):
        training.optimizer.zero_grad()
        scaler.scale(training.loss(x)).backward()
        scaler.step(training.optimizer)
        scaler.update()

    def turn(step, x, late):
        if late and scaler.get_scale() > 1000:
            scaler._scale = torch.tensor(4.0)
        step(x)
        return scaler.get_scale()

    return step, turn


@loop("sealed")
def gives_back_what_it_keeps(training):
    total, bias = torch.zeros(()), training.model[2].bias

    def turn(step, x, late):
        kept, weight = step(x)
        return kept.mul_(0.5).clone(), weight is bias

    return lambda x: (total.add_(training.update(training.loss(x))), bias), turn


@loop("followed")
def gives_back_its_own_list(training):
    names = [0]

    def turn(step, x, late):
        given = step(x)[1]
        return given is names

    return lambda x: (training.loss(x) * training.update(training.loss(x)), names), turn


@loop("followed")
def gives_back_part_of_its_batch(training):
    def turn(step, x, late):
        _, rows = step(x)
        x.neg_()
        return rows

    return lambda x: (training.update(training.loss(x)), x[:2]), turn


def changes_the_first_result(step, x, late):
    first, second = step(x)
    first.neg_()
    return second


@loop("followed")
def gives_back_two_views(training):
    def step(x):
        scaled = x * training.update(training.loss(x))
        return scaled, scaled[-1]

    return step, changes_the_first_result


@loop("sealed")
def gives_back_one_tensor_twice(training):
    return lambda x: (training.update(training.loss(x)),) * 2, changes_the_first_result


@loop("sealed")
def gives_back_a_defaultdict(training):
    def step(x):
        return collections.defaultdict(int, loss=training.update(training.loss(x)))

    return step, lambda step, x, late: step(x)["accuracy"]


class Report(dict):
    def __init__(self, loss, perplexity):
        super().__init__(loss=loss, perplexity=perplexity)


@loop("sealed")
def gives_back_a_mapping_of_its_own(training):
    def step(x):
        loss = training.update(training.loss(x))
        return Report(loss, loss.exp())

    return step, lambda step, x, late: type(step(x)) is Report


@loop("followed")
def gives_back_a_closure(training):
    def step(x):
        loss = training.update(training.loss(x))
        return lambda: loss

    made = []
    return step, lambda step, x, late: (made.append(step(x)), made[len(made) // 2]().clone())


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    weight = 1.0

    def __post_init__(self):
        self.negated = -self.value


@loop("sealed")
def boxes_have_more_than_their_fields(training):
    def turn(step, x, late):
        box = Box(x)
        if late:
            box.weight = 3.0
        return step(box).negated

    return lambda box: Box(training.update(training.loss(box.negated) * box.weight)), turn


@loop("sealed")
def a_batch_is_tagged(training):
    def turn(step, x, late):
        if late:
            x.weight = 3.0
        return step(x)

    return lambda x: training.update(training.loss(x) * getattr(x, "weight", 1.0)), turn


@loop("sealed")
def knows_one_batch_by_sight(training):
    anchor = torch.ones(6, 4)

    def step(x):
        return training.update(training.loss(x) * (3.0 if x is anchor else 1.0))

    return step, lambda step, x, late: step(anchor if late else x)


@loop("sealed")
def a_zero_turns_negative(training):
    def step(x, zero):
        return training.update(training.loss(x) * math.copysign(1, zero))

    return step, lambda step, x, late: step(x, -0.0 if late else 0.0)


@loop("followed")
def leaves_a_gradient_on_its_batch(training):
    def step(x):
        training.update(training.loss(x.requires_grad_()))
        x.requires_grad_(False)

    return step, lambda step, x, late: (step(x), x.grad)


@loop("followed")
def splits_where_a_tensor_says(training):
    def step(x, at):
        head, tail = torch.tensor_split(training.model(x), at)
        return training.update(head.square().sum() + tail.abs().sum())

    return step, lambda step, x, late: step(x, torch.tensor([4 if late else 2]))


@loop("eager")
def packs_other_lengths(training):
    rnn = nn.GRU(4, 4)

    def turn(step, x, late):
        return step(nn.utils.rnn.pack_sequence(x.split([3, 2, 1] if late else [3, 3])))

    return lambda packed: training.update(training.loss(rnn(packed)[0].data)), turn


@loop("eager")
def asks_for_the_exact_class(training):
    def step(x):
        out = training.model(x)
        out = out if type(out) is torch.Tensor else out[0]
        return training.update(out.square().mean()).item()

    return step, call


def average(training):
    weights = list(training.model.parameters())
    means = [each.detach().clone() for each in weights]
    return means, torch.no_grad()(lambda: torch._foreach_lerp_(means, weights, 0.1))


@loop("followed")
def counts_the_versions_of_an_average(training):
    means, update = average(training)

    def step(x):
        loss = training.update(training.loss(x)).item()
        update()
        return loss

    return step, lambda step, x, late: (step(x), means[0]._version, training.model[0].bias._version)


@loop("followed")
def differentiates_weights_that_have_moved(training):
    def step(x):
        loss = training.loss(x)
        training.optimizer.zero_grad()
        loss.backward(retain_graph=True)
        training.optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return loss.item()

    return step, call


@loop("sealed")
def learns_through_a_view_made_once(training):
    view = nn.Parameter(torch.ones(2, 4))[0]

    def turn(step, x, late):
        step(x)
        grad, view._base.grad = view._base.grad, None
        return grad.clone()

    return lambda x: training.update(training.loss(x + view)), turn


@pytest.mark.parametrize("wrap", [torch.Tensor, torch.FloatTensor, torch.autograd.Variable])
def test_an_old_constructor_cuts_no_gradient(wrap):
    def build(training):
        def step(x):
            out = training.model(x)
            target = wrap(out.detach() * 2)
            return training.update(F.mse_loss(out, target.tanh())).item()

        return step, call

    assert compare(build).stats.followed >= STEPS // 4


@loop("eager")
def unpickles_a_model(training):
    def step(x):
        loss = training.update(training.loss(x))
        twin = pickle.loads(pickle.dumps(training.model))
        return twin(x).detach(), type(nn.Parameter(loss * 2)) is nn.Parameter

    return step, call


@loop("eager")
def saves_a_checkpoint(training):
    def step(x):
        loss = training.update(training.loss(x))
        torch.save(training.model.state_dict(), file := io.BytesIO())
        file.seek(0)
        return loss, torch.load(file)

    return step, call


@loop("followed")
def takes_a_window_at_a_pointer(training):
    table, pointer = torch.randn(64, 2), torch.zeros((), dtype=torch.long)

    def step(x):
        result = training.model(x)
        pointer.add_(1)
        return training.update(F.mse_loss(result, table.narrow(0, pointer, len(x))))

    return step, call


@loop("followed")
def reaches_beside_its_argument(training):
    def step(x):
        return training.update(training.loss(x) * x.as_strided((5,), (8,), 4).mean())

    return step, lambda step, x, late: step(torch.cat([x, x.cos()], 1)[:, :4])


@loop("followed")
def writes_to_the_data_of_an_expanded_tensor(training):
    def step(x, row, expanded):
        loss = (training.model(x) * expanded).square().mean()
        loss.item()
        row.data.mul_(2)
        return training.update(loss)

    return step, lambda step, x, late: step(x, row := x[0, :2].clone(), row.expand(6, 2))


@loop("sealed")
def gives_views_with_gaps_and_overlaps(training):
    def step(x):
        return training.update(training.loss(x)), x.sin()[:, 1:3], x.sum(0).expand(3, 4)

    return step, lambda step, x, late: [(each, each.stride()) for each in step(x)]


@loop("followed")
def scales_beyond_float32(training):
    factors = iter(10.0 ** (3 * power) for power in range(1, 99))
    return lambda x: (training.update(training.loss(x)), x.sin() * next(factors)), call


@loop("followed")
def begins_to_update_in_inference_mode(training):
    training.optimizer, calls = torch.optim.SGD(training.model.parameters(), 0.05), []

    def step(x):
        training.optimizer.zero_grad()
        training.loss(x).backward()
        with torch.inference_mode(len(calls) < LATE):
            training.optimizer.step()
        calls.append(None)
        training.optimizer.param_groups[0]["lr"] *= 0.9

    return step, call


@loop("followed")
def looks_up_a_weight_before_a_read_and_casts_it_after(training):
    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            x = F.embedding(x.argmax(1), training.model[0].weight) + x.sin()
            x.sum().item()
            loss = training.loss(x)
        return training.update(loss)

    return step, call


def shares_a_cast_across_a_read(training):
    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            first = training.loss(x)
            first.item()
            second = training.loss(x.cos())
        return training.update(first + second)

    return step, call


def replaces_saved_data(training, read=id):
    def step(x):
        hidden = training.model[:2](x) * 2
        loss = training.model[2](hidden).square().mean()
        read(loss)
        hidden.data = hidden.data.round()
        return training.update(loss).item()

    return step, call


def replaces_it_after_a_read(training):
    return replaces_saved_data(training, torch.Tensor.item)


@pytest.mark.parametrize(
    "build", [shares_a_cast_across_a_read, replaces_saved_data, replaces_it_after_a_read]
)
def test_a_loop_that_a_graph_would_change_runs_eagerly(build):
    assert compare(build).stats.eager > STEPS // 2


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_sees_what_it_would_in_plain_pytorch(name):
    build, way = LOOPS[name]
    assert getattr(compare(build).stats, way) >= STEPS // 4


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (tracing.Tracer, "_meet"),
        (tracing.Tracer, "_note"),
        (tracing.Tracer, "_note_c_call"),
        (tracing.Tracer, "_finish"),
        (reach.Reach, "_visit"),
        (facts.Attributes, "change"),
        (watcher, "_memory_of"),
        (guard.Guard, "_changed"),
    ],
)
def test_a_fault_in_the_watcher_leaves_the_step_followed(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    step = compare(lambda training: (lambda x: training.update(F.relu(training.loss(x))), call))
    assert (step.stats.sealed, step.stats.followed > 0) == (0, True)
