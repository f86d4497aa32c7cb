"""What a follower does to save the host's time, and what it does when its own work fails."""

import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from in_process_script import plainly, under_cgtop
from own_loops import assert_same, batches, both_ways, network, update
from torch import nn

from cgtop.core import graphed
from cgtop.core.follow import follower, misses, stretch_runner
from cgtop.core.follow.calls import looping, recorder, stretch, uploads
from cgtop.core.follow.followed_step import FollowedStep
from cgtop.core.follow.launching import backward, direct, early_reads, plans, segment, updates
from cgtop.core.purity.sealing import Watcher

STEPS, LATE = 18, 12
SCRIPT = """
import torch
from own_loops import batches, network
model, seen = network("{device}"), []
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for index, (x, y) in enumerate(batches("{device}", 18)):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), y)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    if index == 17:
        {spoils}
    seen.append(loss.item())
"""


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def hook_the_node(model, seen):
    node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    node.register_hook(lambda *_: seen.append(0.0))
    model.kept_node = node


def free_a_gradient(model, seen):
    model[0].weight.grad.untyped_storage().resize_(0)
    model[0].weight.grad = None


CHANGES = {
    "nothing": lambda model, seen: None,
    "a hook": lambda model, seen: model[0].weight.register_hook(lambda grad: grad * 2),
    "a hook after the sum": lambda model, seen: model[0].bias.register_post_accumulate_grad_hook(
        lambda bias: seen.append(bias.grad.clone())
    ),
    "a hook on the node": hook_the_node,
    "a kept gradient": lambda model, seen: seen.append(model[0].weight.grad),
    "a kept view of one": lambda model, seen: seen.append(model[0].weight.grad[0]),
    "one gradient for two": lambda model, seen: setattr(
        model[0].bias, "grad", model[0].weight.grad.view(-1)[:8]
    ),
    "one gradient's memory freed": free_a_gradient,
    "one gradient dropped": lambda model, seen: setattr(model[3].bias, "grad", None),
}


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_backward_without_autograd_does_all_that_autograd_would(device, monkeypatch, change, reads_first):
    directs = counting(monkeypatch, direct.DirectBackward, "run")

    def script(wrap):
        model, seen = network(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(x, y, updates):
            loss = F.mse_loss(model(x), y)
            seen.append(loss.item() if reads_first else 0.0)
            loss.backward()
            if len(seen) == STEPS - 2:
                with pytest.raises(RuntimeError, match="a second time"):
                    loss.backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()

        for index, batch in enumerate(batches(device, STEPS)):
            step(*batch, index % 2 == 1)
            if index == LATE:
                CHANGES[change](model, seen)
        return seen, model.state_dict()

    both_ways(script, device, warmup=1)
    assert len(directs) >= 3


def test_a_sealed_step_whose_gradient_is_freed_is_followed(device):
    def script(wrap):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        step = wrap(lambda x, y: update(model, optimizer, x, y))
        for index, batch in enumerate(batches(device, STEPS)):
            step(*batch)
            if index == LATE - 4:
                model[0].weight.grad.untyped_storage().resize_(0)
        return model.state_dict()

    stats = both_ways(script, device)
    assert stats.sealed and stats.followed


def test_a_gradient_that_is_the_seed_itself_can_be_changed_in_place(device):
    def script(wrap):
        model, offset, seen = network(device), torch.zeros((), device=device, requires_grad=True), []
        model[0].weight.register_hook(lambda grad: None)

        @wrap
        def step(x, y):
            offset.grad = None
            (F.mse_loss(model(x), y) + offset.view(())).backward()
            seen.append(offset.grad.mul_(3).item())

        for batch in batches(device, STEPS):
            step(*batch)
        return seen, model[0].weight.grad

    assert both_ways(script, device, warmup=1).followed >= STEPS // 2


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_result_is_printed_with_the_name_of_its_op(device, reads_first):
    def script(wrap):
        model, seen = network(device), []

        @wrap
        def step(x, y):
            model.zero_grad()
            loss = F.mse_loss(out := model(x).tanh(), y)
            seen.append(repr(loss) if reads_first else "")
            loss.backward()
            seen.append(f"{[loss]} {out}")

        for batch in batches(device, STEPS):
            step(*batch)
        return seen, step

    (actual, step), (expected, _) = script(graphed), script(lambda step: step)
    assert [re.findall("grad_fn=<.*?>", each) for each in actual[-2:]] == [
        ["grad_fn=<MseLossBackward0>"] * reads_first,
        ["grad_fn=<MseLossBackward0>", "grad_fn=<TanhBackward0>"],
    ]
    assert step.stats.followed > STEPS // 2 and (actual == expected or device != "cpu")


def test_pending_calls_keep_the_default_dtype_that_they_were_made_under():
    def script(wrap):
        model, seen = network("cpu"), []

        @wrap
        def step(x, y):
            thirds = torch.ones(3) / 3 + F.mse_loss(model(x), y)
            torch.set_default_dtype(torch.float64) if len(seen) == LATE else None
            seen.append([thirds.detach(), torch.ones(3) / 3])
            torch.set_default_dtype(torch.float32) if len(seen) == LATE + 1 else None

        for batch in batches("cpu", STEPS):
            step(*batch)
        return seen

    assert both_ways(script, "cpu", warmup=1).followed > STEPS // 2


def test_a_result_that_is_only_held_weakly_does_not_come_back():
    def script(wrap):
        model, references, seen = network("cpu"), [], []

        @wrap
        def step(x, y):
            seen.append(sum(each() is not None for each in references))
            references.append(weakref.ref(hidden := model(x)))
            loss = F.mse_loss(hidden, y).detach()
            del hidden
            seen.append(loss.item())

        for batch in batches("cpu", STEPS):
            step(*batch)
        return seen

    assert both_ways(script, "cpu", warmup=1).followed >= STEPS // 2


def test_a_few_calls_between_two_reads_run_at_once(device, monkeypatch):
    monkeypatch.setattr(stretch_runner, "LONELY_OPS_ON_TAPE", stretch_runner.LONELY_OPS)
    late = counting(monkeypatch, stretch.Stretch, "run_eagerly")

    def script(wrap):
        model, seen = network(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(x, y):
            seen.append(update(model, optimizer, x, y).item())
            seen.append(torch.rand_like(y).mul_(len(seen)).tolist())

        for batch in batches(device, 2 * STEPS):
            step(*batch)
        return seen

    assert both_ways(script, device, warmup=1).followed >= STEPS
    assert 0 < len(late) < STEPS // 2


@pytest.mark.parametrize("spoils", ["", "loss.data.mul_(2)", "loss.detach().mul_(2)"])
def test_a_scripts_read_after_its_update_takes_the_early_copy(device, monkeypatch, tmp_path, spoils):
    early, on_host, init = [], early_reads.EarlyReads.on_host, updates.Updates.__init__

    def noted(self, tensor):
        early.append((copy := on_host(self, tensor)) is not tensor)
        return copy

    def as_on_a_gpu(self, store):
        init(self, store)
        self.as_graphs, self.run = True, lambda optimizer, attempt: attempt() or ()

    monkeypatch.setattr(early_reads.EarlyReads, "on_host", noted)
    if device == "cpu":
        monkeypatch.setattr(updates.Updates, "__init__", as_on_a_gpu)
    (path := tmp_path / "train.py").write_text(SCRIPT.format(device=device, spoils=spoils or "pass"))
    assert_same(under_cgtop(path).scope["seen"], plainly(path)["seen"], device)
    assert early[-4:] == [True, True, True, not spoils]


def test_a_module_that_splits_its_graph_is_never_watched(monkeypatch):
    watched = counting(monkeypatch, Watcher, "__call__")

    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*network("cpu"), *[nn.Tanh()] * 4)

        def forward(self, x):
            return self.body(x) * (x.abs().sum().item() > 0)

    def script(wrap):
        model = Reading()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        step = wrap(lambda x, y: update(model, optimizer, x, y))
        return [step(*batch) for batch in batches("cpu", 34)]

    both_ways(script, "cpu")
    modules = {type(getattr(call[0]._fn, "__self__", None)) for call in watched}
    assert nn.Sequential in modules and Reading not in modules


@pytest.mark.parametrize("limit", ["LONG", "HEAVY"])
@pytest.mark.parametrize("by_module", [True, False])
def test_a_long_evaluation_is_cut_into_equal_stretches(device, monkeypatch, limit, by_module):
    monkeypatch.setattr(looping, limit, {"LONG": 20, "HEAVY": 400}[limit])
    model, place = network(device, dropout=0.0), torch.empty(0, device=device).device
    data = batches(device, 60)
    step = FollowedStep(place, None, [model] if by_module else [])

    @torch.no_grad()
    def evaluate():
        total = 0
        for x, y in data:
            total = total + F.mse_loss(model(x), y)
        return total

    assert_same(step(evaluate), evaluate(), device)
    assert step.replayed and step.follower.recorded < 120


def test_one_long_call_records_only_so_much(monkeypatch):
    monkeypatch.setattr(misses, "MOST_NEW", 40)
    x, mode = torch.ones(3), follower.Follower(torch.device("cpu"))

    def run():
        total = x
        for _ in range(200):
            total = (total + x).sqrt()
        return total

    with mode:
        result = run()
    assert mode.recorded == 40
    assert torch.equal(result, run())


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (recorder, "_sources"),
        (recorder, "_note_results"),
        (recorder, "test_for"),
        (plans.Plan, "__init__"),
        (plans.Plan, "ready"),
        (plans.Plan, "_make_room"),
        (segment, "Delivery"),
        (segment, "SegmentHistory"),
        (backward, "_each_its_own"),
        (direct, "_ends_every_history"),
        (segment.Delivery, "prepare_spent"),
    ],
)
def test_a_fault_in_the_followers_planning_does_not_reach_the_step(monkeypatch, owner, name):
    faults = []
    monkeypatch.setattr(owner, name, lambda *_, **__: (faults.append(name), 1 / 0))

    def script(wrap):
        model, seen = network("cpu"), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        step = wrap(lambda x, y: seen.append(update(model, optimizer, x, y).item()))
        for batch in batches("cpu", 10):
            step(*batch)
        return seen, model.state_dict()

    both_ways(script, "cpu", warmup=1)
    assert faults


