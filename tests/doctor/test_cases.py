"""Every case, through the engine: the right lines, and graph mode ends exactly as eager mode does."""

import numpy as np
import pytest
import torch
from doctoring import cases, errors

from cgtop.core import Engine
from cgtop.core.protocol.codes import as_written
from cgtop.core.protocol.events import Findings, StepMode, Steps

STEPS = 10
CODES = {
    "loud": {"host-read", "dynamic-shape", "host-to-device", "device-to-host", "explicit-sync", "hidden-sync"}
    | {"torch-cond", "unregistered-generator", "reseeded-generator", "wrong-stream"},
    "silent": {
        "frozen-value",
        "frozen-branch",
        "host-state",
        "host-random",
        "host-iterator",
        "rebound-tensor",
    },
}


@pytest.fixture(autouse=True)
def short_walk(monkeypatch):
    """Quicker, and most flips are then beyond the step-by-step walk: the search has to find them."""
    monkeypatch.setattr("cgtop.core.doctor.forecast.exploring.WALK_STEPS", (12, 24))


def train(case, device, mode):
    model, batches = case.build()
    engine = Engine(
        model, torch.optim.SGD(model.parameters(), 0.05), batches, steps=STEPS, mode=mode, device=device
    )
    engine.start()
    events = list(engine.events())
    assert events[-1].status == "finished", events[-1].traceback
    steps = [event for event in events if isinstance(event, Steps)]
    reports = [event.findings for event in events if isinstance(event, Findings)]
    losses = np.concatenate([event.rows[:, 0] for event in steps])
    findings = [as_written(found) for found in (reports or [()])[-1]]
    return losses, model.state_dict(), b"".join(event.modes for event in steps), findings


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("case", list(cases()), ids=str)
def test_a_case_is_diagnosed_and_trains_as_it_does_eagerly(case, device):
    losses, state, modes, findings = train(case, device, "graph")
    kind = case.path.stem.partition("_")[0]
    found = errors(findings)
    if kind == "clean":
        assert not found
        assert modes[-1] == StepMode.GRAPH
        assert case.marks <= {note.line for note in findings}
    else:
        assert case.marks
        assert case.marks <= {one.line for one in found if one.code in CODES[kind]}, findings
        assert {one.code for one in found} <= CODES["loud"] | CODES["silent"], findings

    expected_losses, expected_state, _, _ = train(case, device, "eager")
    assert len(losses) == STEPS
    np.testing.assert_array_equal(losses, expected_losses)
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
