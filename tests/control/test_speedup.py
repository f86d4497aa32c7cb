"""A speed-up compares like with like. The clock is the test's own."""

import time
from types import SimpleNamespace

import pytest
import torch
from own_loops import state_of

from cgtop.core import graphed, watch
from cgtop.core.protocol.commands import Command
from cgtop.core.runs.feed import Link
from cgtop.tui.dashboard.view import View


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, sleep=time.sleep)
    clock.perf_counter = lambda: clock.now
    for module in ("reporter", "rows"):
        monkeypatch.setattr(f"cgtop.core.control.{module}.time", clock)
    return clock


def times_shown(clock, script):
    """`script` has commands, pauses in seconds, and (steps, batch size, seconds a step)."""
    model = torch.nn.Linear(4, 1)
    step = graphed(torch.no_grad()(lambda x: model(x).sum()))
    with watch("run") as run:
        for item in script:
            if isinstance(item, str):
                run.control.commands.append(Command(item))
            elif isinstance(item, float):
                clock.now += item
            else:
                for _ in range(item[0]):
                    run.log(loss=step(torch.ones(item[1], 4)))
                    clock.now += item[2]
    view = View(Link("ended"))
    view.state = state_of("run")
    return view.mode_times()


@pytest.mark.parametrize("pause", [0.0, 0.2, 30.0])
@pytest.mark.parametrize("graph", [0.001, 0.5])
def test_both_modes_are_timed_without_the_pauses_between_steps(clock, graph, pause):
    eager, replayed = (20, 32, 4 * graph), (80, 32, graph)
    script = ["eager", eager, pause * graph * 1000, eager, "graph", replayed, pause * graph * 1000, replayed]
    assert times_shown(clock, script) == pytest.approx({"graph": graph, "eager": 4 * graph}, rel=0.02)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param([(60, 32, 0.004), (1, 7, 0.004), 0.2, (60, 32, 0.004)], id="a short last batch"),
        pytest.param([(60, 32, 0.004), "eager", (3, 32, 0.03), "graph", (60, 32, 0.004)], id="few steps"),
        pytest.param(["eager", (60, 256, 0.03), "graph", (60, 32, 0.004)], id="another batch size"),
    ],
)
def test_unlike_steps_give_no_speedup(clock, script):
    assert times_shown(clock, script) == {"graph": pytest.approx(0.004, rel=0.1), "eager": None}
