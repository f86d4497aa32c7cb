"""A plain training step for the doctor to examine, and the cases to build it from."""

import ast
import importlib.util
import random
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from paths import TESTS

from cgtop.core.doctor.forecast.doctor import Doctor
from cgtop.core.purity.subject import Subject

CASES = TESTS / "doctor" / "cases"


def load(path):
    """A fresh module each time, since cases keep state in their globals."""
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


class Case(NamedTuple):
    path: Path
    name: str
    marks: set[int]

    def __str__(self):
        return f"{self.path.stem}-{self.name}"

    def build(self):
        seed()
        module = load(self.path)
        return getattr(module, self.name)(), module.batches()


def cases(prefix=""):
    for path in sorted(CASES.glob(f"{prefix}*.py")):
        source = path.read_text()
        marks = {n: line.partition("# <- ")[2] for n, line in enumerate(source.splitlines(), 1)}
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and {"Base", "nn.Module"} & set(map(ast.unparse, node.bases)):
                span = marks if node.name == "Model" else range(node.lineno, node.end_lineno + 1)
                own = {n for n, mark in marks.items() if mark == node.name or (mark == "here" and n in span)}
                yield Case(path, node.name, own)


def seed(value=0):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


class Patient:
    def __init__(self, model, batches, device, optimizer=None):
        self.model = model.to(device)
        self.batches = [[tensor.to(device) for tensor in batch] for batch in batches]
        self.optimizer = (optimizer or (lambda ps: torch.optim.SGD(ps, lr=0.05)))(self.model.parameters())
        self.subject = Subject(torch.device(device), (self.model,), (self.optimizer,))
        self.doctor = Doctor(self.subject)
        self.losses = []

    @property
    def batch(self):
        return self.batches[len(self.losses) % len(self.batches)]

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(*self.batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self, steps, watched=False):
        for _ in range(steps):
            self.losses.append(self.doctor.watch(self.step) if watched else self.step())
        return self

    def examine(self):
        return self.doctor.examine(self.step, self.batch)

    def diagnose(self):
        return self.train(3, watched=True).examine()


def errors(findings):
    return [found for found in findings if found.severity == "error"]
