"""Norms, time and memory by module, against what plain PyTorch gives."""

import gc
import os
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from no_sync import no_sync
from own_loops import state_of
from planting import nested_net, plant, small_gpt, token_batches, trained
from torch import nn
from training_tools import regression, train

from cgtop.core import graphed, watch
from cgtop.core.config.schema import Graph
from cgtop.core.control import profile as profiling
from cgtop.core.control.profile import TRIES, MarkedStep
from cgtop.core.layers.memory import count_memory
from cgtop.core.layers.memory_reports import MemoryReports
from cgtop.core.layers.norms import NormSample
from cgtop.core.layers.tree import ModuleTree
from cgtop.core.layers.trouble import StepRow
from cgtop.core.layers.watching import LayerWatch
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.frames import encode

MB = 1 << 20


def norms(model, of):
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    return [torch.cat([of(each.weight).flatten(), of(each.bias)]).norm().item() for each in layers]


@pytest.mark.parametrize("scale", [1, 1024])
def test_the_journal_has_each_layers_norms_at_the_sampled_steps(device, scale):
    model, expected = nested_net().to(device), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, scale, enabled=scale > 1)

    @graphed
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()

    with watch("norms"):
        for number, (x, y) in enumerate(regression(20), 1):
            step(x.to(device), y.to(device))
            expected[number] = norms(model, lambda each: each), norms(model, lambda each: each.grad)
    state = state_of("norms")
    assert state.layers.names == ("", "0", "1", "0", "1", "2", "3", "2", "3")
    assert state.layers.parameters == (0, 144, 0, 272, 0, 0, 272, 0, 34)
    assert {1, 4, 16, 20} <= {each.step for each in state.layer_samples} and step.stats.sealed > 10
    for sample in state.layer_samples:
        np.testing.assert_allclose(
            sample.figures[["weight", "gradient"]].tolist(), np.transpose(expected[sample.step]), 1e-5
        )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_engines_gradients_are_sampled_from_its_replays(device, precision):
    model, twin, expected = nested_net(), nested_net().to(device), {}
    model[1][2].p = twin[1][2].p = 0
    record = trained(model, regression(), device, precision, 24)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.01)
    for number, (x, y) in enumerate(regression() * 2, 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(x.to(device)), y.to(device)).backward()
        optimizer.step()
        expected[number] = norms(twin, lambda each: each.grad)
    samples = [each for each in record.of(ev.LayerSample) if each.step > 4]
    assert samples and ev.StepMode.EAGER not in record.modes[4:]
    for sample in samples:
        np.testing.assert_allclose(sample.figures["gradient"], expected[sample.step], 1e-2)


def test_a_step_that_drops_its_gradients_is_held_eager_once_the_page_is_open(device):
    model, kept = nested_net().to(device), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @graphed
    def step(x, y):
        nn.functional.mse_loss(model(x), y).backward()
        seen = torch.stack([model[3].weight.grad.norm(), model[3].bias.grad.norm()]).norm()
        optimizer.step()
        optimizer.zero_grad()
        return seen

    with watch("dropping") as run:
        for number, (x, y) in enumerate(regression(20), 1):
            kept[number] = step(x.to(device), y.to(device)).item()
            if number == 8:
                assert step.stats.eager == 3
                run.control.commands.append(Command("layers"))
    sample = next(each for each in state_of("dropping").layer_samples if each.gradient_samples)
    assert sample.figures["gradient"][-1] == pytest.approx(kept[sample.step], 1e-4) and step.stats.sealed > 10


def test_underflow_and_overflow_are_judged_at_the_loss_scale(device):
    model = nn.Sequential(*(nn.Linear(4, 1, bias=False) for _ in range(3))).to(device)
    gradients = [[1e-9, 1e-9, 1e-3, 0], [32, 1, 1, 1], [torch.inf, 1, 1, 1]]
    sample = NormSample(ModuleTree([model]))
    sample.measure_gradients(
        zip(model.parameters(), torch.tensor(gradients, device=device), strict=True), 1024
    )
    figures = sample.figures(StepRow(1, True, 1024, False))
    np.testing.assert_allclose(figures["underflow"], [2 / 3, 0, np.nan], 1e-3)
    assert figures["overflows"].tolist() == [0, 0, 1]
    assert figures["peak"][1] == pytest.approx(32 * 1024 / 65504, 1e-3)


def test_only_the_layer_whose_gradient_overflows_is_counted(device):
    record = trained(plant(nested_net(), "1.3", "gradient", 1e30), regression(), device, steps=80)
    counts = record.state.layer_samples[-1].figures["overflows"]
    assert counts[2] > 0 and not counts[[0, 1, 3]].any()


def test_a_profile_of_replays_gives_each_module_its_time(device):
    torch.manual_seed(0)
    width = 384 if device == "cpu" else 4096
    model = nn.Sequential(nn.Linear(8, width), nn.Sequential(nn.Linear(width, width)), nn.Linear(width, 2))
    data = [(torch.randn(width, 8), torch.randn(width, 2))]
    record = trained(model, data, device, "fp32", 24 if device == "cpu" else 200, script={7: ["profile"]})
    (profile,) = record.of(ev.Profiled)
    times = {each.path: each for each in profile.modules}
    marked = record.modes[7:].count(ev.StepMode.EAGER)
    assert profile.mode == "graph" and 1 <= marked <= (1 if device == "cpu" else TRIES), record.messages
    assert {"0", "1.0", "2"} <= times.keys() and profile.elsewhere > 0, record.messages
    assert max(times, key=lambda path: times[path].backward) == "1.0"
    assert max(times, key=lambda path: times[path].forward) == "1.0"


