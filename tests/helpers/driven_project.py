"""One model and one stream of batches, for each of the four drivers to train."""

import itertools

import torch
import torch.nn.functional as F

from cgtop.core import graphed, watch

LR = 0.05
SAID = "batch 10 is on its way"


class Plain(torch.nn.Linear):
    def __init__(self, fault=""):
        super().__init__(4, 1)
        self.fault = fault
        torch.nn.init.constant_(self.weight, 0.5)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x):
        if len(x) == 3:
            raise ValueError("a short batch")
        if self.fault == "read" and x.square().sum().item() < 0:
            raise ValueError("a negative square")
        return super().forward(x)

    def state_dict(self, *args, **kwargs):
        if self.fault == "checkpoint" and Batches.spoiling:
            raise RuntimeError("no room for it")
        return super().state_dict(*args, **kwargs)


class Batches:
    """Endless. The fault begins with the tenth."""

    spoiling = False

    def __init__(self, fault=""):
        self.fault = fault

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for number in itertools.count(1):
            x = torch.randn(3 if self.fault == "raise" and number == 10 else 8, 4, generator=generator)
            y = x[:, :1] + torch.randn(len(x), 1, generator=generator)
            if self.fault == "print" and number == 10:
                print(SAID)
            yield x, y * torch.nan if self.fault == "nan" and number >= 10 else y


def own_loop(fault, steps, device, folder):
    model = Plain(fault).to(device)
    optimizer = torch.optim.SGD(model.parameters(), LR)

    @graphed
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def save():
        torch.save(model.state_dict(), folder / "own.pt")
        return folder / "own.pt"

    with watch("run", checkpoint=save) as run:
        for x, y in itertools.islice(Batches(fault), steps):
            run.log(loss=step(x.to(device), y.to(device)))


def config(model, fault, steps, device):
    def made(name):
        return {"class_path": name, "init_args": {"fault": fault}}

    keys = {"model": made(model), "data": made("driven_project.Batches"), "steps": steps, "device": device}
    if model == "driven_project.Plain":
        keys["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"lr": LR}}
        keys["loss"] = {"class_path": "torch.nn.MSELoss"}
    return keys
