"""The guard notices what code outside the step changes, if the step reads it."""

from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from case_base import Base, batches
from doctoring import Patient
from torch import nn

from cgtop.core.doctor.forecast.doctor import Doctor
from cgtop.core.purity.subject import Subject

SHIFT = 0.0


class Configured(Base):
    factor = 1.0

    def setup(self):
        self.drop, self.weight = nn.Dropout(0.1), 1.0
        self.options, self.gains = SimpleNamespace(power=2, name="run"), [1.0, 2.0]
        self.stats = {"scale": 1.0, "best": 0.0}
        self.temperature, self.array = torch.tensor(1.0), np.ones(2)
        self.register_buffer("centre", torch.zeros(8))
        self.epoch, self.history = 0, []
        self.net[2].weight.register_hook(torch.clone)

    def forward(self, x, y):
        self.calls += 1
        x = self.drop(x - self.centre) * self.gains[1] * self.stats["scale"] * float(self.array[0]) + SHIFT
        return self.loss(x / self.temperature, y) ** self.options.power * self.weight * self.factor


@pytest.fixture
def patient(device):
    patient = Patient(Configured(), batches(), device)
    patient.diagnose()
    return patient


CHANGES = {
    "weight` changed from 1 to 0.5": lambda model: setattr(model, "weight", 0.5),
    "training` changed from True to False": lambda model: model.drop.eval(),
    "drop.p` changed from 0.1 to 0.2": lambda model: setattr(model.drop, "p", 0.2),
    "options.power`": lambda model: setattr(model.options, "power", 1),
    "gains[1]`": lambda model: model.gains.__setitem__(1, 3.0),
    "calls` changed from 3 to 0": lambda model: setattr(model, "calls", 0),
    "gains` changed": lambda model: model.gains.clear(),
    "stats['scale']`": lambda model: model.stats.update(scale=2.0),
    "centre` was replaced": lambda model: setattr(model, "centre", model.centre + 1),
    "temperature": lambda model: model.temperature.fill_(2),
    "array` changed": lambda model: model.array.fill(2),
    "bias.requires_grad`": lambda model: model.net[0].bias.requires_grad_(False),
    "weight.data` changed": lambda model: setattr(model.net[0].weight, "data", model.net[0].weight.data * 2),
    "net.1`": lambda model: model.net.__setitem__(1, nn.ReLU()),
    "net` changed": lambda model: model.net.append(nn.ReLU()),
    "bias._backward_hooks`": lambda model: model.net[0].bias.register_hook(torch.neg),
    "weight._backward_hooks`": lambda model: model.net[2].weight.register_hook(torch.neg),
    "factor` was set to 0.5": lambda model: setattr(model, "factor", 0.5),
    "hooks` changed": lambda model: model.net[0].register_forward_hook(lambda *args: None),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_to_what_the_step_reads_is_named(patient, words):
    guard = patient.doctor.guard()
    assert guard.changed() is None
    CHANGES[words](patient.model)
    assert words in guard.changed().message


def test_a_changed_global_is_shown_at_the_line_that_reads_it(patient, monkeypatch):
    guard = patient.doctor.guard()
    monkeypatch.setitem(globals(), "SHIFT", 1.0)
    found = guard.changed()
    assert "`SHIFT` changed from 0 to 1" in found.message
    assert "+ SHIFT" in found.stack[-1].code


def test_a_global_that_shares_its_name_with_an_attribute_passes(patient, monkeypatch):
    monkeypatch.setitem(globals(), "weight", 0)
    guard = patient.doctor.guard()
    monkeypatch.setitem(globals(), "weight", 1)
    assert guard.changed() is None


def test_other_changes_pass(patient):
    guard, model = patient.doctor.guard(), patient.model
    model.epoch, model.options.name, model.stats["best"], model.weight = 1, "other", 3.0, float("1")
    model.history.append(1)
    model.unheard_of = model.stats["worst"] = 1
    model.eval().train().centre.add_(1)
    patient.optimizer.param_groups[0]["lr"] = 0.01
    assert guard.changed() is None


def test_after_a_step_its_own_counters_pass_and_nothing_else(patient):
    guard = patient.doctor.guard()
    patient.train(1)
    assert guard.changed(after_step=True) is None
    patient.model.weight = 2.0
    assert "weight` changed from 1 to 2 in an eager step" in guard.changed(after_step=True).message


class Annealed(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def forward(self, x, y):
        return (self.net(x) - y).square().mean() / (1 + self.current_epoch)


def test_a_lightning_modules_epoch_is_guarded():
    module, batch = Annealed(), batches()[0]
    module.trainer = trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    doctor = Doctor(Subject(torch.device("cpu"), (module,)))
    assert not doctor.examine(lambda: module(*batch).backward(), batch).findings
    guard = doctor.guard()
    assert guard.changed() is None
    trainer.fit_loop.epoch_progress.increment_completed()
    assert "`current_epoch` changed from 0 to 1" in guard.changed().message
