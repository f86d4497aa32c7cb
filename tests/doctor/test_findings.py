"""What a finding says, and that finding it leaves nothing behind."""

import copy
import itertools
import logging
import random

import numpy as np
import pytest
import torch
from case_base import Base, batches
from doctoring import Patient, cases, errors, seed
from torch import nn

from cgtop.core import cond
from cgtop.core.doctor.explain import explain
from cgtop.core.doctor.forecast.doctor import Doctor
from cgtop.core.purity.subject import Subject

CASES = {str(case): case for case in cases()}


def diagnose(name, device):
    return Patient(*CASES[name].build(), device).diagnose()


def source_line(found):
    return found.source.splitlines()[found.line - found.source_start].strip()


class Inner(nn.Module):
    def forward(self, h):
        keep = h > 0
        return h[keep].mean()


class Outer(Base):
    def setup(self):
        self.blocks = nn.ModuleList([nn.Identity(), Inner()])

    def forward(self, x, y):
        return self.blocks[1](self.net[0](x))


def test_a_finding_has_the_op_the_module_the_stack_and_the_frames_tensors(device):
    (found,) = Patient(Outer(), batches(), device).diagnose()
    assert (found.code, found.file, found.op) == ("dynamic-shape", __file__, "aten.index.Tensor")
    assert source_line(found) == "return h[keep].mean()"
    assert found.module == "blocks.1"
    assert [frame.code for frame in found.stack[-2:]] == [
        "return self.blocks[1](self.net[0](x))",
        "return h[keep].mean()",
    ]
    assert found.tensors == (("h", "float32[16, 8]"), ("keep", "bool[16, 8]"))
    assert "torch.where" in found.fix


@pytest.mark.parametrize("name", ["loud_steps-Several", "loud_steps-InHelper", "loud_steps-ForwardHook"])
def test_blockers_are_found_in_one_pass_and_nothing_else_is_blamed(name, device):
    assert {found.line for found in errors(diagnose(name, device))} == CASES[name].marks


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "silent_sparse_code-Model",
            ["`Model.step`", "3, 4, 5, 6", "gets 0.2 now and 0.25 on the next step"],
        ),
        ("silent_cooling_softmax-Model", ["`Model.temperature`", "1.024, 0.8192, 0.65536"]),
        ("silent_branches-OneStepOnly", ["`OneStepOnly.calls`", "7,773 steps later"]),
        ("silent_branches-DictEntry", ["`DictEntry.stats['rows']`", "48, 64, 80, 96", "247 steps later"]),
        ("silent_branches-Counting", ["`Counting.counter`", "4, 5, 6, 7", "317 steps later"]),
        ("loud_noisy_or-Model", ["backward", "ProdBackward1"]),
        ("loud_gaussian_policy-Model", ["validate_args=False"]),
        ("loud_steps-TorchCond", ["`cond` from cgtop.core"]),
    ],
)
def test_a_finding_says_which_value_and_when(name, words):
    found = errors(diagnose(name, "cpu"))[0]
    for word in words:
        assert word in f"{found.message} {found.fix}"


def test_a_users_generator_is_noted_as_one_that_a_run_registers(device):
    findings = Patient(*CASES["loud_input_jitter-Model"].build(), device).diagnose()
    assert [(found.severity, found.code) for found in findings] == [("note", "cured")]


class Busy(Base):
    """Changes every kind of host state, and writes files on a later step."""

    def __init__(self, folder, log):
        self.folder, self.log = folder, log
        super().__init__()

    def setup(self):
        self.norm = nn.BatchNorm1d(8)
        self.turns, self.numbers = itertools.cycle(iter("abcdefg")), itertools.count(5, 2)
        self.array, self.host, self.seen = np.zeros(3), torch.zeros(()), {"rows": [], "kinds": set()}
        self.rngs = random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3)

    def forward(self, x, y):
        self.calls += 1
        self.array += 1
        self.host += 1
        self.seen["rows"].append((next(self.turns), next(self.numbers), random.random(), np.random.rand()))
        self.seen["kinds"].add((self.rngs[0].random(), self.rngs[1].random()))
        self.seen["torch"] = torch.rand((), generator=self.rngs[2]).item(), torch.rand(()).item()
        print("step", self.calls)
        self.log.write(f"{self.calls}\n")
        logging.getLogger("busy").warning("step %d", self.calls)
        if self.calls % 1000 == 0:
            torch.save(self.state_dict(), self.folder / "weights.pt")
            (self.folder / "step.txt").write_text("1000")
            (self.folder / "log.txt").unlink()
        return self.loss(nn.functional.dropout(self.norm(x)), y)