@pytest.mark.gpu
def test_an_upload_does_not_wait_and_takes_the_values_of_that_moment(monkeypatch):
    with follower.Follower(torch.device("cuda", 0)):  # making the pinned buffers may wait
        for _ in range(uploads.SLOTS):
            torch.cuda._sleep(40_000_000)
            torch.zeros(5, 3).cuda()
    staged = counting(monkeypatch, uploads.Uploads, "_free_slot")
    host, copies, side = torch.zeros(5, 3), [], torch.cuda.Stream()
    torch.cuda.synchronize()
    with follower.Follower(torch.device("cuda", 0)):
        torch.cuda._sleep(400_000_000)
        for _ in range(uploads.SLOTS):
            copies.append(host.add_(1).to("cuda"))
        assert len(staged) == uploads.SLOTS and not torch.cuda.default_stream().query()
        with torch.cuda.stream(side):  # which a plain upload allows with no `wait_stream`
            last = copies[-1].sum().item()
        torch.cuda._sleep(40_000_000)
        copies += [host.add_(1).cuda() for _ in range(3)]
    assert last == 15 * uploads.SLOTS
    assert [each.unique().tolist() for each in copies] == [[n] for n in range(1, uploads.SLOTS + 4)]


class Marked(torch.Tensor):
    pass


