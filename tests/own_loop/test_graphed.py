"""Each script runs twice, as it is and through `graphed`, and must give the same numbers."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from no_sync import no_sync
from own_loops import assert_same, batches, network, rows_of, state_of, update
from torch.optim import lr_scheduler

from cgtop.core import graphed, watch


def plain(fn=None, **options):
    return fn or plain


def compare(script, device, loose=False):
    """`script(wrap, log)` gives what is to be compared. Returns the graphed run's state."""
    expected = script(plain, lambda **metrics: None)
    with watch("run") as run:
        actual = script(graphed, run.log)
    assert_same(actual, expected, device, loose)
    return state_of("run")


def assert_followed(state, steps):
    assert state.mode.fallback == ""
    assert state.totals.graph_steps >= steps
    assert {each.effect for each in state.findings} & {"python", "splits"}


def test_results_stay_valid_and_a_float_lr_takes_effect(device):
    def script(wrap, log):
        model = network(device)
        optimizer = torch.optim.AdamW(model.parameters())

        @wrap(optimizers=[optimizer])
        def step(x, y):
            return {"loss": update(model, optimizer, x, y), "output": model(x), "rows": len(x)}

        results = []
        for index, (x, y) in enumerate(batches(device, 20)):
            optimizer.param_groups[0]["lr"] = 0.1 / (index + 1)
            results.append(step(x, y))
        return results, model.state_dict()

    assert compare(script, device).totals.graph_steps == 17
    assert [row["lr"] for row in rows_of("run")] == pytest.approx([0.1 / n for n in range(1, 21)])


@pytest.mark.parametrize("inside", [False, True])
def test_a_stock_scheduler_takes_effect(device, inside):
    def script(wrap, log):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        phases = [lr_scheduler.StepLR(optimizer, 6, 0.5), lr_scheduler.CosineAnnealingLR(optimizer, 10)]
        scheduler = lr_scheduler.SequentialLR(optimizer, phases, [10])

        @wrap
        def step(x, y):
            loss = update(model, optimizer, x, y)
            if inside:
                scheduler.step()
            return loss

        for x, y in batches(device, 18):
            step(x, y)
            if not inside:
                scheduler.step()
        return model.state_dict(), scheduler.last_epoch, scheduler.get_last_lr()

    assert compare(script, device).totals.graph_steps >= (11 if inside else 15)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("use", ["read", "read after the scheduler", "scheduler first", "assigned"])
def test_a_step_that_reads_or_sets_its_lr_is_followed(device, use):
    def script(wrap, log):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(x, y):
            if use == "scheduler first":
                scheduler.step()
                return update(model, optimizer, x, y)
            loss = update(model, optimizer, x, y)
            if use == "assigned":
                optimizer.param_groups[0]["lr"] *= 0.9
                return loss
            if use == "read after the scheduler":
                scheduler.step()
            return loss * optimizer.param_groups[0]["lr"]

        results = []
        for x, y in batches(device, 20):
            results.append(step(x, y))
            if use == "read":
                scheduler.step()
        return results, model.state_dict()

    assert_followed(compare(script, device), 3)


def test_modules_may_be_arguments_and_changes_to_them_are_noticed(device):
    def script(wrap, log):
        models = [network(device, seed) for seed in (0, 1)]
        pairs = [(model, torch.optim.Adam(model.parameters(), 0.01)) for model in models]
        step = wrap(update)
        for index, (x, y) in enumerate(batches(device, 30)):
            models[1].train(index < 22)
            step(*pairs[index % 2], x, y)
        return [model.state_dict() for model in models]

    assert compare(script, device).totals.graph_steps >= 20


def test_a_method_of_a_plain_object_is_graphed(device):
    def script(wrap, log):
        class Learner:
            def __init__(self):
                self.model, self.settings = network(device), SimpleNamespace(gain=1.0)
                self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

            @wrap
            def step(self, x, y):
                return update(self.model, self.optimizer, x * self.settings.gain, y)

        learner = Learner()
        for index, (x, y) in enumerate(batches(device, 16)):
            learner.settings.gain = 1.0 if index < 10 else 0.5
            learner.step(x, y)
        return learner.model.state_dict()

    assert compare(script, device).totals.graph_steps == 12


