"""Which step a logged value lands on."""

import numpy as np
import pytest
import torch
from own_loops import batches, messages_of, network, rows_of, state_of
from run_helpers import invoke

from cgtop.core import graphed, watch
from cgtop.core.protocol.commands import Command


def values(name):
    return {row["step"]: row[name] for row in rows_of("run") if row.get(name) is not None}


@pytest.fixture
def loop(device):
    model = network(device, dropout=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def backward(x, y):
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        return loss

    def update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    def train(x, y):
        loss = backward(x, y)
        update()
        return loss

    @torch.no_grad()
    def evaluate(x, y):
        return torch.nn.functional.mse_loss(model(x), y)

    return graphed(train), graphed(backward), update, graphed(evaluate), batches(device, 1)[0]


@pytest.mark.parametrize("kind", [int, float, np.int64, torch.tensor])
def test_a_loop_that_logs_now_and_then_names_its_steps(kind):
    with watch("run", steps=200) as run:
        for step in range(10, 201, 10):
            run.log({"loss": step / 2}, step=kind(step))
            run.log(other=-step, step=kind(step))
        run.log_validation(loss=1, step=kind(150))
    assert values("loss") == {step: step / 2 for step in range(10, 201, 10)}
    assert values("other") == {step: -step for step in range(10, 201, 10)}
    assert values("metric_step") == {step: step for step in range(10, 201, 10)}
    state = state_of("run")
    assert (state.totals.step, state.validations[0].step, state.validations[0].metrics) == (
        200,
        150,
        {"loss": 1},
    )
    assert not invoke("export", "run").stderr and not messages_of("run").strip()


def test_steps_that_count_from_zero_lose_none_and_say_so(loop):
    train, *_, batch = loop
    with watch("run") as run:
        for index in range(12):
            if index % 5 == 0:
                run.log(before=index, step=index)
            run.log(loss=train(*batch))
    assert values("before") == {1: 0, 6: 5, 11: 10}
    assert list(values("loss")) == list(range(1, 13))
    assert "counts from 0" in messages_of("run")


def test_a_script_that_resumes_goes_on_from_its_own_count(loop):
    train, *_, batch = loop
    with watch("run") as run:
        losses = {step: train(*batch) for step in [10**9]}
        run.log(loss=losses[10**9], step=10**9)
        for step in range(10**9 + 1, 10**9 + 9):
            losses[step] = train(*batch)
            run.log(loss=losses[step], step=step)
    assert values("loss") == {step: loss.item() for step, loss in losses.items()}
    assert state_of("run").totals.graph_steps == 6


def test_micro_batches_logged_under_one_step_stay_in_it(loop):
    _, backward, update, _, batch = loop
    with watch("run") as run:
        for step in range(1, 7):
            for micro in range(3):
                run.log(loss=backward(*batch), micro=micro, step=step)
            update()
    assert values("micro") == dict.fromkeys(range(1, 7), 2) and len(rows_of("run")) == 6
    assert messages_of("run").count("keeps the last value") == 1


def test_a_stop_is_heard_while_the_step_stays_the_same():
    with watch("run") as run:
        run.control.commands.append(Command("stop"))
        for index in range(5):
            run.log(loss=index, step=1)
    assert (state_of("run").status.status, values("loss")) == ("stopped", {1: 0})


@pytest.mark.parametrize(("step", "said"), [(2, "is over"), (0.5, "whole number"), (-1, "whole number")])
def test_a_step_that_cannot_be_is_a_warning_and_loses_no_value(step, said):
    with watch("run") as run:
        run.log(loss=1, step=5)
        run.log(loss=2, step=step)
        run.log(loss=3, step=step)
    assert (values("loss"), values("metric_step")) == ({5: 1, 6: 2, 7: 3}, {5: 5, 6: step, 7: step})
    assert messages_of("run").count(said) == 1


@pytest.mark.parametrize("graphed_update", [True, False])
def test_an_evaluation_now_and_then_takes_no_step_of_its_own(loop, graphed_update):
    train, backward, update, evaluate, batch = loop
    losses, tests = {}, {}
    with watch("run") as run:
        for step in range(1, 13):
            losses[step] = train(*batch) if graphed_update else backward(*batch)
            if not graphed_update:
                update()
            run.log(loss=losses[step])
            for name in ("test", "held_out") if step % 4 == 0 else ():
                tests[step] = sum(evaluate(*batch) for _ in range(3))
                run.log({name: tests[step]})
    assert values("loss") == {step: loss.item() for step, loss in losses.items()}
    assert values("test") == values("held_out") == {step: loss.item() for step, loss in tests.items()}
    assert len(rows_of("run")) == 12
