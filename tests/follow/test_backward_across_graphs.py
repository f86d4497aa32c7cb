"""Steps whose reads cut one backward into several graphs. Their gradients are exact on the CPU."""

import pytest
import torch
from own_loops import both_ways
from torch import nn

from cgtop.core.follow.launching.bridge import Launch

CALLS, LATE = 14, 8


def two_results_share_their_history(a, b, x, late):
    (earlier := b(x).tanh()).sum().item()
    first = a(x).tanh()
    (second := first * earlier).sum().item()
    return first * second


def three_results_share_a_weight(a, b, x, late):
    (earlier := b(x).tanh()).sum().item()
    first, second, third = a(x).tanh(), a(earlier), a(x * 2)
    second.sum().item()
    return a(first * second * third)


def the_wider_result_goes_unused(a, b, x, late):
    (earlier := b(x).tanh()).sum().item()
    first = a(x).tanh()
    (second := first * earlier).sum().item()
    return first if late else first * second


def an_unused_weight_gets_a_hook(a, b, x, late):
    used, unused = a(x).tanh(), b(x).tanh()
    if late:
        b.weight.register_hook(lambda grad: grad * 2)
    unused.sum().item()
    return used


def a_rare_branch_uses_a_weight_again(a, b, x, late):
    (hidden := a(a(a(x).tanh()).tanh()).tanh()).sum().item()
    return a(hidden) if late else b(hidden)


def a_rare_branch_uses_what_one_call_used_twice(a, b, x, late):
    (earlier := b(x).tanh()).sum().item()
    (hidden := nn.functional.normalize(earlier)).sum().item()
    return hidden * earlier if late else a(hidden)


@pytest.mark.parametrize(
    "forward",
    [
        a_rare_branch_uses_a_weight_again,
        a_rare_branch_uses_what_one_call_used_twice,
        two_results_share_their_history,
        three_results_share_a_weight,
        the_wider_result_goes_unused,
        an_unused_weight_gets_a_hook,
    ],
)
def test_gradients_equal_plain_pytorchs(forward, device):
    def script(wrap):
        torch.manual_seed(0)
        layers, gradients = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]).to(device), []
        step = wrap(lambda x, late: forward(*layers, x, late).sin().mean().backward())
        for call in range(CALLS):
            layers.zero_grad()
            if call == LATE + 2:
                layers[1].bias.register_hook(lambda grad: grad * 2)
            step(torch.randn(5, 8).to(device), call == LATE)
            gradients.append([each.grad for each in layers.parameters()])
        return gradients

    assert both_ways(script, device, warmup=1).followed >= 4


@pytest.mark.parametrize("when", ["always", "late"])
@pytest.mark.parametrize("before", [True, False])
def test_data_that_is_replaced_before_backward_counts_as_it_does_for_autograd(
    device, monkeypatch, when, before
):
    """`linear` saves a view of its weight, which keeps the old memory, and `*` saves the weight itself."""
    launches, attach = [], Launch.attach
    monkeypatch.setattr(Launch, "attach", lambda *args: (launches.append(None), attach(*args)))

    def script(wrap):
        torch.manual_seed(0)
        layers, seen = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device), []
        weights = [layers[2].weight, nn.Parameter(torch.randn(8).to(device))]

        @wrap
        def step(x, swaps):
            old = [each.data for each in weights]
            for each in weights if swaps and before else ():
                each.data = each.data.sign()
            seen.append((loss := (layers(x) * weights[1]).sin().mean()).item())
            for each, data in zip(weights, old, strict=True) if swaps else ():
                each.data = data if before else data * 0.5
            loss.backward()
            seen.extend(each.clone() for each in (*old, layers[0].weight.grad, weights[1].grad))

        for call in range(CALLS):
            step(torch.randn(5, 8).to(device), when == "always" or call == LATE)
        return seen

    both_ways(script, device, warmup=1)
    assert len(launches) >= CALLS // 2


@pytest.mark.parametrize("which", [0, 2])
def test_a_late_retained_gradient_is_the_one_after_the_hooks(device, which):
    def script(wrap):
        torch.manual_seed(0)
        layer, seen = nn.Linear(8, 8).to(device), []

        @wrap
        def step(x, late):
            results = [hidden := layer(x).tanh(), hidden.sin(), hidden.cos()]
            results[1].sum().item()
            if late:
                results[which].retain_grad()
                results[which].register_hook(lambda grad: grad * 2)
            (results[1] * results[2]).mean().backward()
            seen.append(results[which].grad if late else layer.weight.grad.clone())

        for call in range(CALLS):
            step(torch.randn(5, 8).to(device), call == LATE)
        return seen

    assert both_ways(script, device, warmup=1).followed >= 4


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_the_weights_hooks_run_in_autograds_order(device, register):
    def script(wrap):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)]).to(
            device
        )
        order = []
        for number, weight in enumerate(layers.parameters()):
            getattr(weight, register)(lambda _, number=number: order.append(number))

        @wrap
        def step(x):
            (hidden := layers[2](layers[1](layers[0](x)))).sum().item()
            layers[0](layers[3](layers[3](hidden).tanh())).sin().mean().backward()

        for _ in range(CALLS):
            step(torch.randn(5, 8).to(device))
        return order

    assert both_ways(script, device, warmup=1).followed >= 4
