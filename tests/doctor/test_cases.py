"""Every case: `check` names the right lines, and a run ends exactly as a plain loop does."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from doctoring import Patient, cases, errors
from training_tools import train

from cgtop.core.config.loader import load_config
from cgtop.core.launch.checking import check
from cgtop.core.protocol.codes import as_written

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated"),
    pytest.mark.parametrize("case", list(cases()), ids=str),
]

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


def test_check_names_the_lines_of_a_case(case, device, tmp_path):
    path = Path(shutil.copy(case.path, tmp_path / f"{case.path.stem}_{case.name}_{device}.py"))
    config = tmp_path / "case.yaml"
    config.write_text(
        f"model: {path}:{case.name}\ndata: {path}:batches\ndevice: {device}\n"
        "optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.05}}\n"
    )
    findings, verified = check(load_config(config, ()))
    findings, kind = list(map(as_written, findings)), case.path.stem.partition("_")[0]
    found = errors(findings)
    if kind == "clean":
        assert not found and verified.same
        assert case.marks <= {note.line for note in findings}
    else:
        assert case.marks
        assert case.marks <= {one.line for one in found if one.code in CODES[kind]}, findings
        assert {one.code for one in found} <= CODES["loud"] | CODES["silent"], findings


def test_a_case_trains_as_in_a_plain_loop(case, device):
    plain = Patient(*case.build(), device).train(STEPS)
    model, batches = case.build()
    batches = [[each.to(device) for each in batch] for batch in batches]
    record = train(model, torch.optim.SGD(model.parameters(), 0.05), batches, steps=STEPS, device=device)
    rounding = 0 if device == "cpu" else 1e-3  # a GPU's update is fused
    if "noisy_or" in case.path.stem:  # while a step is watched, the backward of `prod` takes another formula
        rounding = max(rounding, 1e-6)
    np.testing.assert_allclose(record.rows[:, 0], [each.item() for each in plain.losses], rtol=rounding)
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), rtol=rounding, atol=rounding)
    assert all(each.severity == "note" for each in record.state.findings)
    if case.path.stem.startswith("clean"):
        assert record.replayed, record.state.findings
