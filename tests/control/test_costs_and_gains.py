"""What a line costs and what an edit gains, from made-up times."""

from types import SimpleNamespace

from cgtop.core.control.edit_timing import EditTimer
from cgtop.core.control.run_control import RunControl
from cgtop.core.doctor.rules import READ
from cgtop.core.follow.costs import Costs
from cgtop.core.protocol import events as ev
from cgtop.core.protocol.findings import Finding
from cgtop.tui.text import gain


def timed(timer, way, *walls):
    mode = "eager" if way == "eager" else "graph"
    return [gain(each) for wall in walls if (each := timer.see(ev.Timing(1, mode, wall), way))]


def test_an_edit_is_timed_once_and_a_pause_does_not_decide():
    timer = EditTimer()
    assert timed(timer, "followed", 9, 4e-4, 4e-4, 2, 4e-4, 4e-4) == []
    timer.edited()
    assert timed(timer, "eager", 1e-3) == []
    assert timed(timer, "sealed", 3, *[1e-4] * 12) == [
        "400 µs a step (followed) before, 100 µs (sealed) now: 4.0× as fast"
    ]
    timer.edited()
    assert timed(timer, "followed", *[2e-4] * 5)[0].endswith("2.0× as slow")
    timer.edited()
    timer.cancel()
    assert timed(timer, "followed", *[2e-4] * 9) == []


def test_a_step_that_captures_is_no_part_of_a_lines_cost():
    costs = Costs()
    for seconds, is_timed in ((5.0, False), (1.0, True), (3.0, True)):
        costs.split("item", READ, seconds)
        costs.step_done(is_timed)
    assert [each.seconds for each in costs.findings()] == [2.0]


def test_a_finding_that_is_never_measured_is_told_all_the_same():
    events = []
    control = RunControl(SimpleNamespace(folder=None, publish=events.append))
    found = (Finding("note", "host-state", "`n` changed.", effect="python"),)
    control.steps.append(SimpleNamespace(findings=found, fallback=""))
    control.announce()
    told = []
    for _ in range(2):
        for _ in range(20):
            control.rows.close()
        control.rows.finish()
        told.append([each.findings for each in events if isinstance(each, ev.Findings)])
    assert told == [[], [found]]