def pending(tensor):
    """Too many calls to run at once."""
    return (tensor * 2 + 1).sin().cos()


def as_a_gradient(tensor, rare):
    holder, gradient = tensor.clone().requires_grad_(), pending(tensor)
    holder.grad = gradient if rare else None
    gradient.sum().item()
    return gradient


def given_memory(tensor, rare):
    empty = pending(tensor.new_empty(0))
    return empty.set_(tensor) if rare else empty


def made_a_subclass(tensor, rare):
    result = pending(tensor)
    return torch.Tensor._make_subclass(Marked, result).as_subclass(torch.Tensor) if rare else result


def read_by(wake):
    def use(tensor, rare):
        tensor.copy_(pending(tensor))
        return torch.tensor(wake(tensor.tolist) if rare else tensor.tolist())

    return use


def in_a_pool(read):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result()


def in_a_new_thread(read):
    seen = []
    (thread := threading.Thread(target=lambda: seen.append(read()))).start()
    thread.join()
    return seen[0]


@pytest.mark.parametrize(
    "use",
    [as_a_gradient, given_memory, made_a_subclass, read_by(in_a_new_thread), read_by(in_a_pool)],
)
def test_what_no_mode_sees_gets_a_plain_tensor_on_a_rare_branch(use):
    def script(wrap):
        model, seen = network("cpu"), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(x, y):
            update(model, optimizer, x, y)
            seen.append(use(y, len(seen) >= LATE))

        for batch in batches("cpu", STEPS):
            step(*batch)
        assert {type(each) for each in seen} == {torch.Tensor}
        return seen

    assert both_ways(script, "cpu", warmup=1).followed >= STEPS // 2


@pytest.mark.gpu
def test_an_upload_is_right_for_a_read_on_another_stream_and_under_vmap():
    host, side = torch.tensor(1.0), torch.cuda.Stream()
    with follower.Follower(torch.device("cuda", 0)):
        for _ in range(2):  # making a pinned buffer may wait
            torch.cuda.synchronize()
            torch.cuda._sleep(200_000_000)
            copy = host.add_(1).cuda()
        mapped = torch.vmap(lambda row: row.cuda())(torch.eye(3))
        torch.cuda._sleep(200_000_000)
        copy = host.add_(1).cuda()
        with torch.cuda.stream(side):
            assert copy.item() == 4
    assert mapped.tolist() == torch.eye(3).tolist()


def test_the_learning_rate_keeps_its_value_under_a_narrow_default_dtype(device):
    def script(wrap):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        step = wrap(lambda x, y: update(model, optimizer, x, y))
        data = list(batches(device, STEPS))
        torch.set_default_dtype(torch.bfloat16)
        try:
            for batch in data:
                step(*batch)
        finally:
            torch.set_default_dtype(torch.float32)
        return model.state_dict()

    both_ways(script, device)
