"""cgtop's update kernel against torch's own optimizers, in float64."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn, optim
from training_tools import assert_identical

from cgtop.core import graphed
from cgtop.core.kernels.launching import DeclaredKernel
from cgtop.core.kernels.slots import SOURCE, THREADS, WeightSlot, launches
from cgtop.core.kernels.update import Clipping, UpdateKernel

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
SIZES = [1, 3, 0, 255, 1023, 1024, 1025, 70_001, *range(2, 120)]  # more than two launches hold


def every(kind, **options):
    for values in itertools.product(*options.values()):
        given = dict(zip(options, values, strict=True))
        if not given.get("nesterov") or (given["momentum"] and not given["dampening"]):
            yield pytest.param(partial(kind, **given), id=f"{kind.__name__}{list(values)}")


COMMON = {"weight_decay": (0, 0.1), "maximize": (False, True)}
OPTIMIZERS = [
    *every(optim.SGD, momentum=(0, 0.9), dampening=(0, 0.3), nesterov=(False, True), **COMMON),
    *every(optim.Adam, amsgrad=(False, True), decoupled_weight_decay=(False, True), **COMMON),
    *every(optim.AdamW, betas=((0.0, 0.0), (0.5, 0.99999)), eps=(1e-3,), **COMMON),
]


def weights():
    torch.manual_seed(0)
    tensors = [torch.randn(size, device=CUDA) for size in SIZES]
    tensors += [torch.randn(5, 3, 7, 2, device=CUDA).to(memory_format=torch.channels_last)]
    tensors += [torch.randn(9, 4, device=CUDA).t(), torch.randn(40, device=CUDA)[1:]]
    return [nn.Parameter(each) for each in (*tensors, torch.randn((), device=CUDA))]


def two_groups(make, parameters):
    return make([{"params": parameters[:3], "lr": 0.03}, {"params": parameters[3:]}], lr=0.01)


def scalar(value):
    return torch.full((), value, dtype=torch.float32, device=CUDA)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_every_option_agrees_with_torch_through_scaling_clipping_and_a_skip(make):
    ours = weights()
    theirs = [nn.Parameter(each.detach().double()) for each in ours]
    optimizer, reference = two_groups(make, ours), two_groups(make, theirs)
    kernel, scale, norm = UpdateKernel(optimizer, CUDA), scalar(64), scalar(0)
    for step, most in enumerate([1e9, 1e9, 50, 50, 1e9, 50]):
        for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = torch.randn_like(one) if number != 4 or step % 2 == 0 else None
            other.grad = None if one.grad is None else one.grad.double()
        if (work := kernel.work()) is None:
            assert step == 0 and optimizer.defaults["dampening"]
            optimizer.step(), reference.step()
            continue
        for each in ours:
            each.grad is None or each.grad.mul_(64)
        if step == 3:
            ours[-2].grad[-1] = torch.inf
        found_inf = scalar(0)
        kernel.check(work, scale, found_inf, norm)
        lrs = [scalar(0.03), scalar(0.01)]
        kernel.apply(work, lrs, scale=scale, found_inf=found_inf, clipping=Clipping(norm, most))
        assert found_inf.item() == (step == 3)
        if step != 3:
            assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(theirs, most).item(), rel=1e-6)
            reference.step()
    close = partial(torch.testing.assert_close, rtol=2e-5, atol=2e-6, check_dtype=False, check_device=False)
    close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    # Where weight decay all but cancels the first gradient, Adam magnifies its rounding.
    gaps = torch.cat([(one - other).abs().flatten() for one, other in zip(ours, theirs, strict=True)])
    assert gaps.quantile(0.999) < 1e-6 and gaps.max() < 1e-3


@pytest.mark.parametrize(
    "make", list(every(optim.SGD, momentum=(0, 0.9), dampening=(0,), nesterov=(False, True), **COMMON))
)
def test_sgd_has_the_bits_of_torchs_default(make):
    ours, theirs = weights(), weights()
    optimizer, reference = two_groups(make, ours), two_groups(make, theirs)
    kernel = UpdateKernel(optimizer, CUDA)
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            one.grad = other.grad.clone()
        kernel.apply(kernel.work(), [scalar(0.03), scalar(0.01)])
        reference.step()
    assert_identical(ours, theirs)


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gradients_and_copies_have_the_bits_of_torchs_casts(dtype, skipped):
    def updated(narrow):
        parameters = weights()
        parameters[3].data[:6] = torch.tensor([torch.inf, torch.nan, 65520, 1e-7, 1 + 2**-8, 3.4e38])
        for each in parameters:
            each.grad = (torch.randn_like(each) * 1e-4).to(dtype).float()
        kernel = UpdateKernel(optim.AdamW(parameters), CUDA)
        (slots,) = kernel.work()
        if narrow:
            slots = [
                s._replace(grad=s.grad.to(dtype), copy=torch.full_like(s.weight, 7, dtype=dtype))
                for s in slots
            ]
        kernel.apply([slots], [scalar(0.1)], found_inf=scalar(skipped))
        return parameters, [each.copy for each in slots]

    (expected, _), (got, copies) = updated(False), updated(True)
    assert_identical(got, expected)
    assert_identical(copies, [each.to(dtype) for each in expected])
    slots = [WeightSlot(each, copy=torch.full_like(each, 7, dtype=dtype)) for each in expected]
    for _, blocks, packed in launches(slots):
        DeclaredKernel(SOURCE, "cast_weights", CUDA).launch(blocks, THREADS, packed, [], [])
    assert_identical([each.copy for each in slots], copies)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight: weight.half(),
        lambda weight: weight.cfloat(),
        lambda weight: weight[:, ::2],
    ],
    ids=["half", "complex", "gaps"],
)
def test_other_weights_are_left_to_torch(spoil):
    weight = nn.Parameter(spoil(torch.randn(4, 4, device=CUDA)))
    weight.grad = torch.ones_like(weight)
    optimizer = optim.Adam([weight])
    assert UpdateKernel(optimizer, CUDA).work() is None and not optimizer.state


def test_two_weights_in_one_memory_are_left_to_torch():
    memory = torch.randn(4, device=CUDA)
    twins = [nn.Parameter(memory), nn.Parameter(memory)]
    for each in twins:
        each.grad = torch.ones_like(each)
    assert UpdateKernel(optim.Adam(twins), CUDA).work() is None


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("reads", [False, True], ids=["sealed", "followed"])
def test_a_graphed_step_gets_the_kernel_unless_it_asks_for_torchs(fused, reads):
    def trained(wrap):
        torch.manual_seed(0)
        model, scaler = nn.Linear(8, 2).cuda(), torch.amp.GradScaler(init_scale=2.0**8)
        optimizer = optim.AdamW(model.parameters(), lr=2.0**-7, fused=fused)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.item() if reads else loss

        for number in range(30):
            step(torch.randn(16, 8, device=CUDA) * (1e30 if number in (0, 20) else 1))
        grads = [each.grad for each in model.parameters()]
        return step, (model.state_dict(), optimizer.state_dict()["state"], grads, scaler.get_scale())

    (_, expected), (step, got) = trained(lambda fn: fn), trained(graphed)
    assert (step.stats.followed if reads else step.stats.sealed) > 15
    torch.testing.assert_close(
        got, expected, rtol=0 if fused else 1e-4, atol=0 if fused else 1e-6, check_device=False
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(torch.randn(16, 8, device=CUDA))
        torch.cuda.synchronize()
    assert ("update_weights" in [each.name for each in profile.events()]) != bool(fused)