@pytest.mark.parametrize("graphed_update", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_accumulation_across_calls_with_a_scaler_that_skips(device, kind, graphed_update):
    scales = []

    def script(wrap, log):
        model = network(device)
        optimizer = kind(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=3)

        @wrap
        def backward(x, y):
            loss = F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            return loss

        @(wrap if graphed_update else plain)
        def apply():
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        scales.clear()
        for index, (x, y) in enumerate(batches(device, 36)):
            loss = backward(x, y * torch.inf if index in (1, 19, 27) else y)
            if index % 3 == 2:
                scales.append(scaler.get_scale())
                apply()
                log(loss=loss)
        return model.state_dict(), list(scales)

    assert compare(script, device).totals.graph_steps >= 7
    rows = rows_of("run")
    assert [row["step"] for row in rows if row["skipped"]] == [1, 7, 10]
    assert [row["loss_scale"] for row in rows] == scales


def test_a_scaler_may_be_updated_outside_the_step(device):
    def script(wrap, log):
        model, scaler = network(device), torch.amp.GradScaler(device, init_scale=8, growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)

        for x, y in batches(device, 12):
            step(x, y)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    assert_followed(state := compare(script, device), 5)
    assert any("GradScaler" in each.message and each.effect == "python" for each in state.findings)


def test_an_update_written_by_hand_reads_the_gradients_of_eager_calls(device):
    def script(wrap, log):
        model = network(device)

        @wrap
        @torch.no_grad()
        def descend():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad = None

        for x, y in batches(device, 10):
            F.mse_loss(model(x), y).backward()
            descend()
            log(loss=0)
        return model.state_dict()

    assert compare(script, device).totals.graph_steps >= 6


def test_two_functions_share_a_run_and_one_may_be_followed(device):
    def script(wrap, log):
        first, second = network(device, 0), network(device, 1)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
        sound = wrap(lambda x, y: update(first, optimizers[0], x, y))
        reading = wrap(lambda x, y: update(second, optimizers[1], x, y).item())
        for x, y in batches(device, 12):
            log(first=sound(x, y))
            log(second=reading(x, y))
        return first.state_dict(), second.state_dict()

    state = compare(script, device)
    assert_followed(state, 5)
    assert state.capture_steps[0] == 3
    assert [each.code for each in state.findings if each.effect] == ["host-read"]
    assert all(row["first"] != row["second"] for row in rows_of("run"))
    assert state.totals.step == 12


def test_the_callers_autocast_and_no_grad_choose_the_graph(device):
    def script(wrap, log):
        model = network(device, dropout=0)
        predict, results = wrap(model), []
        for index, (x, _) in enumerate(batches(device, 12)):
            with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=index % 2 == 0):
                model[0].weight.mul_(0.9)
                results.append(predict(x))
            log(loss=0)
        return results

    assert compare(script, device).totals.graph_steps >= 8


def test_a_python_counter_in_the_result_is_not_frozen(device):
    def script(wrap, log):
        model, calls = network(device), [0]

        @wrap
        def step(x):
            calls[0] += 1
            return model(x).sum().detach(), calls[0]

        return [(step(x), log(loss=0)) for x, _ in batches(device, 10)]

    assert_followed(state := compare(script, device), 4)
    assert any("calls" in each.message for each in state.findings)


@pytest.mark.parametrize("eager", [False, True])
def test_without_watch_only_a_step_that_stays_eager_is_explained_and_once(device, capsys, cgtop_home, eager):
    model = network(device)

    @graphed
    def step(x):
        return x[x > 0] if eager else model(x).sum().item()

    for x, _ in batches(device, 20):
        step(x)
    error = capsys.readouterr().err
    assert error.count("cgtop: running eagerly.") == eager
    assert (f"test_graphed.py:{step.__wrapped__.__code__.co_firstlineno + 2}: " in error) == eager
    assert not cgtop_home.exists()


def test_an_optimizer_that_needs_its_closure_gets_it(device):
    def script(wrap, log):
        model = network(device, dropout=0)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

        @wrap
        def step(x, y):
            def closure():
                optimizer.zero_grad()
                (loss := F.mse_loss(model(x), y)).backward()
                return loss

            return optimizer.step(closure)

        return [step(x, y) for x, y in batches(device, 6)]

    assert any("LBFGS" in each.message for each in compare(script, device).findings)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="step function first"):
        graphed([1])
    with pytest.raises(TypeError, match="holds a Linear"):
        graphed(update, optimizers=torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="`branches` is True, False or"):
        graphed(lambda: None, branches="yes")
    with pytest.raises(ValueError, match="max_graphs"):
        graphed(update, max_graphs=0)


@pytest.mark.gpu
def test_replay_and_log_never_wait_for_the_gpu():
    model, data = network("cuda"), batches("cuda", 300)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()

    @graphed
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(loss := F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    with watch("run") as run:
        for x, y in data[:10]:
            run.log(loss=step(x, y))
        with no_sync():
            for index, (x, y) in enumerate(data[10:]):
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + index)
                run.log(loss=step(x, y), index=index, positive=(x > 0).sum())
    assert state_of("run").totals.graph_steps >= 295
    assert [row["index"] for row in rows_of("run")[10:]] == list(range(290))


def test_a_teacher_in_inference_mode_is_replayed(device):
    def script(wrap, log):
        model, teacher = network(device), network(device, seed=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            with torch.inference_mode():
                target = teacher(x).softmax(1)
            return update(model, optimizer, x, target.clone())

        return [step(x) for x, _ in batches(device, 10)]

    assert compare(script, device).totals.graph_steps == 7


def test_a_changing_number_reaches_a_fused_optimizer(device):
    def script(wrap, log):
        model, loop = network(device), SimpleNamespace(calls=0)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        @wrap
        def step(x, y):
            loop.calls += 1
            (F.mse_loss(model(x), y) / loop.calls).backward()
            optimizer.step()
            optimizer.zero_grad()  # so the number reaches nothing but the update

        for x, y in batches(device, 14):
            step(x, y)
        return model.state_dict()

    assert_followed(compare(script, device), 6)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_buffer_with_no_memory_of_its_own_is_left_alone(device):
    def script(wrap, log):
        model, ones = network(device), torch.ones(3, device=device)
        model.register_buffer("wrapped", torch.masked.masked_tensor(ones, ones > 0))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(lambda x, y: update(model, optimizer, x, y))
        return [step(x, y) for x, y in batches(device, 10)]

    assert compare(script, device).totals.graph_steps == 7
