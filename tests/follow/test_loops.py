"""Small loops that a replay alone would get wrong. Each equals plain PyTorch, and graphs still run it."""

import copy
import pickle
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_loops import batches, both_ways
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

CALLS, HALFWAY, LAST = 22, 7, 4
CASES = []


class Loop:
    """A case replaces some of the methods."""

    def __init__(self, device):
        torch.manual_seed(0)
        layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2)
        self.device, self.net, self.seen, self.call = device, nn.Sequential(*layers).to(device), [], 0
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.5)

    def loss(self, x, y):
        return F.mse_loss(self.net(x), y)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def feed(self, step, x, y):
        return step(x, y)

    def halfway(self):
        pass


def case(way):
    """`way` is how the last calls run: sealed, followed, replayed (either of those) or None (no promise)."""
    return lambda setup: CASES.append(pytest.param(setup, way, id=setup.__name__))


def instead(loop):
    return lambda method: setattr(loop, method.__name__, method)


@case("sealed")
def weights_loaded_moved_and_unfrozen(loop):
    first, saved = loop.net[0].requires_grad_(False), copy.deepcopy(loop.net.state_dict())

    @instead(loop)
    def halfway():
        loop.net.load_state_dict(saved)
        loop.net[4].weight.data = loop.net[4].weight.data * 2
        first.requires_grad_(True)


@case("sealed")
def a_new_head_in_a_new_group(loop):
    @instead(loop)
    def halfway():
        loop.net[4] = nn.Linear(8, 2).to(loop.device)
        loop.optimizer.add_param_group({"params": list(loop.net[4].parameters()), "lr": 0.01})


@case("sealed")
def switches_of_modules_changed(loop):
    @instead(loop)
    def halfway():
        loop.net[1].reset_running_stats()
        loop.net[1].eval()
        loop.net[3].p = 0.4
        loop.net[2].__class__ = nn.Sigmoid


@case("sealed")
def optimizer_state_dropped_and_momentum_changed(loop):
    @instead(loop)
    def halfway():
        del loop.optimizer.state[loop.net[0].weight]
        loop.optimizer.param_groups[0]["momentum"] = 0.8


@case("replayed")
def optimizer_replaced_by_one_that_loads_its_state(loop):
    @instead(loop)
    def halfway():
        state = copy.deepcopy(loop.optimizer.state_dict())
        loop.optimizer = torch.optim.SGD(loop.net.parameters(), 1.0)
        loop.optimizer.load_state_dict(state)


@case("replayed")
def model_and_optimizer_replaced_by_copies(loop):
    @instead(loop)
    def halfway():
        loop.net = pickle.loads(pickle.dumps(loop.net))
        loop.optimizer = torch.optim.Adam(loop.net.parameters(), 0.01, eps=0.01)


@case("replayed")
def pruned_and_reparametrized(loop):
    @instead(loop)
    def halfway():
        prune.l1_unstructured(loop.net[0], "weight", 0.25)
        parametrizations.weight_norm(loop.net[4])
        loop.optimizer = torch.optim.SGD(loop.net.parameters(), 0.05)


@case("replayed")
def hooks_added_to_a_module_a_weight_and_the_optimizer(loop):
    @instead(loop)
    def halfway():
        loop.net[2].register_forward_hook(lambda module, given, out: loop.seen.append(out.detach()))
        loop.net[0].weight.register_hook(lambda grad: grad / (1 + loop.call))
        loop.optimizer.register_step_post_hook(lambda *_: loop.seen.append(loop.call))


@case(None)
def a_modules_backward_hook(loop):
    loop.net[4].register_full_backward_hook(lambda module, given, out: loop.seen.append(out[0]))


@case(None)
def a_blend_that_learns_by_a_changing_weight(loop):
    loop.loss = lambda x, y: F.mse_loss(loop.net(x).lerp(y, 1 / (3 + loop.call)), y)


@case("sealed")
def code_swapped_under_a_function(loop):
    def penalty(out):
        return out.square().mean()

    loop.loss = lambda x, y: penalty(loop.net(x) - y)
    loop.halfway = lambda: setattr(penalty, "__code__", (lambda out: out.cos().mean()).__code__)