def profiled_run(device):
    return trained(
        nested_net(), regression(), device, "fp32", 40 if device == "cpu" else 300, script={7: ["profile"]}
    )


@pytest.mark.parametrize("empty", [1, TRIES])
def test_a_marked_step_with_no_kernels_is_traced_again_or_else_told(device, monkeypatch, empty):
    answers, usual = [True] * empty, MarkedStep.is_empty.fget
    monkeypatch.setattr(
        MarkedStep, "is_empty", property(lambda self: answers.pop() if answers else usual(self))
    )
    record = profiled_run(device)
    (profile,) = record.of(ev.Profiled)
    assert profile.top and not answers and bool(profile.modules) == (empty < TRIES)
    assert ("no time by module: the tracer gave no kernels" in record.messages) == (empty == TRIES)


def test_a_profile_with_no_kernels_is_taken_again(device, monkeypatch):
    answers, usual = [[]], torch.profiler.profile.events
    monkeypatch.setattr(
        torch.profiler.profile, "events", lambda self: answers.pop() if answers else usual(self)
    )
    (profile,) = profiled_run(device).of(ev.Profiled)
    assert profile.top and profile.modules and not answers


def test_a_profile_says_why_no_step_could_be_marked(device, monkeypatch):
    monkeypatch.setattr(profiling, "eager_step_fits", lambda device: False)
    record = profiled_run(device)
    assert (
        record.of(ev.Profiled)[0].top and "no time by module: an eager step would not fit" in record.messages
    )


def test_the_tracer_is_shut_down_only_after_the_last_trace(monkeypatch):
    heard, stop = [], torch.profiler.profile.stop
    monkeypatch.setenv("TEARDOWN_CUPTI", "as given")  # with 1, the tracer would wait for a CUDA call
    monkeypatch.setattr(
        torch.profiler.profile, "stop", lambda self: (heard.append(os.environ["TEARDOWN_CUPTI"]), stop(self))
    )
    profiled_run("cpu")
    assert heard == ["0", "as given"]


def test_a_healthy_run_leaves_the_layers_alone_until_something_is_due(monkeypatch):
    glances, usual = [], LayerWatch._do_what_is_due
    monkeypatch.setattr(
        LayerWatch, "_do_what_is_due", lambda self, done: (glances.append(done), usual(self, done))
    )
    slow = lambda *pair: (time.sleep(0.02), nn.functional.mse_loss(*pair))[1]  # noqa: E731
    start = time.monotonic()
    trained(nested_net(), regression(), "cpu", "fp32", 70, loss=slow)
    assert len([each for each in glances if each > 20]) <= 2 + 2 * (time.monotonic() - start)


def test_no_step_waits_for_the_drivers_part_of_the_memory_split():
    answered, published = threading.Event(), []
    reports, split = MemoryReports(published.append), ev.MemorySplit(1, {}, 2, 3)

    def tend():
        reports.tend(lambda: lambda: answered.wait(60) and split, time.monotonic(), in_background=True)

    tend()
    tend()
    assert not published
    answered.set()
    while reports.due < time.monotonic():
        tend()
    assert published == [split]


def test_memory_is_split_into_parts_that_add_up(device):
    model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 2))
    optimizer, weights = torch.optim.Adam(model.parameters()), 4 * (9 * 512 + 513 * 2)
    record = train(model, optimizer, regression(), loss=nn.MSELoss(), steps=12, device=device)
    split = record.state.memory
    assert split.parts["weights"] == weights and split.parts["graphs"] > 0
    assert 2 * weights <= split.parts["optimizer"] <= 2 * weights + 64
    assert sum(split.parts.values()) == pytest.approx(split.used, rel=0.05)


def test_running_out_of_memory_tells_the_split_and_what_to_lower(device):
    def loss(out, y):
        return out.new_empty(1 << 50).sum()

    record = trained(nested_net(), regression(), device, loss=loss, expect="failed")
    split = record.state.memory
    assert split.exhausted and "batch size" in split.advice and split.parts["weights"] == 4 * 722


def test_a_huge_model_sends_little():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(2000)))
    sample = NormSample(tree := ModuleTree([model]))
    sample.measure_weights()
    figures = sample.figures(StepRow(1, True, 1, False))
    assert len(encode(tree.event())) < 40_000 and len(encode(ev.LayerSample(1, figures.tobytes()))) < 30_000


@pytest.mark.gpu
def test_torchs_part_of_the_split_follows_what_is_allocated_and_freed():
    def parts():
        return count_memory(0, torch.device("cuda", 0), ModuleTree(), [], [], 0, 0)().parts

    torch.zeros(1, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    before, tensor = parts(), torch.empty(256 * MB, dtype=torch.uint8, device="cuda")
    held = parts()
    del tensor
    changes = held["tensors"] - before["tensors"], parts()["cache"] - before["cache"]
    assert changes == pytest.approx((256 * MB, 256 * MB), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sampling_never_waits_for_the_gpu(precision):
    with ExitStack() as stack:
        script = {30: [lambda: stack.enter_context(no_sync()), "layers", "memory"], 400: [stack.close]}
        options = {"script": script, "graph": Graph(unroll=2)}
        record = trained(small_gpt(), token_batches(), "cuda", precision, 600, **options)
    assert [each for each in record.of(ev.LayerSample) if 30 < each.step < 400 and each.gradient_samples]
    assert set(record.modes[30:]) == {ev.StepMode.GRAPH}