def test_examining_leaves_no_trace(device, tmp_path, capsys, caplog):
    def run(examined):
        seed()
        caplog.clear()
        folder = tmp_path / str(examined)
        folder.mkdir()
        with open(folder / "log.txt", "w") as log:
            patient = Patient(Busy(folder, log), batches(), device, torch.optim.Adam).train(
                3, watched=examined
            )
            findings = patient.examine() if examined else ()
            model = patient.train(9).model
        files = {path.name: path.read_text() for path in folder.iterdir()}
        host = model.calls, model.array.tolist(), model.host.item(), model.seen, files
        tensors = patient.losses, model.state_dict(), patient.optimizer.state_dict()["state"]
        return findings, (host, capsys.readouterr(), caplog.messages), tensors

    (_, expected, expected_tensors), (findings, got, tensors) = run(False), run(True)
    assert got == expected
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert any("torch.save" in source_line(found) for found in findings)


class Nesterov(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = state.get("step", 0) + 1
            parameter.sub_(parameter.grad, alpha=0.01 / (1 - 0.9 ** state["step"]))


class Plain(Base):
    def forward(self, x, y):
        return self.loss(x, y)


def test_an_optimizers_own_step_count_is_one_fault(device):
    use, change = errors(Patient(Plain(), batches(), device, Nesterov).diagnose())
    assert (use.code, source_line(use)[:14]) == ("frozen-value", "parameter.sub_")
    assert (change.code, source_line(change)[:13]) == ("host-state", 'state["step"]')


def own_loop(device, finish, fused=False):
    """A step function with closures, as in a user's script. `finish` makes the update."""
    model, (x, y) = Plain().to(device), [tensor.to(device) for tensor in batches()[0]]
    optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=fused)
    update = finish(optimizer)

    def step():
        optimizer.zero_grad()
        update(model(x, y))

    doctor = Doctor(Subject(torch.device(device), (step,), (optimizer,), placed_by_user=True))
    for _ in range(3):
        doctor.watch(step)
    return errors(doctor.examine(step, (x, y)))


def test_a_scheduler_inside_the_step_is_found_long_before_it_acts(device):
    schedulers = []

    def finish(optimizer):
        schedulers.append(scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 10_000))

        def update(loss):
            loss.backward()
            optimizer.step()
            scheduler.step()

        return update

    (found,) = own_loop(device, finish)
    assert (found.code, source_line(found)) == ("frozen-hyperparameter", "scheduler.step()")
    assert schedulers[0].last_epoch == 3


def test_a_learning_rate_assigned_on_a_later_step_is_found(device):
    def finish(optimizer):
        steps = itertools.count()

        def update(loss):
            loss.backward()
            optimizer.step()
            if next(steps) == 500:
                optimizer.param_groups[0]["lr"] /= 10

        return update

    (found,) = own_loop(device, finish)
    assert (found.code, source_line(found)[-5:]) == ("frozen-hyperparameter", "/= 10")


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_reads_on_the_host_unless_the_optimizer_is_fused(device, fused):
    scaler = torch.amp.GradScaler(device, growth_interval=2)

    def finish(optimizer):
        def update(loss):
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        return update

    found = own_loop(device, finish, fused)
    assert [source_line(one) for one in found] == ([] if fused else ["scaler.step(optimizer)"])
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (2.0**17, 1)


def test_a_scripts_own_tensors_count_as_on_the_device(device):
    def finish(optimizer):
        count = torch.zeros((), device=device)

        def update(loss):
            (loss / count.add_(1)).backward()
            optimizer.step()

        return update

    assert not own_loop(device, finish)