@case("replayed")
def values_changed_deep_in_containers(loop):
    weights, table, array = {"terms": {1: 1.0}}, [1.0] * 400, np.ones(5000)
    settings = SimpleNamespace(gain=np.float32(1))

    @instead(loop)
    def loss(x, y):
        factor = sum(weights["terms"].values()) * table[333] * float(array[4321] * vars(settings)["gain"])
        return F.mse_loss(loop.net(x), y) * factor

    @instead(loop)
    def feed(step, x, y):
        if loop.call == 7:
            weights["terms"]["new"] = 0.5
        table[333], array[4321] = 1 - (loop.call > 9) / 2, 1 + (loop.call > 11) / 4
        settings.gain = np.float32(1 + (loop.call > 13))
        return step(x, y)


@case("followed")
def a_counter_anneals_a_weight(loop):
    counts = {"calls": 0}

    @instead(loop)
    def loss(x, y):
        counts["calls"] += 1
        loop.seen.append(counts["calls"])
        return F.mse_loss(loop.net(x), y) * min(1, counts["calls"] / 12)


@case("followed")
def activations_and_losses_are_kept(loop):
    recent = deque(maxlen=2)

    @instead(loop)
    def loss(x, y):
        hidden = loop.net[:3](x)
        recent.append(hidden.detach())
        value = F.mse_loss(loop.net[3:](hidden + recent[0]), y)
        loop.seen += [hidden.detach()[0], value.detach()]
        return value


@case("replayed")
def gradients_are_kept_between_calls(loop):
    @instead(loop)
    def feed(step, x, y):
        loop.seen.append(loop.net[0].weight.grad)
        return step(x, y)


@case("sealed")
def an_average_of_the_weights_is_swapped_in(loop):
    average = torch.optim.swa_utils.AveragedModel(loop.net)

    @instead(loop)
    def feed(step, x, y):
        average.update_parameters(loop.net)
        return step(x, y)

    loop.halfway = lambda: loop.net.load_state_dict(average.module.state_dict())


@case("sealed")
def a_running_sum_is_reset_outside(loop):
    total = torch.zeros((), device=loop.device)

    @instead(loop)
    def loss(x, y):
        total.add_((value := F.mse_loss(loop.net(x), y)).detach())
        return value

    @instead(loop)
    def feed(step, x, y):
        if loop.call % 3 == 0:
            loop.seen.append(total.item())
            total.zero_()
        return step(x, y)


@case("sealed")
def reseeded_outside(loop):
    @instead(loop)
    def feed(step, x, y):
        torch.manual_seed(loop.call % 3)
        return step(x, y), torch.rand(2, device=loop.device)


@case("followed")
def reseeded_and_forked_inside(loop):
    @instead(loop)
    def loss(x, y):
        x = x + torch.randn_like(x) / 8
        with torch.random.fork_rng([0] if x.is_cuda else []):
            torch.manual_seed(loop.call)
            x = x + torch.randn_like(x) / 8
        return F.mse_loss(loop.net(x), y)


@case("followed")
def a_read_feeds_the_maths_and_a_branch(loop):
    @instead(loop)
    def loss(x, y):
        value = F.mse_loss(loop.net(x), y)
        return value / (1 + value.item()) if x[0, 0] > -1 else value * 2


@case("followed")
def a_mask_and_indices_from_numpy(loop):
    draws = np.random.default_rng(0)

    @instead(loop)
    def loss(x, y):
        errors = (loop.net(x) - y)[draws.permutation(4)]
        return errors[y > 0].square().sum() / 8


@case("followed")
def layers_are_dropped_at_random(loop):
    draws = np.random.default_rng(0)
    loop.loss = lambda x, y: F.mse_loss(
        loop.net(x) if draws.random() < 0.7 else loop.net[4](loop.net[0](x)), y
    )


@case("followed")
def an_exception_half_way(loop):
    @instead(loop)
    def loss(x, y):
        out = loop.net(x)
        if loop.call % 6 == 5:
            raise FloatingPointError
        return F.mse_loss(out, y)

    @instead(loop)
    def feed(step, x, y):
        try:
            return step(x, y)
        except FloatingPointError:
            return None


