"""The same commands and faults, sent as a user sends them, against each way in."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import driven_lightning
import driven_project as project
import pytest
import torch
import torch.nn.functional as F
from own_loops import assert_same, messages_of, rows_of, state_of
from run_helpers import entry, invoke, wait_for

from cgtop.core.config.loader import load_config
from cgtop.core.launch.from_config import launch
from cgtop.core.protocol import events as ev
from cgtop.core.runs.serving.host import RunHost

SCRIPTS = {"own loop": project.own_loop, "callback": driven_lightning.callback}
MODELS = {"engine": "driven_project.Plain", "lightning from yaml": "driven_lightning.Module"}

pytestmark = [
    pytest.mark.parametrize("driver", [*MODELS, *SCRIPTS]),
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|GPU available)"),
]


def write_config(driver, fault, steps, device, folder):
    (folder / "run.yaml").write_text(json.dumps(project.config(MODELS[driver], fault, steps, device)))
    return folder / "run.yaml"


def train(driver, fault, steps, device, folder):
    if driver in SCRIPTS:
        return SCRIPTS[driver](fault, steps, device, folder)
    host = RunHost.create("run")
    background = launch(load_config(write_config(driver, fault, steps, device, folder), ()), host)
    host.on_command = background.send
    background.start().join()
    return host.close()


@contextmanager
def live(driver, fault, device, folder):
    """A run with no end of its own, which is replaying."""
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, driver, fault, None, device, folder)
        try:
            wait_for(lambda: training.done() or (entry("run") and state_of("run").totals.graph_steps))
            yield
        finally:
            stopped = invoke("ctl", "run", "stop")
            training.result()
    assert stopped.exit_code == 0, stopped.output
    assert state_of("run").status.status == "stopped"


def ctl(*words, status=0):
    result = invoke("ctl", "run", *words)
    assert result.exit_code == status, result.output
    return result.output


def until(condition):
    wait_for(lambda: condition(state_of("run")))


def plain_losses(lrs, device):
    model, losses = project.Plain().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), project.LR)
    for lr, (x, y) in zip(lrs, project.Batches(), strict=False):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_every_command_acts_and_only_lr_changes_the_training(driver, device, tmp_path):
    with live(driver, "", device, tmp_path):
        ctl("eager")
        until(lambda state: state.ran_as == "eager")
        ctl("graph")
        until(lambda state: state.ran_as == "graph")
        ctl("recapture")
        until(lambda state: len(state.capture_steps) == 3)
        ctl("verify")
        ctl("profile")
        until(lambda state: state.profiles)
        ctl("pause")
        until(lambda state: state.status.status == "paused")
        paused_at = state_of("run").totals.step
        assert "paused" in ctl("verify", status=1)
        ctl("checkpoint")
        until(lambda state: state.checkpoint)
        saved = state_of("run").checkpoint
        assert saved.step == paused_at and Path(saved.path).exists()
        ctl("lr", project.LR / 2)
        assert state_of("run").totals.step == paused_at
        ctl("resume")
        until(lambda state: state.totals.step > paused_at + 5)
    state, rows = state_of("run"), rows_of("run")
    assert state.verified.same and state.profiles["graph"].top
    lrs = [project.LR] * paused_at + [project.LR / 2] * (len(rows) - paused_at)
    assert [row["lr"] for row in rows] == pytest.approx(lrs)
    assert_same(torch.tensor([row["loss"] for row in rows]), torch.tensor(plain_losses(lrs, device)), device)


def test_a_loss_that_stays_nan_is_warned_of_once(driver, device, tmp_path):
    train(driver, "nan", 80, device, tmp_path)
    assert messages_of("run").count("The loss has not been finite since step 10.") == 1
    assert state_of("run").totals.step == 80


@pytest.mark.parametrize(("fault", "way"), [("", "sealed"), ("read", "followed")])
def test_a_run_says_how_its_steps_ran_and_what_a_line_costs(driver, fault, way, tmp_path):
    train(driver, fault, 40, "cpu", tmp_path)
    shown = json.loads(invoke("show", "run", "--json").stdout)
    assert (shown["mode"], shown["way"]) == ("graph", way) and shown["graph_steps"] > 30
    assert shown["followed_steps"] == (shown["graph_steps"] if fault else 0)
    assert json.loads(invoke("ls", "--json").stdout)["way"] == way and way in invoke("ls").stdout
    costly = [each for each in shown["findings"] if each["effect"]]
    assert [(each["effect"], each["seconds"] > 0) for each in costly] == [("splits", True)] * bool(fault)
    for command in ("logs", "show"):
        said = re.findall(r"driven_project.py:\d+: (.*), [\d.]+ [µm]?s a step", invoke(command, "run").stdout)
        assert said == ["splits the graph"] * bool(fault)


@pytest.mark.slow
def test_a_print_reaches_the_log_and_the_terminal(driver, tmp_path, shell, capsys):
    if driver in SCRIPTS:
        train(driver, "print", 20, "cpu", tmp_path)
        shown = capsys.readouterr().out
    else:  # only the run's own process listens to its prints
        shell.env["PYTHONPATH"] = str(Path(project.__file__).parent)
        result = shell.run(write_config(driver, "print", 20, "cpu", tmp_path), "--headless")
        shown = result.stdout + result.stderr
    assert shown.count(project.SAID) == 1
    assert invoke("logs", "run").stdout.count(project.SAID) == 1


def test_a_raising_step_fails_the_run_at_its_line_and_keeps_the_steps_before(driver, device, tmp_path):
    if driver in SCRIPTS:
        with pytest.raises(ValueError, match="a short batch"):
            train(driver, "raise", 20, device, tmp_path)
    else:
        train(driver, "raise", 20, device, tmp_path)
    state = state_of("run")
    assert (state.status.status, state.totals.step) == ("failed", 9)
    assert "driven_project.py:" in state.status.cause and "ValueError: a short batch" in state.status.cause


def test_a_failing_checkpoint_is_a_warning(driver, device, tmp_path, monkeypatch):
    with live(driver, "checkpoint", device, tmp_path), monkeypatch.context() as patch:
        patch.setattr(project.Batches, "spoiling", True)
        assert "no room for it" in ctl("checkpoint", status=1)
        failed_at = state_of("run").totals.step
        until(lambda state: state.totals.step > failed_at + 5)
    warnings = [each for each in state_of("run").log if isinstance(each, ev.Message)]
    assert [each.level for each in warnings if "No checkpoint" in each.text] == ["warning"]
