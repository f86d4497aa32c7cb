import linecache
import runpy
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_loops import assert_same, batches, messages_of, network, rows_of, state_of
from run_helpers import invoke, wait_for, wait_for_steps

from cgtop.core import graphed, watch
from cgtop.core.protocol.commands import Command
from cgtop.core.runs.errors import RunError
from cgtop.core.runs.folder import find_run


def training(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def test_commands_act_between_steps_and_change_no_number(device):
    model, optimizer, step = training(device)
    expected = []
    for index, (x, y) in enumerate(batches(device, 40)[:36]):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.5 ** (index // 30) * (0.25 if index >= 20 else 1)
        expected.append(step(x, y).item())
    weights = model.state_dict()

    model, optimizer, step = training(device)
    step, saved = graphed(step), []
    script = {
        6: "eager",
        9: "graph",
        12: "recapture",
        15: "verify",
        17: "checkpoint",
        22: "profile",
        36: "stop",
    }
    commands = {index: Command(action) for index, action in script.items()} | {20: Command("lr", 0.025)}
    with watch("run", steps=40, checkpoint=lambda: saved.append(index)) as run:
        for index, (x, y) in enumerate(batches(device, 40)):
            if index in commands:
                run.control.commands.append(commands[index])
            optimizer.param_groups[0]["lr"] = 0.1 * 0.5 ** (index // 30)
            run.log(loss=step(x, y))

    state, rows = state_of("run"), rows_of("run")
    assert_same([row["loss"] for row in rows], expected, device)
    assert_same(model.state_dict(), weights, device)
    eager = [row["step"] for row in rows if row["mode"] == "eager"]
    assert eager[:7] == [1, 2, 3, 7, 8, 9, 32]  # the last for the profile
    assert eager[7:] in ([], [33], [33, 34])  # which traces again if the tracer gave nothing
    assert [rows[index]["lr"] for index in (19, 20, 30)] == pytest.approx([0.1, 0.025, 0.0125])
    assert state.capture_steps == [3, 9, 12]
    assert state.verified.same
    assert state.profiles["graph"].top
    assert (saved, state.checkpoint.step) == ([17], 17)
    assert (state.status.status, state.setup.total_steps, state.setup.parameters) == ("stopped", 40, 74)


def test_ctl_pauses_resumes_and_stops_a_loop_in_another_thread():
    def loop():
        with watch("run") as run:
            while True:
                run.log(loss=1.0)
                time.sleep(0.001)
        return "after the block"

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(loop)
        try:
            wait_for_steps("run")
            invoke("ctl", "run", "pause")
            wait_for(lambda: state_of("run").status.status == "paused")
            paused_at = state_of("run").totals.step
            for action in (["checkpoint"], ["lr", "0.1"]):
                invoke("ctl", "run", *action)
            wait_for(lambda: "no graphed step has an optimizer" in messages_of("run"))
            assert "`checkpoint` did nothing" in messages_of("run")
            assert state_of("run").totals.step == paused_at
            invoke("ctl", "run", "resume")
            wait_for(lambda: state_of("run").totals.step > paused_at)
        finally:
            invoke("ctl", "run", "stop")
        assert future.result(60) == "after the block"
    assert state_of("run").status.status == "stopped"


def test_recapture_loads_a_fix_to_the_step(device, tmp_path):
    source = tmp_path / "model.py"
    source.write_text("def step(x):\n    return x * x.sum().item()\n")
    step = graphed(runpy.run_path(str(source))["step"])
    x = torch.ones(3, device=device)
    with watch("run") as run:
        for index in range(12):
            if index == 5:
                source.write_text("def step(x):\n    return x * x.sum() + 1\n")
                linecache.clearcache()
                run.control.commands.append(Command("recapture"))
            run.log(loss=step(x).sum())
    assert [row["loss"] for row in rows_of("run")] == [9] * 5 + [12] * 7
    assert rows_of("run")[-1]["mode"] == "graph"
    assert not state_of("run").mode.fallback


def test_log_takes_numbers_and_tensors_as_they_are_at_the_call(device):
    counter = torch.zeros(1, dtype=torch.int64, device=device)
    with watch("run") as run:
        for index in range(200):
            run.log({"train/count": counter}, half=np.float32(index / 2))
            run.log(loss=torch.full((), index, dtype=torch.bfloat16, device=device), odd=index % 2 == 1)
            counter += 1
        run.log_validation(accuracy=0.5, loss=counter)
    rows = rows_of("run")
    assert [(row["train/count"], row["half"], row["loss"], row["odd"]) for row in rows] == [
        (index, index / 2, index, index % 2) for index in range(200)
    ]
    validation = state_of("run").validations[0]
    assert (validation.step, list(validation.metrics.items())) == (200, [("loss", 200), ("accuracy", 0.5)])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ZeroDivisionError("no"), "failed"),
        (SystemExit(3), "failed"),
        (SystemExit(0), "stopped"),
        (KeyboardInterrupt(), "stopped"),
    ],
)
def test_the_final_status_is_true_and_the_error_goes_on(error, status):
    with pytest.raises(type(error)), watch("run") as run:
        run.log(loss=1)
        raise error
    state = state_of("run")
    assert (state.status.status, state.totals.step) == (status, 1)
    assert ("test_watch.py" in state.status.cause) == (status == "failed")


def test_a_second_run_with_one_name_leaves_the_first_alone(capsys):
    for loss in (1, 2, 3):
        with watch("run") as run:
            run.log(loss=loss)
    assert [rows_of(name)[0]["loss"] for name in ("run", "run-2", "run-3")] == [1, 2, 3]
    assert run.folder == find_run("run-3")
    assert "cgtop attach run-3" in capsys.readouterr().err


def test_one_function_serves_several_runs_and_none():
    step = graphed(training("cpu")[2])
    for x, y in batches("cpu", 5):
        step(x, y)
    for name in ("first", "second"):
        with watch(name) as run:
            for x, y in batches("cpu", 5):
                run.log(loss=step(x, y))
        assert (state_of(name).totals.step, state_of(name).totals.graph_steps) == (5, 5)


def test_misuse_is_explained():
    with pytest.raises(RunError, match="cannot name a run"), watch("a/b"):
        pass
    with watch("run") as run:
        with pytest.raises(ValueError, match=r"`loss` has shape \[2\]"):
            run.log(loss=torch.ones(2))
        with pytest.raises(TypeError, match="`note` is a str"):
            run.log(note="1")
        with pytest.raises(TypeError, match="`note` is a str"):
            graphed(lambda: run.log(note="1"))()
        with pytest.raises(RuntimeError, match="cannot be nested"), watch("inner"):
            pass
    with pytest.raises(RuntimeError, match="has ended"):
        run.log(loss=1)
