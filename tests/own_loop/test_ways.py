"""Which way the calls of a graphed function run, and what it says about that."""

import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from own_loops import assert_same, batches, both_ways, messages_of, network, rows_of, state_of, update

from cgtop.core import graphed, watch
from cgtop.core.protocol.commands import Command
from cgtop.core.stepping import sealed_step


def trainer(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return lambda x, y: update(model, optimizer, x, y)


def line_of(step, offset):
    return step.__wrapped__.__code__.co_firstlineno + offset


def test_stats_count_the_calls_of_each_way(device):
    train = trainer(device)
    pure, reading = graphed(train), graphed(lambda x, y: train(x, y).item())
    stats = pure.stats
    assert stats.calls == 0
    for step in (pure, reading):
        for x, y in batches(device, 12):
            step(x, y)
    assert (stats.calls, stats.sealed, stats.followed, stats.eager) == (12, 9, 0, 3)
    assert (reading.stats.calls, reading.stats.sealed) == (12, 0)
    assert reading.stats.followed == 12 - reading.stats.eager >= 5


@pytest.mark.parametrize("force", [False, True])
def test_force_seals_a_step_that_is_not_pure(device, force):
    runs = Counter()

    def script(wrap):
        train = trainer(device)
        runs.clear()

        @wrap
        def step(x, y):
            runs["python"] += 1
            return train(x, y)

        return [step(x, y) for x, y in batches(device, 12)]

    stats = both_ways(script, device, force=force)
    assert (stats.sealed, runs["python"]) == ((9, 4) if force else (0, 12))


@pytest.mark.parametrize("kind", ["pure", "reads", "argument needs a gradient"])
def test_a_result_whose_gradient_is_cut_is_warned_of_once(device, kind):
    model = network(device)
    step = graphed(lambda x: model(x) * (x[0, 0].item() if kind == "reads" else 1))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not any(
            step(x.requires_grad_("argument" in kind)).requires_grad for x, _ in batches(device, 8)
        )
    (warning,) = [each for each in caught if "no gradient can flow" in str(each.message)]
    assert warning.filename == __file__


@pytest.mark.parametrize("learns", [False, True])
def test_a_loss_that_has_had_its_backward_is_not_warned_of(learns):
    model = network("cpu")

    @graphed
    def step(x):
        (loss := model(x).sum()).backward()
        return loss

    with warnings.catch_warnings(action="error"):
        assert not any(step(x.requires_grad_(learns)).requires_grad for x, _ in batches("cpu", 6))


def test_findings_give_each_line_its_effect_and_its_cost(device):
    model, calls = network(device), [0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @graphed
    def step(x, y):
        calls[0] += 1
        optimizer.zero_grad()
        out = model(x)
        size = out.abs().max().item()
        (F.mse_loss(out, y) / size).backward()
        optimizer.step()

    with watch("run"):
        for x, y in batches(device, 24):
            step(x, y)
    state = state_of("run")
    findings = [each for each in state.findings if each.code != "cured"]
    effects = {(each.file, each.line): each.effect for each in findings}
    assert effects == {(__file__, line_of(step, 2)): "python", (__file__, line_of(step, 5)): "splits"}
    seconds = [each.seconds for each in findings]
    assert seconds == sorted(seconds, reverse=True) and all(seconds)
    assert {each.severity for each in state.findings} == {"note"}
    assert (state.mode.fallback, state.totals.graph_steps) == ("", step.stats.followed)


def test_a_capture_that_launches_other_ops_is_not_trusted(device, monkeypatch):
    """The list stands for anything that sealing takes for harmless, and that knows of a capture."""
    capturing, capture = [], sealed_step.SealedStep.capture

    def telling(*args, **kwargs):
        capturing.append(True)
        try:
            return capture(*args, **kwargs)
        finally:
            capturing.clear()

    monkeypatch.setattr(sealed_step.SealedStep, "capture", telling)

    def script(wrap):
        train = trainer(device)
        step = wrap(lambda x, y: train(x.sin() if capturing else x, y))
        return [step(x, y) for x, y in batches(device, 12)]

    with watch("run"):
        stats = both_ways(script, device)
    assert (stats.sealed, stats.followed >= 6) == (0, True)
    assert "replay-differs" in {each.code for each in state_of("run").findings}


@pytest.mark.parametrize("changes", [False, True])
def test_a_spot_check_is_a_real_step_and_finds_what_a_blind_guard_missed(device, monkeypatch, changes):
    monkeypatch.setattr(sealed_step.Staleness, "change", lambda self, guards: None)
    clock = [0.0]
    monkeypatch.setattr(sealed_step, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def script(wrap):
        train, bends, losses = trainer(device), [False], []
        step = wrap(lambda x, y: train(x.sin() if bends[0] else x, y))
        for index, (x, y) in enumerate(batches(device, 16)):
            if index == 7:
                bends[0] = changes
                clock[0] += 1e6
            losses.append(step(x, y))
        return losses

    with watch("run"):
        stats = both_ways(script, device)
    assert (stats.sealed, stats.followed > 0) == ((4, True) if changes else (12, False))
    assert ("no longer sealed" in messages_of("run")) == changes


def test_log_inside_the_step_keeps_its_python_running(device):
    train = trainer(device)
    expected = [train(x, y).item() for x, y in batches(device, 14)]
    train = trainer(device)

    @graphed
    def step(x, y):
        run.log({"loss": (loss := train(x, y))}, rows=len(x))
        loss.zero_()

    with watch("run") as run:
        for index, (x, y) in enumerate(batches(device, 14)):
            if index == 10:
                run.control.commands.append(Command("verify"))
            step(x, y)
    rows = rows_of("run")
    assert_same([row["loss"] for row in rows], expected, device)
    assert [(row["step"], row["rows"]) for row in rows] == [(number, 4) for number in range(1, 15)]
    assert (step.stats.sealed, rows[-1]["mode"]) == (0, "graph")
    (found,) = [each for each in state_of("run").findings if each.effect]
    assert (found.effect, found.line, "run.log" in found.message) == ("python", line_of(step, 2), True)
