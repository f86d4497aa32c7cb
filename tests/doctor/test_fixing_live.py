"""The broken demo: `cgtop check` names its faults, and a live run takes their fixes."""

import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from doctoring import CASES, errors

from cgtop.core.config.loader import load_config
from cgtop.core.engine.engine import EventQueue
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol.commands import Command
from cgtop.core.protocol.events import Findings, Message, StatusChanged, StepMode, Steps
from cgtop.tui.cli import main

DEMOS = Path(__file__).parents[2] / "demo_configs"


@pytest.fixture
def demo(tmp_path):
    for name in ("broken.py", "broken.yaml"):
        shutil.copy(DEMOS / name, tmp_path)
    return tmp_path / "broken.yaml"


def fixed(source):
    """Each fix is the comment above its fault."""
    return re.sub(r"^( {8})# (.*)\n.*$", r"\1\2", source, flags=re.MULTILINE)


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


def test_a_live_run_survives_bad_edits_and_replays_after_a_good_one(demo, device):
    source = (code := demo.with_suffix(".py")).read_text()
    sink, steps = EventQueue(), []
    driver = launch(load_config(demo, [f"device={device}"]), sink)

    def until(kind, holds=lambda event: True):
        while True:
            event = sink.events.get(timeout=120)
            assert not (isinstance(event, StatusChanged) and event.status == "failed"), event.traceback
            if isinstance(event, Steps):
                steps.append(event)
            if isinstance(event, kind) and holds(event):
                return event

    def recapture(text):
        code.write_text(text)
        driver.send(Command("recapture"))

    driver.start()
    try:
        until(Findings, lambda event: len(errors(event.findings)) == 3)
        recapture(source + "def (\n")
        until(Message, lambda event: "invalid syntax" in event.text)
        recapture(source.replace("y.abs()", "y.absolutely()"))
        until(Message, lambda event: "absolutely" in event.text)
        assert StepMode.GRAPH not in until(Steps).modes
        counting = (
            'if not hasattr(self, "step"):\n'
            '            self.register_buffer("step", torch.zeros((), device=x.device))\n'
            "        self.step += 1\n"
            "        usable ="
        )
        recapture(fixed(source).replace("usable =", counting))
        until(Steps, lambda event: event.modes[-1] == StepMode.GRAPH)
    finally:
        driver.send(Command("stop"))
        driver.join()
    assert [event.first for event in steps] == [1, *(event.last + 1 for event in steps[:-1])]
