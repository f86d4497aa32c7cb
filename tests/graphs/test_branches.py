"""A graph with branches gives the bits of eager code, in whatever order its edges allow."""

import random

import pytest
import torch
import torch.nn.functional as F
from hostile_order import in_hostile_order
from torch import nn
from training_tools import assert_identical

from cgtop.core import graphed
from cgtop.core.graphs.backend import backend_for
from cgtop.core.graphs.branching import lanes, plan, spreading
from cgtop.core.graphs.branching.wiring import Wiring
from cgtop.core.graphs.conditional import cond
from cgtop.core.graphs.driver import checked, cu

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


@torch.library.custom_op("cgtop_tests::add_to_all", mutates_args=())
def add_to_all(x: torch.Tensor) -> torch.Tensor:
    """It writes where it says it only reads."""
    return x.add_(0.25).clone()


def by_triton(a, b):
    from triton_kernels import add_scaled

    return add_scaled(a, a, b, 0.5)


def on_another_stream(a, b):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        a.add_(b, alpha=0.1)
    main.wait_stream(side)
    return a


def freed_by_hand(a, b):
    spare = a * 2
    results = spare.sin(), spare.cos(), spare.tanh()
    spare.untyped_storage().resize_(0)
    return (b + 1).sin() + sum(results)


def resized(a, b):
    grown = a[0].sin()
    return grown.resize_(a.shape).copy_(b) + a


PLAIN = [
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.sin() + b,
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.copy_(b.cos()),
    lambda a, b: a - a.mean(0),
    lambda a, b: F.dropout(a, 0.1),
    lambda a, b: (a[:3].neg_(), b.clone())[1],
    lambda a, b: torch.cos(a.t().contiguous(), out=torch.empty_like(b)),
    lambda a, b: F.batch_norm(a.sin(), b[0], b[1], training=True),
    lambda a, b: torch._foreach_mul_([a, b.clone()], 0.9) and a,
]
UNUSUAL = {
    "plain": PLAIN[0],
    "unknown op": lambda a, b: a.sort().values,
    "custom op": lambda a, b: add_to_all(a),
    "triton": by_triton,
    "dlpack": lambda a, b: torch.from_dlpack(torch.utils.dlpack.to_dlpack(a)).mul_(0.5).clone(),
    "stream": on_another_stream,
    "freed": freed_by_hand,
    "resized": resized,
    "empty out": lambda a, b: torch.add(a, b, out=a.new_empty(0)),
    "cond": lambda a, b: cond(a[0, 0] > 0, lambda: b.sin(), lambda: a.neg_() + 1),
}


def program(seed, unusual, state):
    choose, values = random.Random(seed), list(state)
    for _ in range(80):
        op = unusual if choose.random() < 0.08 else choose.choice(PLAIN)
        result = op(*choose.sample(values, 2))
        if isinstance(result, torch.Tensor) and all(result is not each for each in values):
            values.append(result)
        del result
        if len(values) > 10:
            del values[choose.randrange(len(values))]
    return torch.stack(values)


def eager_and_replayed(seed, unusual, branches=True, replays=3):
    backend = backend_for(CUDA, branches)
    state = [torch.randn(64, 64, device=CUDA) for _ in range(6)]
    copies = [each.clone() for each in state]
    torch.manual_seed(seed)
    with backend.on_own_stream():
        expected = [program(seed, unusual, copies) for _ in range(replays)]
    graph, result = backend.capture(lambda: program(seed, unusual, state))
    torch.manual_seed(seed)
    got = []
    for _ in range(replays):
        graph.replay()
        got.append(result.clone())
        torch.cuda.synchronize()
    return (got, state), (expected, copies), graph, backend


@pytest.mark.parametrize("name", UNUSUAL)
def test_random_programs_in_a_hostile_order(name, monkeypatch):
    for seed in range(8):
        with monkeypatch.context() as patch:
            patch.setattr(spreading, "HELD_BYTES", (0, 1 << 16, 1 << 30)[seed % 3])
            branched = in_hostile_order(patch, seed if seed % 2 else None)
            got, expected, _, backend = eager_and_replayed(seed, UNUSUAL[name])
        assert_identical(got, expected)
        assert branched == [True] or name in ("freed", "resized")
        backend.release()