class GradientThroughCond(Base):
    def forward(self, x, y):
        out = self.net(x)
        return cond(x.sum() > 0, lambda: out.sin(), lambda: out.cos()).mean()


def test_a_cond_that_cannot_be_a_node_is_named(device):
    (found,) = Patient(GradientThroughCond(), batches(), device).diagnose()
    assert found.code == "unsupported"
    assert "cond(" in source_line(found)
    assert "torch.where" in found.message


class Unseeded(Base):
    def forward(self, x, y):
        if np.random.default_rng().random() < 1e-9:
            x = -x
        return self.loss(x, y)


def test_randomness_from_the_system_is_an_error():
    (found,) = Patient(Unseeded(), batches(), "cpu").diagnose()
    assert (found.code, source_line(found)[:24]) == ("host-random", "if np.random.default_rng")


class Scrambled(Base):
    def forward(self, x, y):
        self.calls += 1
        if str(self.calls) == "77":
            x = -x
        return self.loss(x, y)


def test_logic_that_cannot_be_followed_is_run_step_by_step():
    found = errors(Patient(Scrambled(), batches(), "cpu").diagnose())[0]
    assert (found.code, source_line(found)) == ("frozen-branch", 'if str(self.calls) == "77":')
    assert "73 steps later" in found.message


class CountsLongBatches(Base):
    def forward(self, x, y):
        if len(x) < 16:
            return self.loss(x, y) / (1 + self.calls)
        self.calls += 1
        return self.loss(x, y)


@pytest.mark.parametrize("sizes", [(16, 4), (4, 16)])
def test_a_counter_of_one_batch_shape_that_another_reads_is_an_error(sizes):
    patient = Patient(CountsLongBatches(), [[t[:size] for t in batches()[0]] for size in sizes], "cpu")
    assert not errors(patient.train(2, watched=True).examine())
    (found,) = errors(patient.train(1).examine())
    assert source_line(found).endswith("/ (1 + self.calls)")


class WideAndChecked(Base):
    def forward(self, x, y):
        wide = x.repeat(16, 32)
        assert (wide @ wide.T).abs().sum() > 0
        return self.loss(x[x[:, 0] < 99], y)


def test_a_step_that_reads_values_is_probed_with_the_true_ones():
    found = Patient(WideAndChecked(), batches(), "cpu").diagnose()
    assert [one.code for one in found] == ["host-read", "dynamic-shape"]


class GivesUp(Base):
    def forward(self, x, y):
        self.calls += 1
        if self.calls == 1000:
            raise TimeoutError
        return self.loss(x, y)


def test_a_later_raise_is_a_note_that_says_so():
    found = Patient(GivesUp(), batches(), "cpu").diagnose()
    assert not errors(found)
    assert "raises TimeoutError 996 steps later" in found[0].message


class FailsOnTheFourthCall(Base):
    def forward(self, x, y):
        self.calls += 1
        return self.loss(x, y) / (4 - self.calls) ** -1


def test_a_step_that_cannot_be_probed_is_not_trusted():
    patient = Patient(FailsOnTheFourthCall(), batches(), "cpu")
    before = copy.deepcopy(patient.train(3).model.state_dict())
    (found,) = patient.examine()
    assert (found.severity, found.code) == ("error", "unexamined")
    assert "ZeroDivisionError" in found.message
    assert patient.model.calls == 3
    torch.testing.assert_close(patient.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out-of-memory"),
        (RuntimeError("CUDA error: operation not permitted when stream is capturing"), "hidden-sync"),
        (RuntimeError("CUDA error: capturing stream has unjoined work"), "wrong-stream"),
        (ValueError("something new"), "capture-failed"),
    ],
)
def test_a_failed_capture_is_explained_by_its_first_exception(first, code):
    def forward():
        raise first

    with pytest.raises(RuntimeError) as caught:
        try:
            forward()
        finally:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
    found = explain(caught.value, {})
    assert (found.code, source_line(found)) == (code, "raise first")
    assert str(first) in found.message
    assert "previous error" not in found.message