@case("followed")
def a_number_changes_its_type_and_sign(loop):
    @instead(loop)
    def loss(x, y):
        number = (0.0, -0.0, 2, 2.0)[min(loop.call // 5, 3)]
        loop.seen += [(x > 0).int() * number, 1 / (x.abs() * number)]
        return F.mse_loss(loop.net(x), y)


@case(None)
def gradients_are_retained_hooked_and_read(loop):
    @instead(loop)
    def step(x, y):
        loop.optimizer.zero_grad()
        hidden = loop.net[:3](x)
        hidden.retain_grad()
        out = loop.net[3:](hidden)
        out.register_hook(lambda grad: -grad / (1 + loop.call))
        F.mse_loss(out, y).backward()
        loop.seen += [hidden.grad, loop.net[4].bias.grad.tolist()]
        loop.optimizer.step()


@case("followed")
def a_hook_on_an_unused_result_is_not_called(loop):
    @instead(loop)
    def loss(x, y):
        out = loop.net(x)
        unused = out.exp()
        unused.register_hook(lambda grad: loop.seen.append(1))
        return F.mse_loss(out, y) / (1 + loop.call)


@case("followed")
def a_custom_function_with_a_ramp(loop):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * -loop.call / CALLS

    loop.loss = lambda x, y: F.mse_loss(loop.net[3:](Reverse.apply(loop.net[:3](x))), y)


@case("followed")
def a_custom_function_whose_apply_is_kept(loop):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.save_for_backward(value)
            return value.tanh() * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos() * loop.call / CALLS

    scale = Scale.apply
    loop.loss = lambda x, y: F.mse_loss(loop.net[3:](scale(loop.net[:3](x))), y)


@case("replayed")
def two_backward_passes_over_one_forward(loop):
    @instead(loop)
    def loss(x, y):
        out = loop.net(x)
        out.square().mean().backward(retain_graph=True)
        loop.seen.append(loop.net[0].weight.grad.clone())
        return F.mse_loss(out, y)


@case("sealed")
def a_gradient_penalty(loop):
    @instead(loop)
    def loss(x, y):
        out = loop.net(x := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return F.mse_loss(out, y) + slope.square().mean() / 100


@case(None)
def activation_checkpointing(loop):
    loop.loss = lambda x, y: F.mse_loss(checkpoint(loop.net, x, use_reentrant=False), y)


@case("followed")
def an_input_that_needs_its_gradient(loop):
    @instead(loop)
    def feed(step, x, y):
        return step(x := x.clone().requires_grad_(), y), x.grad


@case(None)
def arguments_that_overlap_and_are_written_to(loop):
    @instead(loop)
    def loss(x, y):
        x[:, 0] = 0
        return F.mse_loss(loop.net(x), y)

    loop.feed = lambda step, x, y: (step(x, x[:, :2] if loop.call > 8 else y), x)


@case("sealed")
def one_buffer_is_refilled_and_a_target_is_expanded(loop):
    buffer = torch.zeros(4, 6, device=loop.device)
    loop.feed = lambda step, x, y: step(buffer.copy_(x), y[:1].expand(4, 2) if loop.call < 9 else y)


@case("sealed")
def two_shapes(loop):
    loop.feed = lambda step, x, y: step(x[: 3 + loop.call % 2], y[: 3 + loop.call % 2])


@case("followed")
def a_batch_that_is_a_plain_object(loop):
    class Batch:
        def __init__(self, x):
            self.x = x

    loop.loss = lambda batch, y: F.mse_loss(loop.net(batch.x), y)
    loop.feed = lambda step, x, y: step(Batch(x), y)


@case("followed")
def uneven_accumulation(loop):
    @instead(loop)
    def step(x, y):
        loop.loss(x, y).backward()
        if loop.call % 5 in (1, 4):
            loop.optimizer.step()
            loop.optimizer.zero_grad()


@case("followed")
def a_cache_that_goes_by_a_weights_version(loop):
    weight, cache = loop.net[0].weight, {}

    @instead(loop)
    def loss(x, y):
        if weight._version not in cache:
            cache.clear()
            cache[weight._version] = weight.detach().mean(0)
        return F.mse_loss(loop.net(x + cache[weight._version]), y)


@case(None)
def a_weight_used_twice_under_autocast_with_a_read_between(loop):
    @instead(loop)
    def loss(x, y):
        with torch.autocast(loop.device, torch.bfloat16):
            first = loop.net[0](x)
            loop.seen.append(x.sum().item())
            hidden = first + loop.net[0](x.flip(0))
        return F.mse_loss(loop.net[1:](hidden.float()), y)


@case("followed")
def hooks_that_schedule_and_clear(loop):
    optimizer = loop.optimizer
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def warm_up(*_):
        loop.seen.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] *= 1.5 if loop.call % 3 else 0.5

    optimizer.register_step_pre_hook(warm_up)
    optimizer.register_step_post_hook(lambda *_: (schedule.step(), optimizer.zero_grad()))

    @instead(loop)
    def step(x, y):
        loop.loss(x, y).backward()
        optimizer.step()


@case("replayed")
def a_hook_that_only_clears_and_one_that_removes_itself(loop):
    loop.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    once = loop.optimizer.register_step_pre_hook(lambda *_: once.remove())

    @instead(loop)
    def step(x, y):
        loop.loss(x, y).backward()
        loop.optimizer.step()


@case("followed")
def a_wrapper_of_step_that_sets_the_rate(loop):
    update = loop.optimizer.step

    def scheduled():
        loop.optimizer.param_groups[0]["lr"] = 0.1 / (1 + loop.call)
        update()
        loop.seen.append(loop.optimizer.param_groups[0]["lr"])

    loop.optimizer.step = scheduled


@case("followed")
def a_scheduled_optimizer_with_an_idle_weight_on_another_device(loop):
    idle = nn.Parameter(torch.ones(3, device="meta" if loop.device == "cpu" else "cpu"))
    loop.optimizer = optim.SGD([*loop.net.parameters(), idle], 0.05, momentum=0.5)

    @instead(loop)
    def halfway():
        loop.optimizer.param_groups[0]["lr"] = 0.005


@case("sealed")
def an_optimizer_on_another_device_that_is_only_within_reach(loop):
    idle = nn.Parameter(torch.ones(3, device="meta" if loop.device == "cpu" else "cpu"))
    loop.others, usual = [optim.SGD([idle], 0.05)], loop.step

    @instead(loop)
    def step(x, y):
        return usual(x, y) * len(loop.others)


def weighted_by(loop, make, weight_of):
    """The step is given `make(x, y)`, which has the attribute `_weight` from halfway on."""
    usual = loop.step

    @instead(loop)
    def step(batch):
        return usual(*weight_of(batch, getattr(batch, "_weight", 1.0)))

    @instead(loop)
    def feed(step, x, y):
        batch = make(x, y)
        if loop.call >= HALFWAY:
            batch._weight = 3.0
        return step(batch)


@case("sealed")
def an_attribute_on_a_dict_that_is_an_argument(loop):
    class Batch(dict):
        pass

    weighted_by(loop, lambda x, y: Batch(x=x, y=y), lambda batch, weight: (batch["x"], batch["y"] * weight))


@case("followed")
def a_private_attribute_on_a_tensor_that_is_an_argument(loop):
    weighted_by(loop, lambda x, y: x.clone(), lambda x, weight: (x, x[:, :2] * weight))


@case("followed")
def attributes_on_results(loop):
    class Result(dict):
        pass

    @instead(loop)
    def step(x, y):
        loop.optimizer.zero_grad()
        (loss := loop.loss(x, y)).backward()
        loop.optimizer.step()
        result = Result(loss=loss)
        result.rows, loss.columns = len(x), x.shape[1]
        return result

    @instead(loop)
    def feed(step, x, y):
        result = step(x, y)
        return result["loss"].detach() * result.rows + result["loss"].columns


@case("replayed")
def an_optimizers_step_is_wrapped_late(loop):
    @instead(loop)
    def halfway():
        usual = loop.optimizer.step
        loop.optimizer.step = lambda: (nn.utils.clip_grad_value_(loop.net.parameters(), 1e-3), usual())


@case(None)
def a_new_generator_on_each_call(loop):
    usual = loop.loss

    @instead(loop)
    def loss(x, y):
        return usual(x + torch.randn(x.shape, generator=torch.Generator(x.device), device=x.device), y)


def counts_of(stats):
    return {"sealed": stats.sealed, "followed": stats.followed, "replayed": stats.sealed + stats.followed}


@pytest.mark.parametrize(("setup", "way"), CASES)
def test_a_loop_equals_plain_pytorch(setup, way, device):
    earlier = {}

    def script(wrap):
        setup(loop := Loop(device))
        step, results = wrap(lambda *batch: loop.step(*batch)), []
        for loop.call, (x, y) in enumerate(batches(device, CALLS)):
            if loop.call == HALFWAY:
                loop.halfway()
            if loop.call == CALLS - LAST and hasattr(step, "stats"):
                earlier.update(counts_of(step.stats))
            results.append(loop.feed(step, x, y))
        gradients = [each.grad for each in loop.net.parameters()]
        return results, loop.seen, loop.net.state_dict(), gradients, torch.rand(2, device=device)

    stats = both_ways(script, device)
    assert stats.calls == CALLS
    assert way is None or counts_of(stats)[way] - earlier[way] >= LAST // 2, stats