@pytest.mark.parametrize("fault", ["reuse", "hazards"])
def test_the_hostile_order_shows_a_missing_edge(fault, monkeypatch):
    if fault == "reuse":
        monkeypatch.setattr(lanes.Lanes, "may_reuse", lambda self, memory: True)
    else:
        monkeypatch.setattr(spreading, "hazards", lambda reads, writes: lanes.hazards([*reads, *writes], []))
    in_hostile_order(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(8):
            assert_identical(*eager_and_replayed(seed, PLAIN[0])[:2])


def test_auto_times_both_and_keeps_the_faster():
    got, expected, graph, _backend = eager_and_replayed(0, PLAIN[0], "auto", replays=20)
    assert_identical(got, expected)
    chain, branches = graph.race.milliseconds
    assert Wiring(graph.native.raw_cuda_graph()).is_chain == (chain < branches)


@pytest.mark.parametrize(
    ("branches", "room", "chain"), [(False, True, True), ("auto", False, True), (True, False, False)]
)
def test_the_setting_and_the_free_memory_decide(branches, room, chain, monkeypatch):
    monkeypatch.setattr(plan, "has_room", lambda device: room)
    got, expected, graph, _backend = eager_and_replayed(0, PLAIN[0], branches)
    assert_identical(got, expected)
    assert graph.race is None and Wiring(graph.native.raw_cuda_graph()).is_chain == chain


@pytest.mark.parametrize(
    ("call", "width"), [("cuMemsetD8Async", 1), ("cuMemsetD16Async", 2), ("cuMemsetD32Async", 4)]
)
def test_a_memset_that_has_become_a_kernel_fills_the_same_bytes(call, width):
    def fill(rows):
        for row, (start, count) in zip(rows, [(0, 1), (0, 4096), (4, 5001), (16, 33)], strict=True):
            stream = torch.cuda.current_stream().cuda_stream
            checked(getattr(cu(), call)(row.data_ptr() + start, 0x04030201 % 256**width, count, stream))
        return rows + 1, rows + 2

    backend, (got, expected) = (
        backend_for(CUDA, True),
        torch.full((2, 4, 1 << 15), 9, dtype=torch.uint8, device=CUDA),
    )
    graph, _ = backend.capture(lambda: fill(got))
    graph.replay()
    fill(expected)
    assert torch.equal(got, expected) and not Wiring(graph.native.raw_cuda_graph()).fills()


def test_memory_is_still_reused():
    def long(x):
        for _ in range(200):
            x = x.sin() + x.cos()
        return x

    torch.cuda.reset_peak_memory_stats()
    backend, x = backend_for(CUDA, True), torch.randn(1 << 20, device=CUDA)
    graph, result = backend.capture(lambda: long(x))
    graph.replay()
    assert torch.equal(result, long(x)) and backend.memory < 60 * x.nbytes  # of 600


def trained(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Dropout(0.1), nn.Linear(64, 4)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2.0**-7, fused=True)

    @wrap
    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.detach()

    losses = [step(torch.randn(16, 32, device=CUDA)) for _ in range(20)]
    return step, (losses, model.state_dict(), [each.grad for each in model.parameters()])


def test_a_graphed_step_gets_branches(monkeypatch):
    branched = in_hostile_order(monkeypatch)
    step, got = trained(graphed)
    assert_identical(got, trained(lambda fn: fn)[1])
    assert step.stats.sealed > 12 and branched == [True]


def test_branches_that_do_not_fit_give_way_to_one_chain(monkeypatch):
    def no_memory(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(spreading.Spreader, "_hold", no_memory)
    step, got = trained(graphed)
    assert_identical(got, trained(lambda fn: fn)[1])
    assert step.stats.sealed > 12
