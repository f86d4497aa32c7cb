"""Verification compares two ways to run the same batches, and leaves the run as it was."""

import copy

import pytest
import torch
from case_base import Base, batches
from doctoring import Patient
from torch import nn

from cgtop.core.doctor.verify import verify


class Model(Base):
    def setup(self):
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x, y):
        self.calls += 1
        print("a step")
        return self.loss(nn.functional.dropout(self.norm(x)), y)


@pytest.fixture
def patient(device):
    return Patient(Model(), batches(), device, torch.optim.Adam).train(2)


def runner(patient, afterwards=lambda: None):
    def run():
        losses = [patient.step() for _ in range(3)]
        with torch.no_grad():
            afterwards()
        return losses

    return run


def test_equal_runs_agree_and_change_nothing(patient, device, capsys):
    def state():
        random = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
        grads = [parameter.grad for parameter in patient.model.parameters()]
        return copy.deepcopy(
            (patient.model.state_dict(), patient.optimizer.state_dict()["state"], grads, random)
        )

    before, scale = state(), torch.ones((), device=device)
    capsys.readouterr()
    run = runner(patient, lambda: scale.mul_(2))
    same, message = verify(patient.subject, run, run, {"the loss scale": scale})
    assert same
    assert "bit for bit over 3 batches" in message
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (patient.model.calls, scale.item(), capsys.readouterr().out) == (2, 1, "")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("weight `net.2.bias`", lambda patient: patient.model.net[2].bias),
        ("buffer `norm.running_var`", lambda patient: patient.model.norm.running_var),
        ("Adam's `exp_avg` of `net.0.bias`", lambda p: p.optimizer.state[p.model.net[0].bias]["exp_avg"]),
    ],
)
def test_the_first_tensor_that_differs_is_named(patient, name, tensor):
    wrong = runner(patient, lambda: tensor(patient).mul_(1 + 1e-6))
    same, message = verify(patient.subject, runner(patient), wrong, {})
    assert not same
    assert f"first in {name}:" in message


@pytest.mark.parametrize(("error", "expected"), [(2e-6, True), (1e-2, False), (float("nan"), False)])
def test_a_difference_counts_only_beyond_that_of_two_eager_runs(patient, error, expected):
    jitters, bias = iter([0, 1e-6, -1e-6]), patient.model.net[0].bias
    eager = runner(patient, lambda: bias.add_(next(jitters)))
    assert verify(patient.subject, eager, runner(patient, lambda: bias.add_(error)), {})[0] is expected
