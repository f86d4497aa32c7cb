"""Small scripts as a user would write them, and ways to run one."""

import sys
import textwrap

from run_helpers import strict_json

PYTHON = (sys.executable,)

TRAINER = """
import os, sys, time
import torch

torch.manual_seed(0)
model, losses = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

def step():
    x = torch.randn(16, 4)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""

# A gloo thread that still waits for the GIL when Python exits aborts the process, with or without cgtop.
LEAVE_GROUP = "import time; time.sleep(0.3); torch.distributed.destroy_process_group()"


def write(shell, source, name="train.py"):
    path = shell.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return name


def trainer(shell, rest, name="train.py"):
    return write(shell, TRAINER + textwrap.dedent(rest), name)


def printed(result, stream="stdout"):
    """The script's lines, from the result of a run with --json."""
    objects = strict_json(result.stdout)
    return [each["text"] for each in objects if each["type"] == "output" and each["stream"] == stream]


def summary(result):
    last = strict_json(result.stdout)[-1]
    assert last["type"] == "summary"
    return last


def both_ways(shell, *words, **options):
    """Assert that `python WORDS` and `cgtop --json WORDS` print and exit alike. Gives cgtop's result."""
    plain, ours = shell.run(*words, command=PYTHON, **options), shell.run("--json", *words, **options)
    assert printed(ours) == plain.stdout.splitlines(), ours.stdout + ours.stderr
    assert printed(ours, "stderr") == plain.stderr.splitlines()
    assert ours.returncode == plain.returncode
    return ours
