"""The broken demo: `cgtop check` names its faults, and a live run takes their fixes."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from doctoring import CASES, Patient, load, seed
from training_tools import train

from cgtop.core.config.loader import load_config
from cgtop.core.engine.engine import EventQueue
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.events import Captured, EditTimed, Findings, Message, StatusChanged, StepMode, Steps
from cgtop.core.workloads import RandomRegression
from cgtop.tui.cli import main

DEMOS = Path(__file__).parents[2] / "demo_configs"


@pytest.fixture
def demo(tmp_path):
    for name in ("broken.py", "broken.yaml"):
        shutil.copy(DEMOS / name, tmp_path)
    return tmp_path / "broken.yaml"


def fixed(source, count=3):
    """Each fix is the comment above its fault."""
    return re.sub(r"^( {8})# (.*)\n.*$", r"\1\2", source, count=count, flags=re.MULTILINE)


def costly(event):
    return {each.line for each in event.findings if each.effect and each.line}


def check(config, *arguments):
    return CliRunner().invoke(main, ["check", str(config), *arguments], catch_exceptions=False)


def test_check_names_the_three_faults_and_passes_once_they_are_fixed(demo, device):
    source = (code := demo.with_suffix(".py")).read_text()
    result = check(demo, f"device={device}", "--json")
    found = [one for one in json.loads(result.stdout)["findings"] if one["severity"] == "error"]
    assert result.exit_code == 1
    assert {one["code"]: source.splitlines()[one["line"] - 1].split()[0] for one in found} == {
        "dynamic-shape": "loss",
        "host-read": "return",
        "rebound-tensor": "self.centre",
    }
    assert all(one["file"] == str(code) and one["message"] and one["fix"] for one in found)
    assert "21 | loss = error[usable].mean()" in check(demo, f"device={device}").stdout

    (demo.parent / "mended.py").write_text(fixed(source))
    result = check(demo, f"device={device}", "model.class_path=mended.py:Model")
    assert result.exit_code == 0
    assert "Replay equals eager bit for bit" in result.stdout


@pytest.mark.parametrize(
    ("name", "code"), [("activation_watch", "host-read"), ("input_jitter", "unregistered-generator")]
)
def test_checks_json_is_not_mixed_with_what_the_model_prints(tmp_path, name, code):
    case = CASES / f"loud_{name}.py"
    config = tmp_path / "case.yaml"
    config.write_text(f"model: {case}:Model\ndata: {case}:batches\noptimizer: torch.optim.SGD\n")
    result = check(config, "--json")
    assert (result.exit_code, json.loads(result.stdout)["findings"][0]["code"]) == (1, code)


def test_check_tells_a_bad_config_from_a_failing_step(demo):
    assert check(demo, "optimiser=1").exit_code == 2
    result = check(demo, "data.init_args.in_features=3")
    assert result.exit_code == 1
    assert "broken.py:15: RuntimeError" in result.stderr
    assert "Traceback" not in result.output


def test_the_demo_is_followed_and_trains_as_in_a_plain_loop(demo, device):
    def batches():
        data = RandomRegression(samples=32 * 20)
        return list(zip(*(each.split(32) for each in data.tensors), strict=True))

    seed()
    model = load(demo.with_suffix(".py")).Model()
    plain = Patient(copy.deepcopy(model), batches(), device).train(20)
    record = train(model, torch.optim.SGD(model.parameters(), 0.05), batches(), steps=20, device=device)
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict())
    assert record.followed
    assert {each.line: each.effect for each in record.state.findings if each.effect} == {
        15: "python",
        21: "splits",
        24: "splits",
    }


def test_a_live_run_survives_bad_edits_and_is_sealed_after_the_last_fix(demo, device):
    source = (code := demo.with_suffix(".py")).read_text()
    sink, steps, findings = EventQueue(), [], []
    driver = launch(load_config(demo, [f"device={device}"]), sink)

    def until(kind, holds=lambda event: True):
        while True:
            event = sink.events.get(timeout=120)
            assert not (isinstance(event, StatusChanged) and event.status == "failed"), event.traceback
            if isinstance(event, Steps):
                steps.append(event)
            if isinstance(event, Findings):
                findings.append(event)
            if isinstance(event, kind) and holds(event):
                return event

    def recapture(text):
        code.write_text(text)
        driver.send(Command("recapture"))

    driver.start()
    try:
        until(Findings, lambda event: costly(event) == {15, 21, 24})
        recapture(source + "def (\n")
        until(Message, lambda event: "invalid syntax" in event.text)
        recapture(source.replace("y.abs()", "y.absolutely()"))
        until(Message, lambda event: "absolutely" in event.text)
        recapture(fixed(source, 1))
        until(Findings, lambda event: len(costly(event)) == 2)
        recapture(fixed(source, 2))
        until(Findings, lambda event: len(costly(event)) == 1)
        counting = (
            'if not hasattr(self, "step"):\n'
            '            self.register_buffer("step", torch.zeros((), device=x.device))\n'
            "        self.step += 1\n"
            "        usable ="
        )
        recapture(fixed(source).replace("usable =", counting))
        until(Findings, lambda event: not costly(event))
        until(Captured)
        until(Steps, lambda event: event.modes[-1] == StepMode.GRAPH)
        assert not costly(findings[-1])
        gain = until(EditTimed, lambda event: event.way_after == "sealed")
        assert gain.way_before == "followed"
    finally:
        driver.send(Command("stop"))
        driver.join()
    assert [event.first for event in steps] == [1, *(event.last + 1 for event in steps[:-1])]
