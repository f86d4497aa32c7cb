"""Later versions of torch, as far as this one can be made to act like them, and features that fail."""

import gc
import threading

import pytest
import torch
from configs import DEMOS
from later_torch import LaterTorch
from launched import Launched
from no_sync import no_sync
from torch import nn, optim
from training_tools import assert_identical, regression, small_net, train

from cgtop.core import cond
from cgtop.core.config.schema import Graph
from cgtop.core.graphs import trials
from cgtop.core.graphs.backend import backend_for
from cgtop.core.graphs.features import Feature

pytestmark = pytest.mark.gpu

FORCED = Graph(force=True)  # LaterTorch's wrappers run inside the step, and count as the user's Python


@pytest.fixture(autouse=True)
def untried():
    trials.failure_of.cache_clear()
    yield
    trials.failure_of.cache_clear()


@pytest.fixture(params=["2.12.1", "2.13.0", "2.14.1"])
def later(request, monkeypatch):
    if torch.__version__ >= "2.12":
        pytest.skip("this torch is a later one itself")
    return LaterTorch(request.param, monkeypatch)


class Then(nn.Sequential):
    def __init__(self, action, noisy=False):
        super().__init__(*small_net(noisy))
        self.action = action

    def forward(self, x):
        return self.action(super().forward(x))


def trained(make, **options):
    model = make()
    torch.manual_seed(3)
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    return train(model, optimizer, regression(), loss=nn.MSELoss(), steps=24, **options), model


def assert_trains_as_eager(make, **options):
    (record, model), (eager, twin) = trained(make, **options), trained(make, mode="eager")
    assert_identical(record.rows, eager.rows)
    assert_identical(model.state_dict(), twin.state_dict())
    return record


def assert_refused(record, feature):
    notes = [each for each in record.state.findings if each.code == "torch-limit"]
    assert notes and not record.sealed, record.state.findings
    for note in notes:
        assert (note.severity, note.place) == ("note", "")
        assert f"torch {torch.__version__} cannot replay {feature.value}" in note.message


def branching(out):
    return out * cond(out.detach().sum() > 0, lambda: out.new_ones(()), lambda: out.new_full((), 0.5))


def drawing_in_a_branch(out):
    return out + cond(out.detach().sum() > 0, lambda: torch.rand_like(out), lambda: torch.zeros_like(out))


@pytest.mark.parametrize("demo", ["linear", "gpt"])
def test_the_demos_replay(later, demo):
    run = Launched(DEMOS / f"{demo}.yaml", "steps=60", "graph.force=true")
    run.assert_sealed(0.9)
    assert run["loss"][-10:].mean() < run["loss"][:10].mean()


def test_dropout_and_cond_replay(later):
    record = assert_trains_as_eager(lambda: Then(branching, noisy=True), graph=FORCED)
    assert record.sealed and record.replayed >= 18


def test_a_capture_works_under_the_users_own_sync_debug_mode(later):
    x = torch.ones(4, device="cuda")
    backend = backend_for(x.device)
    trials.failure_of(Feature.CAPTURE, x.device)
    with no_sync():
        graph, kept = backend.capture(lambda: nn.functional.dropout(x, 0.5))
        assert torch.cuda.get_sync_debug_mode() == 2
    torch.manual_seed(0)
    graph.replay()
    torch.manual_seed(0)
    assert torch.equal(kept, nn.functional.dropout(x, 0.5))


def test_a_draw_in_a_branch_is_put_down_to_torchs_version(later):
    record = assert_trains_as_eager(lambda: Then(drawing_in_a_branch), graph=FORCED)
    assert_refused(record, Feature.RANDOM_IN_COND)


def test_a_broken_captures_pool_is_released_once(later):
    x = torch.ones(4, device="cuda")
    backend = backend_for(x.device)
    for _ in range(3):
        with pytest.raises(RuntimeError):
            backend.capture(lambda: (x + 1).sum().item())
    graph, doubled = backend.capture(lambda: x * 2)
    graph.replay()
    assert doubled.tolist() == [2] * 4
    backend.release()
    gc.collect()
    assert sorted(later.releases) == sorted(later.broken.values()) and len(later.releases) == 3


def reads(out):
    return out * (out.sum().item() > -1e9)


def reads_in_a_branch(out):
    return out * cond(
        out.detach().sum() > -1e9, lambda: out.new_full((), out.sum().item()), out.new_ones(()).clone
    )


@pytest.mark.parametrize("fault", [reads, reads_in_a_branch])
def test_a_failed_capture_names_the_users_line(fault, monkeypatch):
    monkeypatch.setattr("cgtop.core.stepping.op_log.OpLog._hinder", lambda *_: None)  # so it is captured
    record = assert_trains_as_eager(lambda: Then(fault, noisy=True), graph=Graph(force=True))
    lines = {line for *_, line in fault.__code__.co_lines()}
    codes = {each.code for each in record.state.findings if each.file == __file__ and each.line in lines}
    # The follower meets the same line, and its finding takes the place of the capture's.
    assert codes & {"hidden-sync", "host-read"} and not record.sealed


def test_another_thread_may_read_the_device_throughout():
    value, errors, done = torch.ones((), device="cuda"), [], threading.Event()

    def read():
        while not done.is_set():
            try:
                value.item()
            except RuntimeError as error:
                errors.append(error)

    (reader := threading.Thread(target=read)).start()
    try:
        record, _ = trained(small_net, script={10: ["recapture"]})
    finally:
        done.set()
        reader.join()
    assert record.replayed > 15 and not errors


def fails(*args, **kwargs):
    raise RuntimeError("not in this build")


def breaks_capture_begin(monkeypatch):
    begin = torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: fails(begin(*a, **k)))


def repeats_draws(monkeypatch):
    replay = torch.cuda.CUDAGraph.replay

    def forgetful(graph):
        state = torch.cuda.get_rng_state()
        replay(graph)
        torch.cuda.set_rng_state(state)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", forgetful)


def breaks_pools(monkeypatch):
    monkeypatch.setattr(torch.cuda, "use_mem_pool", fails)


@pytest.mark.parametrize(
    ("damage", "make", "feature"),
    [
        (breaks_capture_begin, small_net, Feature.CAPTURE),
        (repeats_draws, lambda: small_net(noisy=True), Feature.RANDOM),
        (breaks_pools, lambda: Then(branching), Feature.COND),
    ],
)
def test_what_fails_on_a_toy_is_switched_off_and_the_rest_is_not(damage, make, feature, monkeypatch):
    damage(monkeypatch)
    record = assert_trains_as_eager(make)
    assert_refused(record, feature)
    assert feature is not Feature.CAPTURE or not record.replayed
    assert assert_trains_as_eager(small_net).sealed == (feature is not Feature.CAPTURE)


@pytest.mark.parametrize("feature", Feature)
def test_a_toy_leaves_the_generator_as_it_was(feature):
    before = torch.cuda.get_rng_state()
    works = feature is not Feature.RANDOM_IN_COND or torch.__version__ < "2.12"
    assert trials.failure_of(feature, torch.device("cuda", 0)) == "" or not works
    assert torch.equal(torch.cuda.get_rng_state(), before)
