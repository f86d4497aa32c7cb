"""`cond` against a Python `if`."""

from contextlib import nullcontext

import pytest
import torch
from no_sync import no_sync

from cgtop.core import cond
from cgtop.core.graphs.backend import backend_for
from cgtop.core.graphs.conditional import CondError, rehearsing


def python_if(pred, true_fn, false_fn=lambda: None):
    return true_fn() if pred else false_fn()


def program(branch, flags, state, weight):
    def inner():
        state[0].add_(1)
        return branch(flags[1], lambda: {"v": state @ weight}, lambda: {"v": state})

    def outer_else():
        state[1].sub_(2)
        return {"v": -state}

    result = branch(flags[0], inner, outer_else)["v"] + 0
    branch(flags[2] * 0.5, lambda: [state.mul_(0.5), None][1])
    return result


def test_nested_branches_match_a_python_if_without_a_sync(device):
    torch.manual_seed(0)
    all_flags = torch.rand(60, 3, device=device) < 0.5
    weight = torch.randint(4, (4, 4), device=device).float()
    plain = torch.ones(4, 4, device=device)
    expected = [program(python_if, flags, plain, weight) for flags in all_flags]

    state, flags = torch.ones(4, 4, device=device), all_flags[0].clone()
    backend = backend_for(state.device)
    with backend.on_own_stream(), rehearsing():
        results = [program(cond, flags, state, weight)]
    graph, result = backend.capture(lambda: program(cond, flags, state, weight))
    with no_sync() if device == "cuda" else nullcontext():
        for row in all_flags[1:]:
            flags.copy_(row)
            graph.replay()
            results.append(result.clone())
    torch.testing.assert_close(results, expected)
    assert torch.equal(state, plain)


def test_a_branch_may_change_its_own_predicate(device):
    flag, count = torch.tensor(True, device=device), torch.zeros(2, device=device)

    def first():
        flag.fill_(False)
        count[0].add_(1)

    def second():
        count[1].add_(1)

    cond(flag.clone(), lambda: None)
    backend = backend_for(flag.device)
    graph, _ = backend.capture(lambda: cond(flag, first, second))
    for _ in range(3):
        graph.replay()
    assert count.tolist() == [1, 2]


def test_warmup_runs_the_other_branch_without_effect(device):
    state, ran = torch.zeros(3, device=device), []

    def other():
        ran.append(True)
        state.add_(torch.rand(3, device=device))

    torch.manual_seed(0)
    expected = torch.rand(3, device=device)
    torch.manual_seed(0)
    with rehearsing():
        cond(state.sum() > 1, other)
    assert ran and not state.any()
    assert torch.equal(torch.rand(3, device=device), expected)


@pytest.mark.parametrize(
    ("branches", "cause"),
    [
        (lambda x: (lambda: x.detach(), lambda: x.detach()[:1]), "different things"),
        (lambda x: (lambda: x * 2, lambda: x * 3), "needs a gradient"),
    ],
)
def test_branches_that_cannot_be_captured_say_why(device, branches, cause):
    x, flag = torch.ones(2, device=device, requires_grad=True), torch.tensor(True, device=device)
    cond(flag, *branches(x))
    with pytest.raises(CondError, match=cause):
        backend_for(x.device).capture(lambda: cond(flag, *branches(x)))
    assert (x + 1).tolist() == [2, 2]
